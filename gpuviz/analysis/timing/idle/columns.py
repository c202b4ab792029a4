"""The `blocked` and `gpu_busy` of each step."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from gpuviz.analysis.intervals import Intervals
from gpuviz.analysis.selection import main_device
from gpuviz.core.array_types import Durations
from gpuviz.session.tables.series import UNKNOWN, Samples
from gpuviz.session.tables.transfers import Utilisation
from gpuviz.session.trace import Trace

_COVERED = 0.5  # A span has a utilisation if readings cover this share of it.


def readings_of(trace: Trace) -> Samples[Utilisation]:
    """Those of the rank's busiest GPU, in order."""
    rows = trace.notes.utilisation.rows
    return rows[rows["device"] == main_device(trace)] if len(rows) else rows


def blocked_in(trace: Trace, on_host: Intervals) -> Durations:
    """For spans from one step's end to a later one's, the time inside copies and waits. Other spans get UNKNOWN."""
    steps = trace.notes.steps.rows
    first, last = (np.searchsorted(steps["time"], times, "right") for times in on_host)
    ends = np.append(UNKNOWN, steps["time"])
    blocked, unknown = (np.append(0, np.cumsum(each)) for each in (steps["blocked"], steps["blocked"] == UNKNOWN))
    is_known = (ends[first] == on_host.starts) & (ends[last] == on_host.ends) & (unknown[first] == unknown[last])
    # The threads of a backward pass on several GPUs can be blocked at the same time.
    return np.where(is_known, np.minimum(blocked[last] - blocked[first], on_host.ends - on_host.starts), UNKNOWN)


def gpu_busy_in(trace: Trace, spans: Intervals) -> NDArray[np.float64]:
    """The mean of the driver's readings over each span, as a share. It is NaN where too few readings cover the span."""
    if not len(readings := readings_of(trace)):
        return np.full(len(spans.starts), np.nan)
    zero, lengths = readings["start"][0], readings["time"] - readings["start"]
    edges = np.column_stack([readings["start"], readings["time"]]).ravel() - zero

    def within(amounts: NDArray[np.float64]) -> NDArray[np.float64]:
        so_far = np.repeat(np.append(0, amounts.cumsum()), 2)[1:-1]
        return np.interp(spans.ends - zero, edges, so_far) - np.interp(spans.starts - zero, edges, so_far)

    covered, busy = within(lengths * 1.0), within(lengths * readings["percent"] / 100)
    is_known = covered >= np.maximum(_COVERED * (spans.ends - spans.starts), 1)
    return np.where(is_known, np.round(busy / np.maximum(covered, 1), 3), np.nan)
