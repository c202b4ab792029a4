"""The one background thread that drains the tracker, and the life cycle of everything that it serves."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from types import ModuleType
from typing import Any, Protocol

from ..core import CPU
from ..errors import GpuvizError, say
from ..session.notes import Row
from . import clock, failures, ranges, shelf
from .attachment import Attachment, wanted_mode
from .cells import Cells, current_shell
from .imports import TorchWatcher, imported_torch
from .native import Tracker
from .pipeline import Pipeline, Sink
from .samples import describe_libraries

POLL_S = 0.1
LONGEST_WAIT_S = 30  # for a disk that has stopped answering


class Client(Sink, Protocol):
    """A recording or a hook. After `open`, its methods are called on the controller's thread."""

    cpu: bool | None
    succeeded: bool  # the program got past every error while it was watched
    latency: float  # the longest that events should wait, in seconds

    def open(self) -> None: ...
    def begin(self, pipeline: Pipeline) -> None: ...
    def after_drain(self, tracker: Tracker | None) -> None: ...
    def finish(self) -> None: ...
    def fail(self, cause: str) -> None: ...
    def disown(self) -> None: ...


def _cause(error: BaseException) -> str:
    if isinstance(error, GpuvizError):
        return str(error)
    return (error.strerror if isinstance(error, OSError) else None) or f"{type(error).__name__}: {error}"


