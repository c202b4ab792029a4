"""Call your own function for each event, with or without a recording. Hooks run on one background thread."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from .capture.hook_clients import AllocatorEvent, AllocatorHook, Handle

__all__ = ["AllocatorEvent", "Handle", "register_allocator_hook"]


def register_allocator_hook(f: Callable[[AllocatorEvent], object], *, actions: Iterable[str] | None = None) -> Handle:
    """Call `f` for each allocator event, or for those named in `actions`, such as "alloc" and "oom"."""
    return Handle(AllocatorHook(f, actions))
