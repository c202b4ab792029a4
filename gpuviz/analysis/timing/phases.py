"""Finds when a job on the CPU was in its passes, and when it was held up by a collective, from its allocations."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuviz.analysis.attribution.owners import owners_of
from gpuviz.analysis.intervals import merged
from gpuviz.core import NEVER, select
from gpuviz.core.array_types import Blocks, Numbers, OwnerNumbers, Times
from gpuviz.session.file.collectives import Calls, Flag, has
from gpuviz.session.tables.rows import PHASES
from gpuviz.session.trace import Trace
from gpuviz.units import MILLISECOND

FORWARD, BACKWARD = PHASES.index("forward"), PHASES.index("backward")
_PROMPTLY = 5 * MILLISECOND  # A thread that waited for a call wakes within this time, even on a busy host.
_WAKES_EARLY = 10  # Activity in the last tenth of a call is the job waking, since the call's end is noted late.
_WAKES_LATE = 4  # After a long wait, the job may take a quarter as long again to allocate.


class Passes(NamedTuple):
    """Forward and backward passes, in order."""

    starts: Times
    ends: Times
    phases: Numbers

    def of(self, phase: int) -> tuple[Times, Times]:
        return self.starts[self.phases == phase], self.ends[self.phases == phase]


def phases_of(trace: Trace, owners: OwnerNumbers) -> Numbers:
    numbers, index = np.unique(owners, return_inverse=True)
    return np.array([PHASES.index(owners_of(trace)[number].phase) for number in numbers.tolist()], int)[index]


def _last_by(times: Times, limits: Times) -> Times:
    """For each limit, the latest of the sorted times that is not after it, or 0."""
    return np.append(0, times)[np.searchsorted(times, limits, "right")]


def _in_passes(trace: Trace, blocks: Blocks, stops: Times) -> tuple[Blocks, Numbers]:
    """The blocks of forward and backward passes, and the phase of each.

    Autograd records logging too, such as a parameter's norm. So a forward pass begins only in a module, or at a line
    that a backward pass returns to.
    """
    phases = phases_of(trace, blocks["owner"])
    blocks, phases = select(blocks, in_pass := np.isin(phases, (FORWARD, BACKWARD))), phases[in_pass]
    owners, owner_of = blocks["owner"], owners_of(trace)
    reached = {owner_of[number].site for number in np.unique(owners[phases == BACKWARD]).tolist()}
    is_sure = owner_of.mask(owners, lambda o: bool(o.module) or o.call_site is not None or o.site in reached)
    if not (is_sure & (phases == FORWARD)).any():
        return blocks, phases
    step, index = np.searchsorted(stops, blocks["allocated_at"]), np.arange(len(blocks))
    is_first = (np.diff(phases, prepend=-1) != 0) | (np.diff(step, prepend=-1) != 0)
    last_sure, last_first = (np.maximum.accumulate(np.where(mask, index, -1)) for mask in (is_sure, is_first))
    kept = (phases == BACKWARD) | (last_sure >= last_first)
    return select(blocks, kept), phases[kept]


def passes(trace: Trace, blocks: Blocks, calls: Calls, stops: Times) -> Passes:
    """`blocks` are oldest first. No pass goes on past one of `stops`, such as where an optimizer begins or ends.

    A forward pass lasts until its backward pass. Any other pass lasts until its last allocation, free or collective.
    """
    blocks, phases = _in_passes(trace, blocks, stops)
    born = blocks["allocated_at"]
    step = np.searchsorted(stops, born)
    firsts = np.flatnonzero((np.diff(phases, prepend=-1) != 0) | (np.diff(step, prepend=-1) != 0))
    starts, stop = born[firsts], np.append(stops, NEVER)[step[firsts]]
    following = np.append(starts, NEVER)[1:]
    awaited = calls["ended_at"][np.isin(phases_of(trace, calls["owner"]), (FORWARD, BACKWARD))]
    activity = np.sort(np.concatenate([born, blocks["free_requested_at"], awaited]))
    ends = _last_by(activity, np.minimum(following, stop) - 1)
    leads_on = (phases[firsts] == FORWARD) & (following < stop)
    return Passes(starts, np.where(leads_on, following, np.maximum(ends, starts)), phases[firsts])


def held_up(blocks: Blocks, calls: Calls) -> tuple[Times, Times]:
    """The intervals in which the job waited for one of these calls, which have all ended.

    It waited for an asynchronous call from its last allocation or free, if the next one came as soon as the call ended.
    """
    own = select(blocks, blocks["owner"] != 0)  # The backend's threads run no Python, so their blocks have no owner.
    activity = np.sort(np.append(own["allocated_at"], own["free_requested_at"]))
    blocking, (starts, ends) = select(calls, ~has(calls, Flag.ASYNC)), merged(calls["started_at"], calls["ended_at"])
    since = np.maximum(_last_by(activity, ends - np.minimum(_PROMPTLY, (ends - starts) // _WAKES_EARLY)), starts)
    resumed = np.append(activity, NEVER)[np.searchsorted(activity, since, "right")]
    waited = resumed - ends <= np.maximum(_PROMPTLY, (ends - since) // _WAKES_LATE)
    return np.append(blocking["started_at"], since[waited]), np.append(blocking["ended_at"], ends[waited])
