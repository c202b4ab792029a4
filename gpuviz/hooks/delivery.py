"""The thread on which hooks run, so that a slow or failing hook harms nothing else. Its queue is bounded."""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Callable

from gpuviz.diagnostics import boundary
from gpuviz.threads import background_thread

MAX_QUEUED_EVENTS = 1 << 19


class _Worker:
    def __init__(self) -> None:
        self.users = 0
        self.posted = self.delivered = 0  # Only one thread writes each of these, so they need no lock.
        self.queue: queue.SimpleQueue[tuple[Callable[[], None], int] | None] = queue.SimpleQueue()
        self.thread = background_thread("hooks", self._run)
        self.thread.start()

    def _run(self) -> None:
        while item := self.queue.get():
            deliver, events = item
            with boundary("a hook missed some events"):
                deliver()
            self.delivered += events


_worker: _Worker | None = None
_lock = threading.Lock()


def acquire() -> None:
    global _worker
    with _lock:
        _worker = _worker or _Worker()
        _worker.users += 1


def release() -> None:
    global _worker
    with _lock:
        if _worker:
            _worker.users -= 1
            if not _worker.users:
                _worker.queue.put(None)
                _worker = None


def post(deliver: Callable[[], None], events: int) -> bool:
    """Queue a delivery of that many events, from the controller's thread. Returns False if the queue is full."""
    worker = _worker
    if worker is None or (events and worker.posted - worker.delivered + events > MAX_QUEUED_EVENTS):
        return False
    worker.posted += events
    worker.queue.put((deliver, events))
    return True


def wait(timeout: float) -> None:
    """Wait until everything posted so far has been delivered."""
    if (worker := _worker) and threading.current_thread() is not worker.thread:
        done = threading.Event()
        worker.queue.put((done.set, 0))
        done.wait(timeout)


def _forget_parents_worker() -> None:
    global _worker, _lock
    _worker, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_parents_worker)
