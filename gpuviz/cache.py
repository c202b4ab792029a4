"""Keeps the results of analyses beside the recording that they describe."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

Result = TypeVar("Result")


class Cache:
    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[object, Any]] = {}

    def get(self, key: Hashable, compute: Callable[[], Result], *, inputs: object = None) -> Result:
        """The result stored under `key`. It is computed the first time, and again whenever `inputs` has changed."""
        entry = self._entries.get(key)
        if entry is None or (entry[0] is not inputs and entry[0] != inputs):
            entry = self._entries[key] = inputs, compute()
        return entry[1]
