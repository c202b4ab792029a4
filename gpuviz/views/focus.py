"""What one viewer is looking at. Controls change it; every view is drawn from the same `Scene`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from ..analysis.blocks import Layout, layout_at
from ..analysis.finding import Finding
from ..analysis.owners import Owners, owners_of
from ..core import Rows
from ..session.run import Run
from ..session.trace import Trace
from ..units import SECOND
from .palette import Palette


class Call(NamedTuple):
    """A selected collective."""

    rank: int
    group: str
    sequence: int
    message: int | None = None  # the id of a send or receive


@dataclass
class Focus:
    """Times are on the selected rank's clock."""

    origin: int = 0  # the time at which the axis reads zero
    rank: int | None = None
    device: int | None = None
    stack_by: str = "line"
    window: tuple[int, int] | None = None  # None follows the whole recording
    cursor: int | None = None  # None follows its end
    paused_at: int | None = None
    block: Rows | None = field(default=None, compare=False)
    owner: int | None = None
    call: Call | None = None
    wanted: Finding | None = None  # to go to, in the next frame
    tab: str | None = None  # to open, in the next frame
    exporting: bool = False  # nothing will be drawn again, so draw in finer detail
    width: int = 900  # of the timeline, in pixels
    drawn_cursor: int = 0
    listener: Callable[[], None] | None = None
    changed: bool = True
    moved: bool = False  # the kernel set the window, so the browser must follow

    def set(self, **changes: object) -> None:
        vars(self).update(changes, changed=True)
        if self.listener:
            self.listener()

    def go_to(self, finding: Finding) -> None:
        self.set(wanted=finding)

    def move_origin(self, origin: int) -> None:
        """Another rank's clock, or a better alignment, must not move what is on the screen."""
        shift, self.origin = origin - self.origin, origin
        self.window = self.window and (self.window[0] + shift, self.window[1] + shift)
        self.cursor, self.paused_at = (time and time + shift for time in (self.cursor, self.paused_at))

    def time(self, seconds: float) -> int:
        return self.origin + round(seconds * SECOND)


@dataclass
class Scene:
    run: Run
    findings: list[Finding]
    ahead: int  # how far this rank's clock is ahead of the run's
    trace: Trace
    device: int | None  # None until something is allocated
    origin: int
    start: int
    end: int
    latest: int  # the end of what there is to show
    cursor: int
    palette: Palette

    def seconds(self, time: int | Rows) -> float | Rows:
        return (time - self.origin) / SECOND

    def slots(self, blocks: Rows) -> Rows:
        return self.palette.slots_of_blocks(blocks, self.device or 0)

    @property
    def owners(self) -> Owners:
        return owners_of(self.trace)

    @cached_property
    def layout(self) -> Layout | None:
        return None if self.device is None else layout_at(self.trace, self.device, self.cursor)
