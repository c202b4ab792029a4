"""Lets a long analysis say how far it has got, without knowing whether or how that is shown."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

listener: ContextVar[Callable[[str, float], None] | None] = ContextVar("listener", default=None)


def reached(what: str, share: float) -> None:
    """Report what is being done now, and the share of the whole analysis that is finished."""
    if tell := listener.get():
        tell(what, share)
