"""Folds start-up and a notebook's idle time, so that the work fills the time axis."""

from __future__ import annotations

import itertools
from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gpuviz.analysis.intervals import Span
from gpuviz.core.array_types import Durations, Times
from gpuviz.session.trace import Trace
from gpuviz.units import MILLISECOND, SECOND

SHORTEST_FOLD = SECOND
MOST_FOLDS = 200
# The most that one fold and all folds may take of the axis, as shares of unfolded time.
_ONE_FOLD, _ALL_FOLDS = 0.03, 0.25
_WORTH_FOLDING = 0.1  # A part of start-up is left alone if it takes less than this share of the axis.
_MOST_TRACES, _BINS = 16, 256


@dataclass(frozen=True)
class TimeScale:
    """Maps times to positions on the axis, which are nanoseconds from `origin` with each fold cut to `fold_width`."""

    origin: int = 0
    folds: tuple[Span, ...] = ()
    fold_width: int = 0

    @cached_property
    def knots(self) -> tuple[Durations, Durations]:
        """The start and end of each fold, as nanoseconds from `origin` and as positions."""
        edges = np.array(self.folds, np.int64).reshape(-1, 2) - self.origin
        removed = np.cumsum(np.maximum(np.diff(edges).ravel() - self.fold_width, 0))
        return edges.ravel(), edges.ravel() - np.append(0, removed.repeat(2))[:-1]

    def position(self, time: Any) -> Any:
        elapsed, (times, positions) = time - self.origin, self.knots
        return elapsed - np.interp(elapsed, times, times - positions) if self.folds else elapsed

    def time(self, position: Any) -> Any:
        times, positions = self.knots
        elapsed = position + np.interp(position, positions, times - positions) if self.folds else position
        return self.origin + (np.round(elapsed).astype(np.int64) if np.ndim(elapsed) else round(elapsed))

    def edges(self, start: int, end: int, count: int) -> Times:
        """The times at which `count` columns of equal width begin, and then `end`."""
        return self.time(np.linspace(self.position(start), self.position(end), count + 1))

    def pieces(self, start: int, end: int, count: int) -> list[tuple[int, int, int]]:
        """Cut a span of `count` columns at each fold's edges. Returns each piece's start, end and columns."""
        cuts = [start, *(time for fold in self.folds for time in fold if start < time < end), end]
        widths = np.diff(self.position(np.array(cuts)))
        columns = np.ceil(widths / max(widths.sum(), 1) * count).astype(int).clip(1).tolist()
        return [(*span, each) for span, each in zip(itertools.pairwise(cuts), columns, strict=True)]

    def shifted(self, shift: int) -> TimeScale:
        """The same scale, for a clock that is `shift` ahead."""
        return TimeScale(self.origin + shift, tuple(Span(a + shift, b + shift) for a, b in self.folds), self.fold_width)


def _changes(trace: Trace, start: int, end: int) -> Times:
    """Some of the times in that span at which the process did something. Finished chunks are not replayed."""
    found = [trace.collectives.between(start, end, _BINS)["issued_at"]]
    for device in trace.devices:
        starts, chunks = trace.chunks(device)
        for chunk in chunks[max(bisect_right(starts, start) - 1, 0) : bisect_right(starts, end)]:
            replay = None if chunk.overviews else trace.replay(chunk, device)
            levels = replay.sample(start, end, _BINS) if replay else (chunk.overviews or {})[device].levels
            found.append(levels["time"][1:][np.diff(levels["allocated"]) != 0])
    times = np.concatenate(found)
    return times[(times > start) & (times < end)]


def _idle_part(clocks: list[tuple[Trace, int]], start: int, end: int) -> Span | None:
    """The longest part of a pause with no events. There is none if a thread or a worker kept working."""
    times = [_changes(trace, start - shift, end - shift) + shift for trace, shift in clocks]
    cuts = np.sort(np.concatenate([[start, end], *times]))
    longest = int(np.diff(cuts).argmax())
    first, last = cuts[longest : longest + 2].tolist()
    return Span(first, last) if last - first >= max(SHORTEST_FOLD, (end - start) // 3) else None


def _idle_spans(clocks: list[tuple[Trace, int]]) -> list[Span]:
    """Only the pauses between cells are looked at. In a script, a long silence may be the hang that is looked for."""
    for notebook, shift in ((trace, shift) for trace, shift in clocks if trace.notes.cells or trace.notes.cell_files):
        cells = sorted(Span(s.start, s.end or notebook.end) for s in notebook.notes.ranges.values() if s.kind == "cell")
        between = (Span(a.end + shift, b.start + shift) for a, b in itertools.pairwise(cells))
        pauses = [pause for pause in between if pause.length >= SHORTEST_FOLD]
        longest = sorted(pauses, key=lambda pause: -pause.length)[:MOST_FOLDS]
        # A pause is over once the next cell has begun, so each is looked at only once.
        known: dict[Span, Span | None] = notebook.cache.keep(_idle_spans, dict, given=clocks)
        with notebook.decoding():
            known.update({pause: _idle_part(clocks[:_MOST_TRACES], *pause) for pause in longest if pause not in known})
        return sorted(filter(None, map(known.get, longest)))
    return []


def _with_start_up(idle: list[Span], quiet: list[Span], first: int, last: int) -> list[Span]:
    folds, left = list(idle), last - first - sum(fold.length for fold in idle)
    for span in sorted(quiet, key=lambda span: -span.length):
        is_apart = all(span.end <= fold.start or fold.end <= span.start for fold in folds)
        if is_apart and span.end <= last and span.length >= _WORTH_FOLDING * left:
            folds.append(span)
            left -= span.length
    return sorted(folds)


def time_scale(clocks: list[tuple[Trace, int]], start_up: list[Span], origin: int, first: int, last: int) -> TimeScale:
    """The scale for activity from `first` to `last`. Each trace comes with its clock offset."""
    idle = [span for span in _idle_spans(clocks) if first <= span.start and span.end <= last]
    folds = _with_start_up(idle, start_up, first, last)
    if not folds:
        return TimeScale(origin)
    work = max(last - first - sum(fold.length for fold in folds), MILLISECOND)
    # A power of two changes seldom as the recording grows, so that the axis holds still.
    width = 2 ** int(np.log2(work * min(_ONE_FOLD, _ALL_FOLDS / len(folds))))
    return TimeScale(origin, tuple(fold for fold in folds if fold.length > 2 * width), width)
