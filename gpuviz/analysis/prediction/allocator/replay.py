"""Replays a workload through the allocator model."""

from __future__ import annotations

import numpy as np

from gpuviz.analysis.prediction.allocator.limits import Limit
from gpuviz.analysis.prediction.allocator.settings import Settings
from gpuviz.analysis.prediction.allocator.tuning import lanes_of, rules_for
from gpuviz.analysis.prediction.recorded.workload import FOREVER, Workload
from gpuviz.core import EVENT, LEVEL, NEVER, Action
from gpuviz.core.array_types import Events
from gpuviz.core.simulation import Outcome, Simulation

_NOBODY = 2**32 - 1  # The model takes a release for empty_cache() if no request has its owner.


def _events(workload: Workload) -> Events:
    blocks, releases = workload.blocks, workload.releases
    edges = {Action.ALLOC: "start", Action.FREE_REQUESTED: "end", Action.FREE_COMPLETED: "done"}
    events = np.zeros(len(edges) * len(blocks) + len(releases), EVENT)
    of_blocks = events[: len(edges) * len(blocks)].reshape(-1, len(edges))
    events["action"], events["owner"], events["device"] = Action.SEGMENT_FREE, _NOBODY, workload.device
    of_blocks["action"], of_blocks["address"] = list(edges), np.arange(1, len(blocks) + 1)[:, None]
    for name in ("requested", "owner", "origin"):
        of_blocks[name] = blocks[name][:, None]
    positions = np.append(np.column_stack([blocks[name] for name in edges.values()]), releases)
    order = np.argsort(positions, kind="stable")[: np.count_nonzero(positions != FOREVER)]
    events = events.take(order)
    events["time"] = workload.times[np.clip(positions[order], 0, len(workload.times) - 1).astype(int)]
    return events


def _on_the_host(workload: Workload, limit: Limit | None) -> Outcome:
    """CPU tensors come straight from malloc, so nothing is rounded or cached."""
    events, peak = _events(workload), workload.peak().bytes
    signs = (events["action"] == Action.ALLOC).astype(np.int64) - (events["action"] == Action.FREE_REQUESTED)
    levels = np.zeros(len(events), LEVEL)
    levels["time"] = events["time"]
    levels["allocated"] = levels["reserved"] = np.cumsum(signs * events["requested"])
    return Outcome(peak, peak, 0, int(limit is not None and peak > limit.bytes), 0, levels)


def replay(workload: Workload, settings: Settings, limit: Limit | None) -> Outcome:
    if workload.device < 0:
        return _on_the_host(workload, limit)
    trace, device = workload.trace, workload.device
    simulation = Simulation(rules_for(trace, device, settings, limit, int(workload.times[0])), lanes_of(trace))
    simulation.feed(_events(workload), device, NEVER)
    return simulation.finish()
