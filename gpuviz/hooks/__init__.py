"""Call your own function for each event, with or without a recording. Hooks run on one background thread."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from .allocator import AllocatorEvent, AllocatorHook
from .collectives import CollectiveEvent, CollectiveHook, ProcessGroupEvent, ProcessGroupHook
from .hook import Handle

__all__ = [
    "AllocatorEvent",
    "CollectiveEvent",
    "Handle",
    "ProcessGroupEvent",
    "register_allocator_hook",
    "register_collective_end_hook",
    "register_collective_start_hook",
    "register_process_group_hook",
]


def register_allocator_hook(f: Callable[[AllocatorEvent], object], *, actions: Iterable[str] | None = None) -> Handle:
    """Call `f` for each allocator event, or for those named in `actions`, such as "alloc" and "oom"."""
    return Handle(AllocatorHook(f, actions))


def register_collective_start_hook(f: Callable[[CollectiveEvent], object]) -> Handle:
    """Call `f` when each collective has started. On a GPU, that can be well after the call was issued."""
    return Handle(CollectiveHook(f, at_end=False))


def register_collective_end_hook(f: Callable[[CollectiveEvent], object]) -> Handle:
    """Call `f` once each collective has ended or failed."""
    return Handle(CollectiveHook(f, at_end=True))


def register_process_group_hook(f: Callable[[ProcessGroupEvent], object]) -> Handle:
    """Call `f` for each process group that exists, and then as groups are created and destroyed."""
    return Handle(ProcessGroupHook(f))
