"""Everything that one viewer has chosen. Controls only write to the `Focus`, and are themselves drawn from it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpuviz.analysis.blocks.folds import TimeScale
from gpuviz.analysis.finding import Finding
from gpuviz.core.array_types import BlockRecord
from gpuviz.units import SECOND

from .one_step import OneStep

NO_SELECTION: dict[str, Any] = {"block": None, "owner": None, "holders": None, "line": None}


class Call(NamedTuple):
    """A selected collective."""

    rank: int
    group: str
    sequence: int
    message: int | None = None  # Set to the call's id if it is a send or a receive.


class MapZoom(NamedTuple):
    """The part of the segment map that is on the screen. `left` and `right` are shares of a segment's width."""

    left: float
    right: float
    segments: tuple[int, ...]


class Holders(NamedTuple):
    """The job's answer to "Who holds it?"."""

    selection: object
    names: list[str]
    time: int  # The recording's last activity when the job was asked.


@dataclass(eq=False)
class Focus:
    """Times are on the selected rank's clock. None leaves a choice to the recording."""

    rank: int | None = None
    device: int | None = None
    stack_by: str | None = None
    what_if: str | None = None  # The name of a choice in the What if menu.
    window: tuple[int, int] | None = None  # None shows the whole recording.
    cursor: int | None = None  # None follows the end of a running job, or else rests at its OOM or its peak.
    step: OneStep | None = None  # The step whose phases are named.
    paused_at: int | None = None
    block: BlockRecord | None = None
    owner: int | None = None
    holders: Holders | None = None
    line: tuple[str, int] | None = None  # A file and a line in the Code tab. None follows the selection.
    call: Call | None = None
    map_zoom: MapZoom | None = None
    tabs: tuple[str, ...] = ()  # The tabs that were opened, the latest first.
    panes: dict[str, int] = field(default_factory=dict)  # The chosen pane of each tab that has several.
    width: int = 900  # The timeline's width in pixels.
    exporting: bool = False  # An exported page cannot ask for more, so it gets finer detail.

    # These are requests, which the next scene carries out.
    wanted: Finding | None = None  # Go to this finding.
    asking: bool = False  # Ask the job who holds the selection.

    scale: TimeScale = TimeScale()  # The last scene's scale, for reading positions that the browser reports.
    version: int = 0
    drawing: bool = False
    listeners: list[Callable[[], None]] = field(default_factory=list)

    def set(self, **changes: object) -> None:
        """Changes are ignored while the screen is drawn, since they are only the echo of a control being set."""
        if not self.drawing:
            vars(self).update(changes, version=self.version + 1)
            for listener in self.listeners:
                listener()

    def select(self, **changes: object) -> None:
        """Like `set`, but it first drops the selected block or owner."""
        self.set(**NO_SELECTION | changes)

    def go_to(self, finding: Finding) -> None:
        self.set(wanted=finding)

    def with_tab(self, name: str) -> tuple[str, ...]:
        return name, *(other for other in self.tabs if other != name)

    def time(self, position: float) -> int:
        """The time at a position on the axis, which is given in seconds."""
        return self.scale.time(position * SECOND)

    @property
    def selection(self) -> object:
        """What identifies the selected block or owner, or None."""
        return self.owner if self.block is None else (int(self.block["address"]), int(self.block["allocated_at"]))
