"""The one thread that draws for every widget. It runs only while one of them has something to do."""

from __future__ import annotations

import os
import threading
import time
from typing import Protocol

from gpuviz.threads import background_thread


class Task(Protocol):
    def step(self) -> float | None:
        """Do what is due. Returns the seconds until more is, or None to sleep until woken."""


class Scheduler:
    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._due: dict[Task, float] = {}
        self._thread: threading.Thread | None = None

    def wake(self, task: Task, after: float = 0) -> None:
        with self._changed:
            self._due[task] = min(self._due.get(task, float("inf")), time.monotonic() + after)
            if self._thread is None:
                self._thread = background_thread("widgets", self._run)
                self._thread.start()
            self._changed.notify()

    def cancel(self, task: Task) -> None:
        """This never starts the thread, so it is safe in a finaliser while Python shuts down."""
        if task in self._due:
            with self._changed:
                self._due.pop(task, None)
                self._changed.notify()

    def settle(self) -> None:
        """Give the thread a moment to end, if it is about to."""
        if (thread := self._thread) and thread is not threading.current_thread():
            thread.join(0.5)

    def _run(self) -> None:
        while True:
            with self._changed:
                if not self._due:
                    self._thread = None
                    return
                task = min(self._due, key=self._due.__getitem__)
                if (wait := self._due[task] - time.monotonic()) > 0:
                    self._changed.wait(wait)
                    continue
                del self._due[task]
            if (after := task.step()) is not None:
                self.wake(task, after)


scheduler = Scheduler()
