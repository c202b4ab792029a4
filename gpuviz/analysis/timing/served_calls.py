"""Gives steps to a job that has none of its own, such as a server: one for each call of its model."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuviz.analysis.intervals import merged
from gpuviz.core import NEVER
from gpuviz.core.array_types import Numbers, Times
from gpuviz.session.cache import Lag
from gpuviz.session.file.columns import MICROSECOND
from gpuviz.session.tables.versions import Table
from gpuviz.session.trace import Trace

from .phases import BACKWARD

FEWEST_CALLS = 5  # A script that calls its model only a few times has no loop to time.


class ServedCalls(NamedTuple):
    """Each step lasts from one call of the most called model until the next, or until its cell or the job ends."""

    numbers: Numbers
    starts: Times
    ends: Times


def model_calls(trace: Trace) -> tuple[Times, Numbers]:
    """When each outermost call began, and its module. A data set's transforms are left out."""
    notes = trace.notes
    calls, fetches = notes.calls.rows, notes.fetches.rows[notes.fetches.rows["in_background"] != 1]
    starts, ends = merged(fetches["start"], fetches["time"])
    is_loading = np.searchsorted(starts, calls["time"], "right") > np.searchsorted(ends, calls["time"])
    calls = calls[~is_loading & (calls["time"] >= notes.thinned_until("calls"))]
    return calls["time"], calls["module"]


def _served_calls(trace: Trace) -> ServedCalls | None:
    notes, (times, modules) = trace.notes, model_calls(trace)
    if len(times) < FEWEST_CALLS or any(owner.phase == BACKWARD for owner in notes.owners.values()):
        return None
    _, firsts, counts = np.unique(modules, return_index=True, return_counts=True)
    if counts.max() < FEWEST_CALLS:
        return None
    # A call's time is that of its first allocation, which belongs in its step.
    starts = np.unique(times[modules == modules[firsts[counts == counts.max()].min()]]) - MICROSECOND
    cell_ends = np.sort([NEVER, *(span.end for span in notes.ranges.values() if span.kind == "cell" and span.end)])
    last = max(trace.last_event, int(starts[-1]) + MICROSECOND) if trace.finished else NEVER
    ends = np.minimum(np.append(starts[1:], last), cell_ends[np.searchsorted(cell_ends, starts, "right")])
    earlier = notes.removed("calls") + int((notes.calls.rows["time"] < notes.thinned_until("calls")).sum())
    numbers, has_ended = np.arange(len(starts)) + earlier * len(starts) // len(times), ends < NEVER
    return ServedCalls(numbers[has_ended], starts[has_ended], ends[has_ended])


def served_calls(trace: Trace) -> ServedCalls | None:
    """It is None for a job that ends steps or runs backward passes."""
    if len(trace.notes.steps) or len(trace.notes.calls) < FEWEST_CALLS:
        return None
    reads = Table.STEPS | Table.THINNED | Table.RANGES | Table.ENDING
    # The last event matters only once the job has ended, and a backward pass only as a new owner.
    lag = Lag(Table.CLOCK | Table.NAMES, renew_on=len(trace.notes.owners))
    return trace.cache.get(_served_calls, lambda: _served_calls(trace), reads=reads, lag=lag)