class Controller:
    def __init__(self) -> None:
        self.clients: list[Client] = []
        self.closed = False
        self.working = threading.RLock()
        self._pipeline = Pipeline(self._to_clients)
        self._attachment: Attachment | None = None
        self._attaching = threading.Lock()
        self._failure: str | None = None
        self._outbox: deque[Row] = deque()
        self._requests: queue.SimpleQueue[tuple[Callable[[], None], bool, Future[None]]] = queue.SimpleQueue()
        self._watcher: TorchWatcher | None = None
        if torch := imported_torch():
            self._attach(torch)
        else:
            self._watcher = TorchWatcher(self._attach_late)
        ranges.outbox = self._outbox
        if shell := current_shell():
            self._pipeline.cells = Cells(shell, self._outbox, report_failure)
        self._thread = threading.Thread(target=self._run, name="gpuviz-controller", daemon=True)
        self._thread.start()

    def add(self, client: Client) -> None:
        def begin() -> None:
            self.clients.append(client)
            self._watch_cpu()
            self._serve(client, lambda: client.begin(self._pipeline))
            if self._attachment:
                self._attachment.sampler.forget()
            self._drain(urgent=True)

        self._request(begin)

    def remove(self, client: Client) -> None:
        def finish() -> None:
            if client in self.clients:
                self.clients.remove(client)
                self._serve(client, client.finish)
                self._watch_cpu()

        self._request(finish)
        if self.closed and threading.current_thread() is not self._thread:
            self._thread.join(LONGEST_WAIT_S)

    def flush(self, *, urgent: bool = True) -> None:
        """Write out all that has happened. `urgent` also does the checks that otherwise wait their turn."""
        self._request(lambda: None, urgent)

    def _request(self, work: Callable[[], None], urgent: bool = True) -> None:
        """Work is done on our thread, where a KeyboardInterrupt cannot leave it half finished."""
        done: Future[None] = Future()
        self._requests.put((work, urgent, done))
        if not self.closed and threading.current_thread() is not self._thread:  # a finaliser may run on it
            with contextlib.suppress(TimeoutError):
                done.result(LONGEST_WAIT_S)

    def _attach(self, torch: ModuleType) -> None:
        """Runs on the job's thread, which must go on whatever happens here."""
        with self._attaching:
            try:
                if not self.closed:
                    self._outbox.extend(describe_libraries(torch))
                    self._attachment = Attachment(torch)
            except Exception as error:
                self._failure = _cause(error)

    def _attach_late(self, torch: ModuleType) -> None:
        self._attach(torch)
        self._request(self._watch_cpu)
        self.flush()  # so that the file says what is watched, should the job take the GIL for good at once

    def _watch_cpu(self) -> None:
        if self._attachment:
            for client in self.clients:
                client.cpu = not self._attachment.has_gpu if client.cpu is None else client.cpu
            wanted = any(client.cpu for client in self.clients)
            self._attachment.watch_cpu(wanted)
            if not wanted:
                self._pipeline.forget(CPU)

    def _to_clients(self, send: Callable[[Sink], None]) -> None:
        for client in self.clients.copy():
            self._serve(client, lambda: send(client))  # noqa: B023 (called at once)

    def _serve(self, client: Client, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            if client in self.clients:
                self.clients.remove(client)
            client.fail(_cause(error))

    def _run(self) -> None:
        due, served = 0.0, False
        while not self.closed:
            try:
                work, urgent, done = self._requests.get(timeout=POLL_S)
            except queue.Empty:
                if not self._is_filling_up() and time.monotonic() < due:
                    continue
                work, urgent, done = lambda: None, False, Future()
            else:
                served = True
            with self.working:
                self._attempt(functools.partial(self._drain, urgent=urgent))
                self._attempt(work)
                while self._failure and self.clients:
                    self.clients.pop().fail(self._failure)
                if served and not self.clients:
                    self._close()
            due = time.monotonic() + min((client.latency for client in self.clients), default=0) - POLL_S / 2
            done.set_result(None)
        while not self._requests.empty():
            self._requests.get()[2].set_result(None)

    def _is_filling_up(self) -> bool:
        try:
            return self._attachment is not None and self._attachment.is_filling_up()
        except Exception:
            return True  # the drain will meet the same error, and report it

    def _attempt(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self._failure = self._failure or _cause(error)

    def _drain(self, *, urgent: bool) -> None:
        if self._failure:
            return
        rows = [self._outbox.popleft() for _ in range(len(self._outbox))]
        tracker = self._attachment.tracker if self._attachment else None
        if self._attachment:
            self._attachment.drain(self._pipeline, rows, urgent=urgent)
        else:
            self._pipeline.note(rows)
        for client in self.clients.copy():
            self._serve(client, lambda: client.after_drain(tracker))  # noqa: B023 (called at once)

    def _close(self) -> None:
        with self._attaching:
            self._let_go()
        if self._attachment:
            try:
                self._attachment.close()
            except Exception as error:
                say(f"could not detach cleanly: {error}")

    def _let_go(self) -> None:
        self.closed = True
        ranges.outbox = None
        if self._watcher:
            self._watcher.remove()
        if self._pipeline.cells:
            self._pipeline.cells.close()

    def join(self) -> None:
        self._thread.join(LONGEST_WAIT_S)

    def disown(self) -> None:
        """In a forked child, which has the parent's objects but not its threads, and must write nothing."""
        self._let_go()
        if self._attachment:
            self._attachment.let_go()
        for client in self.clients:
            client.disown()


_current: Controller | None = None
_lifecycle = threading.RLock()
_held_for_fork: list[Any] = []


class Connection:
    def __init__(self, controller: Controller, client: Client) -> None:
        self._controller, self._client = controller, client

    def flush(self, *, urgent: bool = True) -> None:
        self._controller.flush(urgent=urgent)

    def close(self, error: BaseException | None = None) -> None:
        """`error` is one that is ending the watched code."""
        report_failure(error)
        self._client.succeeded = error is None or (isinstance(error, SystemExit) and not error.code)
        with _lifecycle:
            self._controller.remove(self._client)


def connect(client: Client) -> Connection:
    """Start serving a client. It is opened once the tracker is built, so that the build is not part of it."""
    global _current
    wanted_mode()
    with _lifecycle:
        if _current is None or _current.closed:
            if _current:
                _current.join()
            clock.synchronise()
            _current = Controller()
        try:
            client.open()
        except BaseException:
            _current.flush()  # which closes it if it has no other client
            raise
        _current.add(client)
        return Connection(_current, client)


def allocated() -> int | None:
    """The bytes on every watched device; None if nothing is watched."""
    if (controller := _current) is None or controller.closed:
        return None
    controller.flush()
    with controller.working:
        return sum(replay.totals.allocated for replay in controller._pipeline.mirror.values())


def report_failure(error: BaseException | None) -> None:
    """For an error that the program did not catch. If it ran out of memory, the verdict is printed."""
    if (controller := _current) and not controller.closed and failures.is_out_of_memory(error):
        failures.note_fatal()
        controller.flush()
        failures.tell(file for client in controller.clients.copy() if (file := getattr(client, "file", None)))


@atexit.register
def _finish_everything() -> None:
    error = failures.uncaught_error()
    failed = bool(error or failures.exit_status)
    if (controller := _current) and not controller.closed:
        report_failure(error)
        for client in controller.clients.copy():
            client.succeeded = not failed
            controller.remove(client)
    shelf.clean_up(failed=failed)


def _before_fork() -> None:
    """Wait for a drain to end, so that the child inherits no lock of Arrow's in the held state."""
    if _current and not _current.closed and _current.working.acquire(timeout=1):
        _held_for_fork.append(_current.working)


def _after_fork_in_parent() -> None:
    with contextlib.suppress(IndexError, RuntimeError):
        _held_for_fork.pop().release()


def _after_fork_in_child() -> None:
    global _current, _lifecycle
    if _current:
        _current.disown()
    _current, _lifecycle = None, threading.RLock()
    _held_for_fork.clear()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
