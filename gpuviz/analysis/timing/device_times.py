"""Puts a GPU's own times in place of the host's, which runs ahead of it."""

from __future__ import annotations

import numpy as np

from gpuviz.core.array_types import Indexes, Records, Times
from gpuviz.session.tables.series import UNKNOWN
from gpuviz.session.trace import Trace
from gpuviz.units import MILLISECOND

_TIMED_PARTS = ("forward", "backward", "optimizer")
_SAME_MOMENT = MILLISECOND  # A step and its device times are noted separately, each with a reading of the clock.


def _nearest(times: Times, wanted: Times) -> Indexes:
    """For each wanted time, the index of the nearest of the sorted `times`."""
    return np.searchsorted(times[:-1] + np.diff(times) // 2, wanted)


def add_device_times(trace: Trace, steps: Records) -> None:
    """Steps that the device did not time are left as they are."""
    ends, every_end = steps["host_ended_at"], trace.notes.steps.rows["time"]
    timed = trace.notes.device_steps.between(int(ends[0]) - _SAME_MOMENT, int(ends[-1]) + _SAME_MOMENT)
    first, last = np.searchsorted(every_end, ends[[0, -1]])
    neighbours = every_end[max(first - 1, 0) : last + 2]
    own_end = neighbours[_nearest(neighbours, timed["time"])]
    is_wanted = (abs(own_end - timed["time"]) < _SAME_MOMENT) & np.isin(own_end, ends)
    timed, at = timed[is_wanted], np.searchsorted(ends, own_end[is_wanted])
    # What comes before the first pass of a run or a cell is set-up, and no part of a step.
    started_at = np.where(steps["follows_a_step"][at], timed["started_at"], timed["first_pass_at"])
    between = timed["ended_at"] - started_at - sum(timed[name] for name in _TIMED_PARTS)
    steps["started_at"][at], steps["between"][at] = started_at + between.clip(max=0), between.clip(0)
    for name in ("ended_at", *_TIMED_PARTS):
        steps[name][at] = timed[name]
    steps["exposed"][at] = np.where(steps["follows_a_step"][at], timed["exposed"], UNKNOWN)
