"""What the default process group says about this process's place in its job."""

from __future__ import annotations

from types import ModuleType
from typing import Any, NamedTuple

from gpuviz.capture import torch_internals
from gpuviz.environment import address


class World(NamedTuple):
    rank: int
    size: int
    rendezvous: str | None


def rendezvous_of(distributed: Any, store: Any) -> str | None:
    """Where a store is. This reads its attributes, and sends it nothing."""
    while isinstance(store, distributed.PrefixStore):
        store = store.underlying_store
    if isinstance(store, distributed.TCPStore):
        return address(store.host, store.port)
    return store.path if isinstance(store, distributed.FileStore) else None


def default_world(torch: ModuleType) -> World | None:
    """None if there is no process group, or only a fake one."""
    distributed = torch.distributed
    if not (c10d := torch_internals.c10d_of(torch)) or not c10d.is_initialized() or c10d.get_backend() == "fake":
        return None
    store = torch_internals.store_of(c10d, c10d.group.WORLD)
    return World(c10d.get_rank(), c10d.get_world_size(), rendezvous_of(distributed, store))
