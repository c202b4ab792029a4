"""Follows how much of /dev/shm this process has mapped.

A count reads all of /proc/self/maps, which is too slow for every sample. The process's address space tells when one is
needed. The use of /dev/shm does not, since other jobs can free as much as this one takes.
"""

from __future__ import annotations

import math
import time

from gpuviz.throttle import Throttle
from gpuviz.units import MIB

from . import pages

_SHARE = 0.001  # Of one core.
# A short leak must be counted several times too, so a count is made out of turn if it may find a new high.
_NEW_HIGH, _LEAST_NEW_HIGH = 1.15, 16 * MIB
# CUDA and new threads take address space as well. Such false alarms have a budget, which refills at this share.
_FALSE_ALARMS_S, _SHARE_FOR_FALSE_ALARMS = 0.05, 0.0005


class Mappings:
    def __init__(self) -> None:
        self._throttle = Throttle(_SHARE, cost_clock=time.thread_time)
        self._bytes = self._highest = self._address_space = 0
        self._refilled_at = -math.inf  # When the budget for false alarms is whole again, by time.monotonic().
        self.spent = 0.0  # Seconds of CPU time.

    def bytes(self, address_space: int) -> int | None:
        """None if the figure may have changed, and it is not yet time to count again."""
        if address_space == self._address_space:
            return self._bytes
        now, new_high = time.monotonic(), max(self._highest * _NEW_HIGH, self._highest + _LEAST_NEW_HIGH)
        has_budget = (self._refilled_at - now) * _SHARE_FOR_FALSE_ALARMS < _FALSE_ALARMS_S
        is_alarm = has_budget and self._bytes + address_space - self._address_space >= new_high
        if not (is_alarm or self._throttle.due):
            return None
        began = time.thread_time()
        with self._throttle.running():
            self._bytes, self._address_space = sum(pages.shared_mappings().values()), address_space
        self._highest, cost = max(self._highest, self._bytes), time.thread_time() - began
        self.spent += cost
        if is_alarm and self._bytes < new_high:
            self._refilled_at = max(self._refilled_at, now) + cost / _SHARE_FOR_FALSE_ALARMS
        return self._bytes
