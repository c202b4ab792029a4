"""Wraps the few functions of torch that offer no callback, and restores them afterwards."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from gpuviz.diagnostics import log

from . import process_changes

Around = Callable[..., Any]  # It is called with the original function, followed by the call's arguments.


class Patches:
    def __init__(self, change: str | None = None) -> None:
        """`change` is their row in process_changes.py. If that is off, nothing is wrapped."""
        self._change = change
        self.is_off = change is not None and process_changes.is_off(change)
        self._active = True
        self._applied: list[tuple[Any, str, Any, Any]] = []

    def wrap(self, owner: Any, name: str, around: Around) -> None:
        """Route calls of `owner.name` through `around`. If that cannot be done, it is logged and skipped."""
        if self.is_off:
            return
        if (original := getattr(owner, name, None)) is None:
            log.warning("cannot wrap %r of %r: this torch has no such function", name, owner)
            return

        @functools.wraps(original)
        def wrapper(*arguments: Any, **named: Any) -> Any:
            return around(original, *arguments, **named) if self._active else original(*arguments, **named)

        replaced = vars(owner).get(name)
        try:
            setattr(owner, name, wrapper)
        except (TypeError, AttributeError) as error:
            log.warning("cannot wrap %r of %r: %s", name, owner, error)
        else:
            if self._change and not self._applied:
                process_changes.applied(self._change)
            self._applied.append((owner, name, replaced, wrapper))

    def undo(self) -> None:
        self._active = False  # This disables a wrapper that cannot be removed because something wrapped it in turn.
        for owner, name, original, wrapper in self._applied:
            if vars(owner).get(name) is wrapper:
                delattr(owner, name) if original is None else setattr(owner, name, original)
        if self._change and self._applied:
            process_changes.undone(self._change)
        self._applied = []
