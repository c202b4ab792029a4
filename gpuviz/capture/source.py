"""The interface between the controller and each thing that it collects data from."""

from __future__ import annotations

from typing import Protocol

from .pipeline import Pipeline


class Source(Protocol):
    """Subclass it to inherit the defaults. Except for `disown`, methods are called on the controller's thread."""

    def drain(self, pipeline: Pipeline, *, urgent: bool) -> None:
        """Pass on what is new. If `urgent`, someone is waiting for the result, so do even the throttled work."""

    def is_filling_up(self) -> bool:
        """Whether data would be lost if the next drain waited its turn. This is asked ten times a second."""
        return False

    def close(self) -> None:
        """Stop watching, and restore whatever was changed in torch."""
        return

    def disown(self) -> None:
        """Called in a forked child. Restore what was changed in torch, but take no lock and wait for no thread."""
        return
