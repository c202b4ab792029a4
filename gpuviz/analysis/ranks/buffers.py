"""What the segment map marks for NCCL: the buffers of collectives in flight, and registered segments."""

from __future__ import annotations

import numpy as np

from ...core import Rows
from ...session.trace import Trace
from ..blocks import FREE, Layout


def in_collectives(trace: Trace, device: int, time: int, layout: Layout) -> dict[int, str]:
    """By index in the layout, the operation that is reading or writing that block."""
    found = {}
    for call in trace.collectives.between(time, time, 4096)[-256:] if trace.collectives.count else ():
        for address in (int(call["input"]), int(call["output"])) if call["device"] == device else ():
            index = int(np.searchsorted(layout.blocks["address"], address, "right")) - 1
            block = layout.blocks[index]
            if index >= 0 and address < block["address"] + block["size"] and layout.state[index] != FREE:
                found[index] = f"{trace.notes.value('labels', int(call['operation']))} {int(call['sequence']):,}"
    return found


def registered(trace: Trace, segments: Rows) -> Rows:
    """Inferred from torch's settings: NCCL does not tell. Expandable segments cannot be registered."""
    pools = trace.notes.keyed["registered"]
    if not pools:
        return np.zeros(len(segments), bool)
    origins = [trace.notes.origin(number) for number in segments["origin"].tolist()]
    private = ["private" in pools and bool(origin and (origin.pool_high or origin.pool_low)) for origin in origins]
    named = [bool(origin and origin.pool in pools) for origin in origins]
    return (np.array(named, bool) | np.array(private, bool) | ("all" in pools)) & (segments["expandable"] == 0)
