"""Wraps a few of torch's functions that announce nothing by themselves, and puts them back."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

Around = Callable[..., Any]  # takes the original, then the call's arguments


class Patches:
    def __init__(self) -> None:
        self._active = True
        self._applied: list[tuple[Any, str, Any, Any]] = []

    def wrap(self, owner: Any, name: str, around: Around) -> None:
        """Does nothing where this torch has no such function."""
        if (original := getattr(owner, name, None)) is None:
            return

        @functools.wraps(original)
        def wrapper(*arguments: Any, **named: Any) -> Any:
            return around(original, *arguments, **named) if self._active else original(*arguments, **named)

        self._applied.append((owner, name, vars(owner).get(name), wrapper))
        setattr(owner, name, wrapper)

    def undo(self) -> None:
        self._active = False  # for any that something else has since wrapped in turn
        for owner, name, original, wrapper in self._applied:
            if vars(owner).get(name) is wrapper:
                delattr(owner, name) if original is None else setattr(owner, name, original)
        self._applied = []
