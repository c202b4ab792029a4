"""Splits memory that is reserved but not allocated by the reason that an allocation could not use it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuviz.analysis import frameworks
from gpuviz.analysis.blocks.lifetimes import FREE, PENDING_FREE, Layout
from gpuviz.session.tables.notes import Notes
from gpuviz.session.tables.rows import DEFAULT_ORIGIN
from gpuviz.session.trace import Trace


class UnusedReserved(NamedTuple):
    by_cause: dict[str, int]
    largest_hole: int  # Among the free blocks in the request's own pool and stream.
    pools: int  # How many other pools hold free blocks.

    @property
    def total(self) -> int:
        return sum(self.by_cause.values())

    @property
    def main_cause(self) -> str:
        return max(self.by_cause, key=self.by_cause.__getitem__)


def unused_reserved(notes: Notes, layout: Layout, requester: int) -> UnusedReserved:
    """`requester` is the number of the request's origin, which gives its stream and pool."""
    asking = notes.origins.get(requester, DEFAULT_ORIGIN)
    by_cause = {"fragmentation": 0, "other_stream": 0, "graph_pool": 0, "pending_free": layout.total(PENDING_FREE)}
    free = layout.state == FREE
    sizes, origins = layout.blocks["size"][free], layout.segments["origin"][layout.segment_of[free]]
    largest, pools = 0, set()
    for number in np.unique(origins).tolist():
        origin, holes = notes.origins.get(number, DEFAULT_ORIGIN), sizes[origins == number]
        if origin.pool != asking.pool:
            cause = "graph_pool"
            pools.add(origin.pool)
        elif origin.stream != asking.stream:
            cause = "other_stream"
        else:
            cause, largest = "fragmentation", max(largest, int(holes.max()))
        by_cause[cause] += int(holes.sum())
    return UnusedReserved(by_cause, largest, len(pools))


_CURES = {
    "other_stream": "Allocate on one stream, or keep long-lived tensors off the side stream.",
    "graph_pool": "Let graphs share one pool (pool=graph.pool()), or delete unused graphs and MemPools.",
    "pending_free": "Have the allocating stream wait for the other (wait_stream) in place of record_stream.",
}


def cure_for(cause: str, trace: Trace) -> str | None:
    """What the user can change in their code. They cannot change the streams that FSDP uses."""
    uses_fsdp = frameworks.FSDP.is_among(trace.notes.frames.values())
    return None if uses_fsdp and cause in ("other_stream", "pending_free") else _CURES.get(cause)
