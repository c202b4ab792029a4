"""Keeps the results of analyses beside the recording that they describe, until a table that they read changes."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

from .tables.versions import RunVersions, Table, Versions

Result = TypeVar("Result")


class Lag(NamedTuple):
    """Tables that a result reads, but whose changes do not invalidate it. Say why wherever you use one."""

    tables: Table
    renew_on: object = None  # The result catches up with them whenever this changes.


NO_LAG = Lag(Table.NONE)


class Cache:
    def __init__(self, versions: Versions | RunVersions) -> None:
        self.versions = versions
        self._entries: dict[Hashable, tuple[object, Any]] = {}

    def get(
        self, key: Hashable, compute: Callable[[], Result], *, reads: Table, given: object = None, lag: Lag = NO_LAG
    ) -> Result:
        """The result stored under `key`. It is computed again when a table that it `reads` has changed.

        `given` holds those of its arguments that are not in the key. Only the result for the latest ones is kept.
        tests/session/test_cache.py checks that a computation reads no table outside `reads` and `lag`.
        """
        return self._stored(key, compute, (self.versions.of(reads), given, lag.renew_on))

    def keep(self, key: Hashable, make: Callable[[], Result], *, given: object = None) -> Result:
        """An object that no table outdates, such as one that follows the recording by itself."""
        return self._stored(key, make, given)

    def _stored(self, key: Hashable, compute: Callable[[], Result], state: object) -> Result:
        stored_state, result = self._entries.get(key, (self, None))
        if stored_state != state:
            result = compute()
            self._entries[key] = state, result
        return result
