"""Puts a GPU's own times in place of the host's, which runs ahead of it. A profiler trace's parts come the same way."""

from __future__ import annotations

import numpy as np

from gpuviz.core.array_types import Indexes, Records, Times
from gpuviz.session.tables.series import UNKNOWN
from gpuviz.session.trace import Trace
from gpuviz.units import MILLISECOND

from .served_calls import model_calls

_TIMED_PARTS = ("forward", "backward", "optimizer")
_SAME_MOMENT = MILLISECOND  # A step and its device times are noted separately, each with a reading of the clock.


def _nearest(times: Times, wanted: Times) -> Indexes:
    """For each wanted time, the index of the nearest of the sorted `times`."""
    return np.searchsorted(times[:-1] + np.diff(times) // 2, wanted)


def _rows_of_steps(trace: Trace, steps: Records) -> tuple[Records, Indexes]:
    """The device's rows, and the index of each one's step."""
    ends, every_end = steps["host_ended_at"], trace.notes.steps.rows["time"]
    timed = trace.notes.device_steps.between(int(ends[0]) - _SAME_MOMENT, int(ends[-1]) + _SAME_MOMENT)
    first, last = np.searchsorted(every_end, ends[[0, -1]])
    neighbours = every_end[max(first - 1, 0) : last + 2]
    own_end = neighbours[_nearest(neighbours, timed["time"])]
    is_wanted = (abs(own_end - timed["time"]) < _SAME_MOMENT) & np.isin(own_end, ends)
    return timed[is_wanted], np.searchsorted(ends, own_end[is_wanted])


def _rows_of_calls(trace: Trace, steps: Records) -> tuple[Records, Indexes]:
    """A server's GPU is timed from each call to the next. A step that has the rows of all its calls gets their sum."""
    calls, timed = model_calls(trace)[0], trace.notes.device_steps.rows
    # A row is noted just after the next call's first allocation.
    call = np.searchsorted(calls, timed["time"], "right") - 2
    firsts, lasts = (np.searchsorted(calls, steps[name]) for name in ("host_started_at", "host_ended_at"))
    first_rows, last_rows = np.searchsorted(call, firsts), np.searchsorted(call, lasts)
    at = np.flatnonzero((last_rows - first_rows == lasts - firsts) & (lasts > firsts))
    # The first row also covers the calls that came before the job was taken for a server.
    at = at[
        (first_rows[at] > 0)
        & (calls[np.minimum(lasts[at], len(calls) - 1)] - steps["host_ended_at"][at] < _SAME_MOMENT)
    ]
    summed = timed[first_rows[at]]
    summed["ended_at"] = timed["ended_at"][last_rows[at] - 1]
    for name in (*_TIMED_PARTS, "loading", "graphs"):
        totals = np.append(0, timed[name].cumsum())
        summed[name] = totals[last_rows[at]] - totals[first_rows[at]]
    return summed, at


def add_device_times(trace: Trace, steps: Records) -> None:
    """Steps that the device did not time are left as they are."""
    timed, at = (_rows_of_steps if len(trace.notes.steps) else _rows_of_calls)(trace, steps)
    follows, graphs = steps["follows_a_step"][at], timed["graphs"].clip(0)
    # What comes before the first pass of a run or a cell is set-up, and no part of a step.
    started_at = np.where(follows, timed["started_at"], timed["first_pass_at"])
    between = timed["ended_at"] - started_at - graphs - sum(timed[name] for name in _TIMED_PARTS)
    steps["started_at"][at], steps["between"][at] = started_at + between.clip(max=0), between.clip(0)
    steps["ended_at"][at] = timed["ended_at"]
    for name in _TIMED_PARTS:  # A CUDA graph that holds several parts hides how they divide.
        steps[name][at] = np.where(graphs > 0, UNKNOWN, timed[name])
    steps["loading"][at] = np.where(follows, np.minimum(timed["loading"], between.clip(0)), UNKNOWN)
    steps["exposed"][at] = np.where(follows, timed["exposed"], UNKNOWN)
    has_a_pass = (timed["forward"] > 0) | (graphs > 0)
    steps["passes"][at[has_a_pass]] = steps["passes"][at[has_a_pass]].clip(1)
