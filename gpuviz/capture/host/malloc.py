"""Asks glibc how much freed memory it keeps, which tells a fragmented heap from a leak."""

from __future__ import annotations

import ctypes
import time

from gpuviz.throttle import Throttle

_SHARE, _SHORTEST_S = 0.0003, 0.2  # To answer, glibc locks each arena and walks its free lists.
_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _Mallinfo2(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in _FIELDS.split())


class Malloc:
    def __init__(self) -> None:
        self._throttle = Throttle(_SHARE, shortest=_SHORTEST_S, cost_clock=time.thread_time)
        self._ask = getattr(ctypes.CDLL(None), "mallinfo2", None)  # From glibc 2.33.
        if self._ask:
            self._ask.restype = _Mallinfo2

    def free_bytes(self) -> int | None:
        """None if it is not yet time to ask again."""
        if not self._ask or not self._throttle.due:
            return None
        with self._throttle.running():
            return int(self._ask().fordblks)
