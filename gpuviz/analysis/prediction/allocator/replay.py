"""Replays a workload through the allocator model."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gpuviz.analysis.prediction.recorded.workload import CACHE_EMPTIED, FOREVER, Workload
from gpuviz.core import EVENT, LEVEL, NEVER, Action
from gpuviz.core.array_types import Events
from gpuviz.core.simulation import Outcome, Simulation

from .limits import Limit
from .settings import Settings
from .tuning import lanes_of, rules_for

_NOBODY = 2**32 - 1  # The model treats a release as empty_cache() if no allocation has the same owner.
_EDGES = {Action.ALLOC: "start", Action.FREE_REQUESTED: "end", Action.FREE_COMPLETED: "done"}


def _events(workload: Workload) -> Events:
    blocks = workload.blocks
    events = np.zeros((len(blocks), len(_EDGES)), EVENT)
    events["action"], events["address"], events["device"] = list(_EDGES), blocks["start"][:, None] + 1, workload.device
    for name in ("requested", "owner", "origin"):
        events[name] = blocks[name][:, None]
    positions = np.column_stack([blocks[name] for name in _EDGES.values()])
    happens, is_release = (positions < FOREVER) & (blocks["role"] >= 0)[:, None], blocks["role"] == CACHE_EMPTIED
    happens[is_release, 0], events["action"][is_release], events["owner"][is_release] = (
        True,
        Action.SEGMENT_FREE,
        _NOBODY,
    )
    order = np.flatnonzero(happens)[np.argsort((2 * positions + [1, 0, 0])[happens], kind="stable")]  # Frees go first.
    events = events.ravel().take(order)
    events["time"] = blocks["time"][np.minimum(positions.ravel()[order], len(blocks) - 1)]
    return events


def _on_the_host(workload: Workload, limit: Limit | None) -> Outcome:
    """CPU tensors come straight from malloc, so nothing is rounded or cached."""
    levels = np.zeros(len(workload.blocks), LEVEL)
    levels["time"] = workload.blocks["time"]
    levels["allocated"] = levels["reserved"] = workload.levels()
    peak = int(levels["allocated"].max(initial=0))
    return Outcome(peak, peak, 0, int(limit is not None and peak > limit.bytes), 0, levels)


def replay(workload: Workload, settings: Settings, limit: Limit | None) -> Outcome:
    if workload.device < 0:
        return _on_the_host(workload, limit)
    trace, device, start = workload.trace, workload.device, int(workload.blocks["time"][0])
    # A change gives a negative origin to the blocks that it puts on a stream of their own.
    lanes, blocks = lanes_of(trace), workload.blocks.copy()
    lanes += [2 * (max(lanes) + 1 + stream) for stream in range(-blocks["origin"].min(initial=0))]
    blocks["origin"] %= len(lanes)
    simulation = Simulation(rules_for(trace, device, settings, limit, start), lanes)
    simulation.feed(_events(replace(workload, blocks=blocks)), device, NEVER)
    return simulation.finish()
