"""Works out the allocator's first state from a snapshot, which holds only the last state and the events before it."""

from __future__ import annotations

import numpy as np

from gpuviz.core import Action, Replay, select
from gpuviz.core.array_types import Events
from gpuviz.formats.read.builder import Memory

_UNDO = {
    Action.SEGMENT_ALLOC: Action.SEGMENT_FREE,
    Action.SEGMENT_FREE: Action.SEGMENT_ALLOC,
    Action.SEGMENT_MAP: Action.SEGMENT_UNMAP,
    Action.SEGMENT_UNMAP: Action.SEGMENT_MAP,
}


def _of_kind(rows: Events, *actions: Action) -> Events:
    return select(rows, np.isin(rows["action"], actions))


def _first_state(device: int, last: Events, events: Events) -> Events:
    replay = Replay(device)
    replay.restore(_of_kind(last, Action.SEGMENT_ALLOC, Action.SEGMENT_MAP), 1)
    undone = _of_kind(events, *_UNDO)[::-1].copy()
    undone["action"], undone["time"] = [_UNDO[action] for action in undone["action"].tolist()], 0
    replay.feed(undone)

    at_blocks = np.flatnonzero(events["action"] <= Action.FREE_COMPLETED)
    addresses, index = np.unique(events["address"][at_blocks], return_index=True)
    firsts = events.take(at_blocks[index])
    freed = select(firsts, firsts["action"] != Action.ALLOC)
    pending = select(
        freed, (freed["action"] == Action.FREE_COMPLETED) & (events["action"] == Action.FREE_REQUESTED).any()
    )
    untouched = select(last, (last["action"] <= Action.FREE_REQUESTED) & ~np.isin(last["address"], addresses))
    freed["action"], pending["action"] = Action.ALLOC, Action.FREE_REQUESTED
    # Blocks are added from the highest address down, since a block's true size depends on its upper neighbour.
    for rows in (untouched, freed[::-1].copy(), pending):
        replay.feed(rows)
    state = replay.checkpoint()
    state["time"] = 0
    return state


def _outline(state: Events) -> list[tuple[int, int, int]]:
    return state[["action", "address", "size"]].tolist()


def rebuild(device: int, last: Events, events: Events) -> tuple[Memory, int]:
    """Also returns the most by which allocated memory ever exceeds reserved, which is 0 in any true snapshot."""
    held = _of_kind(last, Action.ALLOC)
    if len(held) and len(allocations := np.flatnonzero(events["action"] == Action.ALLOC)[::-1]):
        addresses, latest = np.unique(events["address"][allocations], return_index=True)
        index = np.minimum(np.searchsorted(addresses, held["address"]), len(addresses) - 1)
        rows = allocations[latest[index]]
        same = (addresses[index] == held["address"]) & (events["requested"][rows] == held["requested"])
        events["size"][rows[same]] = held["size"][same]  # The last state gives these sizes exactly.

    first, replayed, expected = _first_state(device, last, events), Replay(device), Replay(device)
    replayed.restore(first, 1)
    excess = 0
    for part in np.split(events, range(1 << 16, len(events), 1 << 16)):
        times = part["time"].copy()
        replayed.feed(part)
        levels = replayed.levels()
        excess = int((levels["allocated"] - levels["reserved"]).max(initial=excess))
        replayed.forget_history(0)
        part["time"] = times
    expected.restore(last, 1)
    agrees = _outline(replayed.checkpoint()) == _outline(expected.checkpoint())
    return Memory(first, events, None if agrees else last), excess
