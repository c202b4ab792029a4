"""Bounds the work that is done while a job exits."""

from __future__ import annotations

import contextlib
import signal
import time
from collections.abc import Iterator

from gpuviz.capture import process_changes


class OutOfTime(BaseException):
    """It is not an Exception, so that no error boundary stops it."""


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """This uses a signal, since no thread can be started while Python exits."""

    def expire(number: int, frame: object) -> None:
        raise OutOfTime

    if seconds <= 0:
        raise OutOfTime
    if process_changes.is_off("exit_alarm"):
        yield
        return
    process_changes.applied("exit_alarm")
    (jobs_delay, jobs_interval), began = signal.setitimer(signal.ITIMER_REAL, 0), time.monotonic()
    previous = signal.signal(signal.SIGALRM, expire)
    try:
        # It repeats, since Python discards an error that is raised inside a finalizer.
        signal.setitimer(signal.ITIMER_REAL, seconds, 0.1)
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous or signal.SIG_DFL)
        if jobs_delay:  # An alarm that fell due meanwhile rings now.
            signal.setitimer(signal.ITIMER_REAL, max(jobs_delay - (time.monotonic() - began), 1e-6), jobs_interval)
        process_changes.undone("exit_alarm")
