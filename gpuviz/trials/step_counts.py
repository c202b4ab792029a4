"""Decides when a job has taken enough steps."""

from __future__ import annotations

import weakref
from typing import Any

_PATIENCE = 4  # An optimizer may step only now and then, as a GAN's generator does, or never.


class OptimizerSteps:
    """Each optimizer should take `wanted` steps. With None, there are never enough."""

    def __init__(self, wanted: int | None) -> None:
        self._wanted, self._total = wanted, 0
        self._counts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def expect(self, optimizer: Any) -> None:
        self._counts[optimizer] = 0

    def forget(self, optimizer: Any) -> None:
        self._counts.pop(optimizer, None)

    @property
    def has_any(self) -> bool:
        return any(self._counts.values())

    def count(self, optimizer: Any) -> bool:
        """Returns whether that was enough."""
        self._counts[optimizer] = self._counts.get(optimizer, 0) + 1
        self._total += 1
        if self._wanted is None:
            return False
        counts, most = list(self._counts.values()), self._wanted * _PATIENCE
        # A job may make a new optimizer for each step, and then none of them ever takes enough.
        return min(counts) >= self._wanted or max(counts) >= most or self._total >= most * len(counts)
