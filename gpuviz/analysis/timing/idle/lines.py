"""What each line's copies and waits cost in a step, and how busy the GPU was, over a rank's latest steps."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from gpuviz.analysis.attribution.owners import Owner, owners_of
from gpuviz.analysis.intervals import Intervals, overlap
from gpuviz.core import NEVER
from gpuviz.core.array_types import Mask, Times
from gpuviz.session.tables.series import UNKNOWN, Samples
from gpuviz.session.tables.transfers import TO_DEVICE, TO_HOST, WAIT, Transfer
from gpuviz.session.trace import Trace
from gpuviz.units import MILLISECOND, SECOND

from .columns import readings_of

# The stretch is the last minute, or more if that has few steps. That is steady, and still follows a fix.
_STRETCH, _STEPS_IN_A_STRETCH = 60 * SECOND, 40
# A step that is three times as long as four steps in five holds a warm-up, an evaluation or a checkpoint. The median
# would not do: a host that runs ahead of its GPU takes several short steps and then a long one.
_LONG_STEP, _USUAL = 3, 0.8
_REGULAR = 0.4  # A line belongs to the step if it runs in this share of the steps.
_SHORTEST_READ = 300 * MILLISECOND  # Less than this of the driver's readings says too little.


class Calls(NamedTuple):
    """Means for one step."""

    number: float
    bytes: float
    blocked: float


class LineCost(NamedTuple):
    owner: Owner
    waits: Calls
    to_device: Calls
    to_host: Calls
    pageable_to_device: Calls  # These two are parts of the two above.
    pageable_to_host: Calls

    @property
    def blocked(self) -> float:
        return self.waits.blocked + self.to_device.blocked + self.to_host.blocked


class Stretch(NamedTuple):
    """A rank's latest steps. The figures are means for one step."""

    steps: int
    start: int
    end: int
    length: float
    passes: float  # Calls of a model or of `backward()`, whichever are more, and at least 1.
    loading: float  # The time inside DataLoaders.
    busy: float | None  # The driver's utilisation, as a share. It counts every process on the GPU.
    others: int | None  # The most other processes that shared the GPU.
    lines: list[LineCost]  # Those of the loop's own threads that run in most steps. The longest blocked comes first.

    @property
    def sharing_notice(self) -> str | None:
        if not self.others:
            return None
        others = "1 other process" if self.others == 1 else f"{self.others:,} other processes"
        return f"The GPU is shared with {others}, whose kernels count towards its utilisation."


def _latest_ends(trace: Trace, until: int) -> Times:
    """The ends of the latest steps that follow each other in one cell, without the warm-up."""
    notes, steps = trace.notes, trace.notes.steps.rows
    ends = steps["time"][steps["passes"] != 0] if (steps["passes"] > 0).any() else steps["time"]
    if not len(ends := ends[ends <= until]):
        return ends
    cells = (span.start for span in notes.ranges.values() if span.kind == "cell" and span.start < ends[-1])
    ends = ends[ends >= max([notes.thinned_until("steps"), *cells])]
    if len(ends) > _STEPS_IN_A_STRETCH:
        ends = ends[ends >= min(ends[-1] - _STRETCH, ends[-_STEPS_IN_A_STRETCH])]
    return ends[int(_are_usual(ends).argmax()) :] if len(ends) > 1 else ends


def _are_usual(ends: Times) -> Mask:
    return np.diff(ends) <= _LONG_STEP * np.quantile(np.diff(ends), _USUAL, method="lower")


def _utilisation(trace: Trace, ends: Times) -> tuple[float | None, int | None]:
    """Only readings that lie wholly within usual steps count, since a pause for a checkpoint is no fault of a line."""
    readings, is_long = readings_of(trace), ~_are_usual(ends)
    readings = readings[(readings["start"] >= ends[0]) & (readings["time"] <= ends[-1])]
    in_long_steps = overlap(Intervals(readings["start"], readings["time"]), ends[:-1][is_long], ends[1:][is_long])
    readings = readings[in_long_steps == 0]
    if (lengths := readings["time"] - readings["start"]).sum() < _SHORTEST_READ:
        return None, None
    others = int(readings["others"].max())
    return float(np.average(readings["percent"], weights=lengths)) / 100, None if others == UNKNOWN else others


def _line_cost(owner: Owner, rows: Samples[Transfer], steps: int) -> LineCost:
    def mean(kind: int, chosen: Mask | bool = True) -> Calls:
        own = rows[(rows["kind"] == kind) & chosen]
        return Calls(*(float(own[name].sum()) / steps for name in ("calls", "bytes", "blocked")))

    pageable = rows["pinned"] == 0
    return LineCost(
        owner, mean(WAIT), mean(TO_DEVICE), mean(TO_HOST), mean(TO_DEVICE, pageable), mean(TO_HOST, pageable)
    )


def _lines(trace: Trace, ends: Times) -> list[LineCost]:
    rows, owners = trace.notes.transfers.between(int(ends[0]), NEVER), owners_of(trace)
    rows = rows[(rows["start"] > ends[0]) & (rows["start"] <= ends[-1]) & (rows["in_background"] == 0)]
    if not len(rows):
        return []
    # The newest steps' sums may still be open, and the oldest may be in a row that began before the stretch.
    first, last = (np.searchsorted(ends[:-1], rows[name]) for name in ("start", "time"))
    steps = int(last.max() - first.min() + 1 if (last > first).any() else len(ends) - 1)
    by_line: dict[object, list[int]] = defaultdict(list)
    for number in np.unique(rows["owner"]).tolist():
        by_line[owners[number].site, owners[number].inner].append(number)
    found = []
    for numbers in by_line.values():
        is_own = np.isin(rows["owner"], numbers)
        (covered,) = overlap(Intervals(np.array([0]), np.array([len(ends)])), first[is_own], last[is_own] + 1)
        if min(covered, rows["calls"][is_own].sum()) >= _REGULAR * steps:
            found.append(_line_cost(owners[numbers[0]], rows[is_own], steps))
    return sorted(found, key=lambda line: -line.blocked)


def latest_stretch(trace: Trace, until: int = NEVER) -> Stretch | None:
    """None if the rank has no two steps in a row, or has neither transfers nor utilisation."""
    notes = trace.notes
    if not (len(notes.transfers) or len(notes.utilisation)) or len(ends := _latest_ends(trace, until)) < 2:
        return None
    start, end, count = int(ends[0]), int(ends[-1]), len(ends) - 1
    steps, calls, fetches = (each.between(start, end) for each in (notes.steps, notes.calls, notes.fetches))
    left_out = sum(row.removed for row in notes.thinned if row.table == "calls" and start < row.time <= end)
    passes = max(int(steps["passes"][steps["time"] > start].sum()), int((calls["time"] > start).sum()) + left_out)
    usual = Intervals(ends[:-1][_are_usual(ends)], ends[1:][_are_usual(ends)])
    length, loading = (usual.ends - usual.starts).mean(), overlap(usual, fetches["start"], fetches["time"]).mean()
    figures = float(length), max(passes / count, 1), float(loading), *_utilisation(trace, ends)
    return Stretch(count, start, end, *figures, _lines(trace, ends))
