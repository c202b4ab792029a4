"""Finds what the segment map marks for NCCL: the buffers of collectives in flight, and registered segments."""

from __future__ import annotations

import numpy as np

from gpuviz.analysis.blocks.lifetimes import FREE, Layout
from gpuviz.core.array_types import Mask, Spans
from gpuviz.session.trace import Trace


def in_collectives(trace: Trace, device: int, time: int, layout: Layout) -> dict[int, str]:
    """The collective that is reading or writing each block at `time`, by the block's index in the layout."""
    found = {}
    for call in trace.collectives.between(time, time, 4096)[-256:] if trace.collectives.count else ():
        for address in (int(call["input"]), int(call["output"])) if call["device"] == device else ():
            index = int(np.searchsorted(layout.blocks["address"], address, "right")) - 1
            block = layout.blocks[index]
            if index >= 0 and address < block["address"] + block["size"] and layout.state[index] != FREE:
                found[index] = f"{trace.notes.label(int(call['operation']))} {int(call['sequence']):,}"
    return found


def registered(trace: Trace, segments: Spans) -> Mask:
    """A mask of the segments that are registered with NCCL, as inferred from torch's settings."""
    pools = trace.notes.registered
    if not pools:
        return np.zeros(len(segments), bool)
    origins = [trace.notes.origins.get(number) for number in segments["origin"].tolist()]
    private = ["private" in pools and bool(origin and origin.is_private_pool) for origin in origins]
    named = [bool(origin and origin.pool in pools) for origin in origins]
    return (np.array(named, bool) | np.array(private, bool) | ("all" in pools)) & (segments["expandable"] == 0)
