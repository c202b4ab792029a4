"""Decides when to upload, since a store charges for each request."""

from __future__ import annotations

import math

from gpuviz.units import SECOND

BUSY_EVERY_S, IDLE_EVERY_S = 6, 30
# When work stops, the job may have hung. This one early upload shows a wait that is long enough to count as a hang.
AFTER_WORK_S = 12
LONGEST_LAG = (IDLE_EVERY_S + 10) * SECOND  # That leaves time for the upload itself, and for a reader's poll.


class Schedule:
    def __init__(self) -> None:
        self._attempted_at, self._failures = -math.inf, 0
        self._has_work = self._had_work = False

    def note_work(self) -> None:
        """The file has more that is new than heartbeats and samples."""
        self._has_work = True

    def is_due(self, now: float) -> bool:
        period = BUSY_EVERY_S if self._has_work else AFTER_WORK_S if self._had_work else IDLE_EVERY_S
        if self._failures:  # Each attempt is several requests then, since Arrow retries too.
            period = min(BUSY_EVERY_S * self._failures, IDLE_EVERY_S)
        return now - self._attempted_at >= period

    def note_attempt(self, began_at: float, *, succeeded: bool) -> None:
        self._attempted_at, self._failures = began_at, 0 if succeeded else self._failures + 1
        if succeeded:
            self._has_work, self._had_work = False, self._has_work
