"""Finds the blocks that a recording labelled as parameters or optimizer state. A label has an address and a time."""

from __future__ import annotations

from bisect import bisect_right

import numpy as np

from gpuviz.analysis.blocks.lifetimes import live_at
from gpuviz.core import NEVER
from gpuviz.core.array_types import Blocks
from gpuviz.session.cache import Lag
from gpuviz.session.tables.model_rows import TensorRow
from gpuviz.session.tables.versions import Table
from gpuviz.session.trace import Trace


def labels_of(trace: Trace, blocks: Blocks) -> dict[int, TensorRow]:
    """The label of each block that has one, by its index in `blocks`."""
    labels, found = trace.notes.tensors, {}
    at_labels = np.flatnonzero(np.isin(blocks["address"], list(labels)))
    if not len(at_labels):
        return {}
    known_until = _end_of_chunk(trace, int(blocks["allocated_at"].max()))
    lives = blocks[["address", "allocated_at", "free_requested_at"]][at_labels].tolist()
    for index, (address, born, freed) in zip(at_labels.tolist(), lives, strict=True):
        label = labels[address]
        # A block that outlives its chunk looks as if it were never freed, but another may have taken its address since.
        may_be_gone = freed == NEVER and label.time > known_until
        if born <= label.time < freed and (not may_be_gone or _births(trace, label.time).get(address, born) == born):
            found[index] = label
    return found


def _end_of_chunk(trace: Trace, time: int) -> int:
    starts = (trace.chunks(device).starts for device in trace.devices)
    return min((each[at] for each in starts if (at := bisect_right(each, time)) < len(each)), default=NEVER)


def _births(trace: Trace, time: int) -> dict[int, int]:
    """When each labelled block that is live at `time` was allocated, by its address."""

    def look() -> dict[int, int]:
        labels, found = trace.notes.tensors, dict[int, int]()
        for device in trace.devices:
            if (live := live_at(trace, device, time)) is not None:
                found |= dict(live[["address", "allocated_at"]][np.isin(live["address"], list(labels))].tolist())
        return found

    # Events after that time cannot change the answer.
    lag = Lag(Table.EVENTS, renew_on=min(trace.last_event, time))
    return trace.cache.get((_births, time), look, reads=Table.TENSORS, lag=lag)
