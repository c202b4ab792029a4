"""Bounds the work that is done while a job exits."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Iterator


class OutOfTime(BaseException):
    """It is no Exception, so that no error boundary stops it."""


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """This uses a signal, since no thread can be started while Python exits."""

    def expire(number: int, frame: object) -> None:
        raise OutOfTime

    if seconds <= 0:
        raise OutOfTime
    previous = signal.signal(signal.SIGALRM, expire)
    try:
        # It repeats, since Python discards an error that is raised inside a finalizer.
        signal.setitimer(signal.ITIMER_REAL, seconds, 0.1)
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous or signal.SIG_DFL)
