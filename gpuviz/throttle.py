"""Spaces out repeated work so that it takes no more than a set share of the time."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator


class Throttle:
    """With a `share` of 0.01, work that took 2 ms is due again 200 ms after it began.

    `shortest` and `longest` bound that interval, in seconds. `max_growth` limits how fast it may lengthen, so that one
    slow run does not cause a long pause. `cost_clock` measures the work: wall time by default, or `time.thread_time`
    where waiting costs the job nothing.
    """

    def __init__(
        self,
        share: float,
        *,
        shortest: float = 0,
        longest: float = math.inf,
        max_growth: float | None = None,
        cost_clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._share, self._shortest, self._longest = share, shortest, longest
        self._max_growth, self._cost_clock = max_growth, cost_clock
        self.interval = shortest
        self.last_run = -math.inf  # When the work last began, by time.monotonic().

    @property
    def due(self) -> bool:
        return time.monotonic() >= self.last_run + self.interval

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Wrap the work in this. Its cost decides when it is next due."""
        self.last_run, began = time.monotonic(), self._cost_clock()
        try:
            yield
        finally:
            wanted = min(max((self._cost_clock() - began) / self._share, self._shortest), self._longest)
            self.interval = wanted if self._max_growth is None else min(wanted, self.interval * self._max_growth)
