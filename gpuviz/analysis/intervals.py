"""Sets of intervals of time, each given as an array of starts and an array of ends."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuviz.core.array_types import Durations, Times


class Span(NamedTuple):
    start: int
    end: int

    @property
    def length(self) -> int:
        return self.end - self.start


class Intervals(NamedTuple):
    starts: Times
    ends: Times


def merged(starts: Times, ends: Times) -> Intervals:
    """The union of intervals, in order."""
    order = np.argsort(starts, kind="stable")
    starts, reach = starts[order], np.maximum.accumulate(ends[order])
    apart = starts[1:] > reach[:-1]
    return Intervals(np.concatenate([starts[:1], starts[1:][apart]]), np.concatenate([reach[:-1][apart], reach[-1:]]))


def covered_by(times: Times, starts: Times, ends: Times) -> Durations:
    """For each time, the length of the merged intervals that lies before it."""
    index = np.searchsorted(starts, times, "right")
    before = np.append(0, np.cumsum(ends - starts))[index]
    return before - np.maximum(np.append(0, ends)[index] - times, 0) * (index > 0)


def overlap(spans: Intervals, starts: Times, ends: Times) -> Durations:
    """For each of the spans, how much of it these intervals cover. They may overlap each other."""
    union = merged(starts, ends)
    return covered_by(spans.ends, *union) - covered_by(spans.starts, *union)
