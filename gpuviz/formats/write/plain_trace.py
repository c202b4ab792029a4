"""Expresses a device's history as events alone, for tools that have no checkpoints."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gpuviz.core import Action, Replay, select
from gpuviz.core.array_types import Events
from gpuviz.session.file.chunk import Checkpoint
from gpuviz.session.trace import Trace

_UNDO = {
    Action.ALLOC: Action.FREE_COMPLETED,
    Action.SEGMENT_ALLOC: Action.SEGMENT_FREE,
    Action.SEGMENT_MAP: Action.SEGMENT_UNMAP,
}


def _missing_from(other: Events, state: Events) -> Events:
    known = set(other[["action", "address", "size"]].tolist())
    return select(state, np.array([row not in known for row in state[["action", "address", "size"]].tolist()], bool))


def _difference(old: Events, new: Events, time: int) -> Events:
    gone = _missing_from(new, select(old, old["action"] != Action.FREE_REQUESTED))[::-1].copy()
    requests = select(gone, gone["action"] == Action.ALLOC)
    requests["action"], gone["action"] = Action.FREE_REQUESTED, [_UNDO[action] for action in gone["action"].tolist()]
    events = np.concatenate([requests, gone, _missing_from(old, new)])
    events["time"] = time
    return events


def plain_events(trace: Trace, device: int) -> Iterator[Events]:
    """Yield the events in batches, with every size and owner filled in."""
    replay = Replay(device)
    for chunk in trace.chunks(device).chunks:
        for content in trace.contents(chunk):
            if not isinstance(content, Checkpoint):
                events = select(content, content["device"] == device)
            elif content.device == device:
                events = _difference(replay.checkpoint(), content.state, content.time)
            else:
                continue
            replay.feed(events)
            yield events
        replay.forget_history(0)
