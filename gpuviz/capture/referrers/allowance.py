"""Bounds a search of the job's objects, in time and in memory."""

from __future__ import annotations

import time

from gpuviz.units import MIB, format_size

LONGEST_SEARCH_S = 10
MOST_MEMORY = 200 * MIB
MOST_REFERENCES = 200_000  # Each takes under 1 KiB, with its object, its label and its place in a route.


class Limits:
    def __init__(self, seconds: float = LONGEST_SEARCH_S) -> None:
        self._seconds, self._deadline = seconds, time.monotonic() + seconds
        self.gave_up: str | None = None  # Why the search is incomplete, in words that follow "it gave up".

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def has_time(self, *, needed: float = 0, spare: float = 0) -> bool:
        """Whether there are `needed` seconds, with a `spare` share of the whole left over. If not, it has given up."""
        if self.seconds_left > needed + spare * self._seconds:
            return True
        self.gave_up = self.gave_up or f"at its limit of {self._seconds:g} s"
        return False

    def has_room(self, references: int) -> bool:
        if references < MOST_REFERENCES:
            return True
        self.gave_up = self.gave_up or f"at its limit of {format_size(MOST_MEMORY)}"
        return False
