"""What one viewer is looking at. Controls change it; every view is drawn from the same `Scene`."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

from ..analysis.blocks import Layout, layout_at
from ..analysis.owners import Owners, owners_of
from ..core import Rows
from ..session.trace import Trace
from ..units import SECOND
from .palette import Palette


@dataclass
class Focus:
    origin: int = 0  # the time at which the axis reads zero
    rank: int | None = None
    device: int | None = None
    stack_by: str = "line"
    window: tuple[int, int] | None = None  # None follows the whole recording
    cursor: int | None = None  # None follows its end
    paused_at: int | None = None
    block: Rows | None = field(default=None, compare=False)
    owner: int | None = None
    width: int = 900  # of the timeline, in pixels
    drawn_cursor: int = 0
    changed: bool = True
    moved: bool = False  # the kernel set the window, so the browser must follow

    def set(self, **changes: object) -> None:
        vars(self).update(changes, changed=True)

    def time(self, seconds: float) -> int:
        return self.origin + round(seconds * SECOND)


@dataclass
class Scene:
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

    @property
    def owners(self) -> Owners:
        return owners_of(self.trace)

    @cached_property
    def layout(self) -> Layout | None:
        return None if self.device is None else layout_at(self.trace, self.device, self.cursor)
