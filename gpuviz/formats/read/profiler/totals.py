"""Makes events for sources that know only totals. One placeholder block or segment stands for the whole total."""

from __future__ import annotations

import numpy as np

from gpuviz.core import EVENT, Action
from gpuviz.core.array_types import Events, Indexes, Sizes, Times

_FAR = 1 << 60  # Above every real address.


def allocated_events(times: Times, levels: Sizes, owner: int, device: int) -> tuple[Events, Indexes]:
    """Events that resize the placeholder block, and the index of the level that each comes from."""
    changed = np.flatnonzero(np.diff(levels, prepend=0))
    events = np.zeros(len(changed), EVENT)
    events["time"], events["address"], events["owner"], events["device"] = times[changed], _FAR, owner, device
    events["size"] = events["requested"] = levels[changed]
    events["action"] = np.where(levels[changed] > 0, Action.ALLOC, Action.FREE_COMPLETED)
    return events, changed


def reserved_events(times: Times, levels: Sizes, device: int) -> tuple[Events, Indexes]:
    changes = np.diff(levels, prepend=0)
    changed = np.flatnonzero(changes)
    events = np.zeros(len(changed), EVENT)
    events["time"], events["device"] = times[changed], device
    events["address"] = _FAR + np.minimum(levels, levels - changes)[changed]
    events["size"] = events["requested"] = np.abs(changes[changed])
    events["action"] = np.where(changes[changed] > 0, Action.SEGMENT_MAP, Action.SEGMENT_UNMAP)
    return events, changed


def interleaved(*parts: tuple[Events, Indexes]) -> Events:
    """Merge events in the order of their indices. Equal indices keep the order of `parts`."""
    return np.concatenate([events for events, _ in parts])[
        np.argsort(np.concatenate([at for _, at in parts]), kind="stable")
    ]
