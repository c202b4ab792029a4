"""What can still be known of a moment whose events were trimmed to keep within `max_disk`."""

from __future__ import annotations

from bisect import bisect_right

import numpy as np

from gpuviz.core import BLOCK, NEVER, select
from gpuviz.core.array_types import Blocks
from gpuviz.session.trace import Trace

from .lifetimes import live_at


def sampled_owners(trace: Trace, device: int, time: int) -> dict[int, int] | None:
    """Each owner's bytes at the overview's last sample by `time`. None if that moment's events were not trimmed."""
    starts, chunks = trace.chunks(device)
    chunk = chunks[max(bisect_right(starts, time) - 1, 0)] if chunks else None
    if chunk is None or chunk.offset or not chunk.overviews:
        return None
    with trace.decoding():
        return chunk.overviews[device].held_at(time)


def known_live_at(trace: Trace, device: int, time: int) -> Blocks | None:
    """The blocks that are live at `time`. If that moment was trimmed, those that survived until the next kept chunk."""
    starts, chunks = trace.chunks(device)
    at = max(bisect_right(starts, time) - 1, 0)
    if not chunks or chunks[at].offset:
        return live_at(trace, device, time)
    resumed = next((start for start, chunk in zip(starts[at:], chunks[at:], strict=True) if chunk.offset), None)
    later = None if resumed is None else live_at(trace, device, resumed)
    return None if later is None else select(later, later["allocated_at"] <= time)


def blocks_at_peak(trace: Trace, device: int) -> Blocks | None:
    """If the peak's events were trimmed, each owner's bytes come as one block. An overview always samples the peak."""
    peak_at = trace.totals(device).peak_at
    if (held := sampled_owners(trace, device, peak_at)) is None:
        return live_at(trace, device, peak_at)
    blocks = np.zeros(len(held), BLOCK)
    blocks["owner"], blocks["size"] = list(held), list(held.values())
    blocks["allocated_at"], blocks["free_requested_at"], blocks["freed_at"] = peak_at, NEVER, NEVER
    return blocks
