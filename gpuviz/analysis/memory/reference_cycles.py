"""Finds tensors that are caught in reference cycles, and so stay until the garbage collector runs."""

from __future__ import annotations

from bisect import bisect_right

import numpy as np

from gpuviz.analysis.blocks.lifetimes import blocks_between
from gpuviz.core import select
from gpuviz.core.array_types import Blocks
from gpuviz.session.trace import Trace

_FEWEST = 3  # Blocks of one owner. Fewer may be left over from set-up.
_USUAL = 0.5  # If a smaller share of an owner's blocks is freed in a collection, that was chance.
_CLOCK_ERROR_NS = 20_000  # Events and collections are timed by different clocks.


def collected(trace: Trace, device: int, until: int) -> Blocks:
    """The recent blocks that a garbage collection freed, from owners whose blocks are usually freed that way."""
    pauses, starts = trace.notes.pauses.rows, trace.chunks(device).starts
    begin = starts[max(bisect_right(starts, until) - 2, 0)] if len(pauses) else until
    blocks = blocks_between(trace, device, begin, until, to_their_ends=False, changing=True)
    blocks = select(blocks, (blocks["free_requested_at"] <= until) & (blocks["owner"] > 0))
    if not len(pauses):
        return blocks[:0]
    pause = pauses[
        np.searchsorted(pauses["time"], blocks["free_requested_at"] - _CLOCK_ERROR_NS).clip(max=len(pauses) - 1)
    ]
    freed = blocks["free_requested_at"]
    inside = (freed >= pause["start"] - _CLOCK_ERROR_NS) & (freed <= pause["time"] + _CLOCK_ERROR_NS)
    _, index, counts = np.unique(blocks["owner"], return_inverse=True, return_counts=True)
    theirs = np.bincount(index, inside, len(counts))
    return select(blocks, inside & ((theirs >= _FEWEST) & (theirs >= _USUAL * counts))[index])


def owners_collected(trace: Trace, device: int, until: int) -> set[int]:
    return set(collected(trace, device, until)["owner"].tolist())
