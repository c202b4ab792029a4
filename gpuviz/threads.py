"""Starts gpuviz's background threads."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable

# A thread must be able to take the signal for a fault of its own, or faulthandler could not report it.
_JOBS_SIGNALS = signal.valid_signals() - {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}


def background_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    return _Thread(target=target, name=f"gpuviz-{name}", daemon=True)


class _Thread(threading.Thread):
    """A thread that takes none of the job's signals. Otherwise one that the job has blocked would land here."""

    def start(self) -> None:
        previous = signal.pthread_sigmask(signal.SIG_BLOCK, _JOBS_SIGNALS)  # A new thread inherits its creator's mask.
        try:
            super().start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous)
