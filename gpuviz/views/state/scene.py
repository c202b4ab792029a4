"""The one state that every part of the screen is drawn from. viewer.py works it out."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from gpuviz.analysis.attribution.owners import Owners, owners_of
from gpuviz.analysis.blocks.folds import TimeScale
from gpuviz.analysis.blocks.lifetimes import Layout, layout_at
from gpuviz.analysis.blocks.timeline import Columns
from gpuviz.analysis.finding import Finding
from gpuviz.core import Totals
from gpuviz.core.array_types import Blocks, Numbers, Times
from gpuviz.session.run import Run
from gpuviz.session.status import Status
from gpuviz.session.tables.rows import Oom
from gpuviz.session.trace import Trace
from gpuviz.units import SECOND
from gpuviz.views.palette import Palette

from .focus import Focus
from .forecasts import Forecast

Time = int | Times


class Dated(NamedTuple):
    """Costly results lag behind a growing recording. These are the times up to which they hold, if they do lag."""

    findings: int | None
    forecast: int | None
    findings_to_come: bool = False  # The findings have not been worked out yet.


@dataclass
class Scene:
    """Times are on the clock of the selected rank, whose recording is `trace`."""

    run: Run
    focus: Focus
    status: Status
    statuses: list[Status]  # One for each of `run.traces`.
    findings: list[Finding]
    forecast: Forecast | str | None  # For the choice in the What if menu. A string says why there is none.
    dated: Dated
    trace: Trace
    ahead: int  # How far this rank's clock is ahead of the run's.
    device: int | None  # None until something is allocated.
    totals: Totals | None  # The device's, up to `latest`.
    scale: TimeScale
    start: int
    end: int
    latest: int  # The last moment that is shown: the last activity, or the pause.
    now: int  # The last activity, even during a pause.
    cursor: int
    palette: Palette
    columns: Columns | None
    stack_by: str
    held: dict[int, int] | None  # Each group's bytes at the cursor.
    follows: bool  # Whether the cursor would move on with the job, if it were not held.

    @property
    def origin(self) -> int:
        """The time at which the axis reads zero."""
        return self.scale.origin

    def seconds(self, time: Time) -> Any:
        """A time, or an array of times, as a position on the axis. Folded idle time is mostly left out of it."""
        return self.scale.position(time) / SECOND

    def elapsed(self, time: int | None) -> float | None:
        """A time as it is shown to the user: the true seconds since the origin."""
        return None if time is None else (time - self.origin) / SECOND

    def edges(self, count: int) -> Times:
        """The times at the edges of `count` columns across the screen."""
        return self.scale.edges(self.start, self.end, count)

    def slots(self, blocks: Blocks) -> Numbers:
        return self.palette.slots_of_blocks(blocks, self.device or 0)

    @property
    def problem(self) -> Finding | None:
        """The most serious finding, unless it is only a hint."""
        return next((finding for finding in self.findings[:1] if finding.is_problem), None)

    @property
    def oom(self) -> Oom | None:
        """The OOM at the cursor, if there is one."""
        return next((o for o in self.trace.notes.ooms if (o.time, o.device) == (self.cursor, self.device)), None)

    @property
    def owners(self) -> Owners:
        return owners_of(self.trace)

    @cached_property
    def layout(self) -> Layout | None:
        return None if self.device is None else layout_at(self.trace, self.device, self.cursor)
