"""What one viewer is looking at. Controls change the `Focus`, and panels are drawn from the resulting `Scene`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from gpuviz.analysis.blocks import Layout, layout_at
from gpuviz.analysis.finding import Finding
from gpuviz.analysis.owners import Owners, owners_of
from gpuviz.core import Rows
from gpuviz.session.run import Run
from gpuviz.session.trace import Trace
from gpuviz.units import SECOND

from .palette import Palette

Time = int | Rows


class Call(NamedTuple):
    """A selected collective."""

    rank: int
    group: str
    sequence: int
    message: int | None = None  # Set to the call's id if it is a send or a receive.


@dataclass
class Focus:
    """Times are on the selected rank's clock."""

    origin: int = 0  # The time at which the axis reads zero.
    rank: int | None = None
    device: int | None = None
    stack_by: str = "line"
    window: tuple[int, int] | None = None  # None shows the whole recording.
    cursor: int | None = None  # None follows the end of a live recording, or is the peak of a finished one.
    paused_at: int | None = None
    block: Rows | None = field(default=None, compare=False)
    owner: int | None = None
    call: Call | None = None
    wanted: Finding | None = None  # A finding to go to in the next frame.
    tab: str | None = None  # A tab to open in the next frame.
    exporting: bool = False  # An exported page cannot ask for more, so it gets finer detail.
    width: int = 900  # The timeline's width in pixels.
    listener: Callable[[], None] | None = None
    changed: bool = True
    moved: bool = False  # Whether Python has set the window, so that the browser must follow.

    def set(self, **changes: object) -> None:
        vars(self).update(changes, changed=True)
        if self.listener:
            self.listener()

    def go_to(self, finding: Finding) -> None:
        self.set(wanted=finding)

    def move_origin(self, origin: int) -> None:
        """Shift every time along with the origin, so that switching to another rank's clock does not move the view."""
        shift, self.origin = origin - self.origin, origin
        self.window = self.window and (self.window[0] + shift, self.window[1] + shift)
        self.cursor, self.paused_at = (time and time + shift for time in (self.cursor, self.paused_at))

    def time(self, seconds: float) -> int:
        return self.origin + round(seconds * SECOND)


@dataclass
class Scene:
    run: Run
    findings: list[Finding]
    ahead: int  # How far this rank's clock is ahead of the run's.
    trace: Trace
    device: int | None  # None until something is allocated.
    origin: int
    start: int
    end: int
    latest: int  # The last moment that there is anything to show for.
    cursor: int
    palette: Palette

    def seconds(self, time: Time) -> Any:
        """A time, or an array of times, as a position on the time axis."""
        return (time - self.origin) / SECOND

    def slots(self, blocks: Rows) -> Rows:
        return self.palette.slots_of_blocks(blocks, self.device or 0)

    @property
    def owners(self) -> Owners:
        return owners_of(self.trace)

    @cached_property
    def layout(self) -> Layout | None:
        return None if self.device is None else layout_at(self.trace, self.device, self.cursor)
