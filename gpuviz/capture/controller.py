"""The background thread that drains every source and serves the clients: recordings and hooks."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from types import ModuleType
from typing import Any, Protocol

import wrapt

from gpuviz.core import CPU
from gpuviz.diagnostics import boundary, log, optional
from gpuviz.session.tables.facts import info_rows
from gpuviz.session.tables.rows import FatalRow
from gpuviz.threads import background_thread

from . import clock, outcome, process_changes, ranges
from .attachment import Attachment, wanted_mode
from .cells import Cells
from .host.errors import host_errors
from .ipython_internals import current_shell
from .native.tracker import Tracker
from .patches import Patches
from .pipeline import Pipeline, Sink
from .samplers.sampler import describe_libraries
from .torch_build import imported_torch

POLL_S = 0.1
LONGEST_WAIT_S = 30  # The job waits no longer than this for us, even if the disk has stopped answering.


class Client(Sink, Protocol):
    """A recording or a hook. Its methods are called on the controller's thread, unless they say otherwise."""

    cpu: bool | None  # Whether it wants CPU tensors. None means only if there is no GPU.
    shapes: bool | None  # As for `gpuviz.record`.
    nccl: bool  # Whether it wants gpuviz's profiler plugin in NCCL.
    ending: outcome.Ending  # How the watched code ended. It is set before `finish`.
    latency: float  # The longest that events should wait for it, in seconds.

    def open(self) -> None:
        """Prepare, on the caller's thread. An error raised here reaches the caller."""

    def begin(self, pipeline: Pipeline) -> None:
        """Take over the names and the state that the pipeline has gathered so far."""

    def after_drain(self, tracker: Tracker | None) -> None: ...

    def before_exec(self, program: str, environment: Mapping[Any, Any]) -> None:
        """Called on the job's thread, once everything has been delivered, as the process is about to be replaced."""

    def inspect_job(self, oom: BaseException | None) -> None:
        """Called on the job's thread while its objects still exist: at an uncaught `oom`, or else before `finish`."""

    def after_uncaught_oom(self) -> None:
        """Called on the job's thread, once everything up to the error has been delivered."""

    def finish(self) -> None: ...

    def fail(self, cause: str) -> None:
        """Tell the user, and clean up. No other method is called afterwards."""

    def disown(self) -> None:
        """Called in a forked child, which must not write to the parent's files."""


class Controller:
    def __init__(self) -> None:
        self.clients: list[Client] = []
        self.closed = False
        self.working = threading.RLock()
        self.pipeline = Pipeline(self._to_clients)
        self._attachment: Attachment | None = None
        self._attaching = threading.Lock()
        self._failure: str | None = None
        self._is_awaited = False  # Whether one of the job's threads is waiting in `remove`.
        self._requests: queue.SimpleQueue[tuple[Callable[[], None], bool, Future[None]]] = queue.SimpleQueue()
        ranges.outbox = ranges.outbox or deque()
        if left_out := process_changes.left_out():
            ranges.post(*info_rows(left_out=left_out))
        self.delays_forks = not process_changes.is_off("fork_wait")
        if self.delays_forks:
            process_changes.applied("fork_wait")
        if torch := imported_torch():
            self._attach(torch)
        elif "torch" not in sys.modules and not process_changes.is_off("import_hook"):
            wrapt.register_post_import_hook(self._attach_late, "torch")
            process_changes.applied("import_hook")
        self._patches = Patches("exec_functions")
        for name in ("execv", "execve"):  # The other functions of that family call these.
            self._patches.wrap(os, name, self._exec)
        if (shell := current_shell()) and not process_changes.is_off("ipython_events"):
            self.pipeline.cells = Cells(shell, report_failure)
        self._thread = background_thread("controller", self._run)
        self._thread.start()

    def add(self, client: Client) -> None:
        def begin() -> None:
            self.clients.append(client)
            self._follow_clients()
            self._serve(client, lambda: client.begin(self.pipeline))
            if self._attachment:
                self._attachment.sampler.forget()
                self._attachment.host_sampler.forget()
            self._drain(urgent=True)

        self._request(begin)
        self._watch_operators_here()
        self._watch_nccl_here()

    def remove(self, client: Client) -> None:
        def finish() -> None:
            if client in self.clients:
                self.clients.remove(client)
                self._serve(client, client.finish)
                self._follow_clients()

        self._is_awaited = threading.current_thread() is not self._thread
        try:
            self._request(finish)
            self._watch_nccl_here()
            if self.closed and threading.current_thread() is not self._thread:
                self._thread.join(LONGEST_WAIT_S)
        finally:
            self._is_awaited = False
            if self.closed and self._attachment:
                self._attachment.stop_history()

    def inspect_job(self, clients: list[Client], oom: BaseException | None = None) -> None:
        if not self.closed and threading.current_thread() is not self._thread:
            self.take_census()
            for client in (each for each in clients if each in self.clients):
                client.inspect_job(oom)

    def flush(self, *, urgent: bool = True) -> None:
        """Deliver everything that has happened so far. `urgent` also does the work that is otherwise throttled."""
        self._request(lambda: None, urgent)

    def take_census(self) -> None:
        """Flush, and also note the models that have not run. That takes a search of the heap."""
        self.pipeline.wants_census = True
        self.flush()

    def in_use(self, device: int) -> tuple[int, int] | None:
        """A device's allocated and reserved bytes right now, with no wait for a drain. None without the tracker."""
        tracker = self._attachment.tracker if self._attachment and not self.closed else None
        return tracker.in_use(device) if tracker and (device == CPU or tracker.watches_device) else None

    def _request(self, work: Callable[[], None], urgent: bool = True) -> None:
        """Have our thread drain and then do `work`. A KeyboardInterrupt cannot leave it half finished there."""
        if self._attachment and self._attachment.tracker:
            self._attachment.tracker.check_last_shapes()
        done: Future[None] = Future()
        self._requests.put((work, urgent, done))
        if not self.closed and threading.current_thread() is not self._thread:  # A finaliser can run there.
            with contextlib.suppress(TimeoutError):
                done.result(LONGEST_WAIT_S)

    def _attach(self, torch: ModuleType) -> None:
        """This runs on the job's thread, which must go on whatever happens here."""
        with self._attaching, boundary(self._fail):
            if not self.closed and not self._attachment:
                log.debug("attaching to torch %s", torch.__version__)
                ranges.post(*describe_libraries(torch))
                self._attachment = Attachment(torch)

    def _attach_late(self, torch: ModuleType) -> None:
        if not self.closed:
            self._attach(torch)
            self._request(self._follow_clients)
            self._watch_nccl_here()
            self.flush()  # The job may now hold the GIL for good, and the file must already say what is watched.
            self._watch_operators_here()

    def _exec(self, original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        with optional("preparing for exec"):
            call = dict(zip(("path", "argv", "env"), arguments, strict=False)) | named
            if os.access(call["path"], os.X_OK):  # os.execvp tries each folder of PATH in turn.
                self.flush()
                for client in self.clients.copy():
                    client.before_exec(os.fsdecode(call["path"]), call.get("env", os.environ))
        return original(*arguments, **named)

    def _fail(self, cause: str) -> None:
        self._failure = self._failure or cause

    def _watch_operators_here(self) -> None:
        if self._attachment and self._attachment.tracker:
            with optional("watching operators"):
                self._attachment.tracker.watch_operators()

    def _watch_nccl_here(self) -> None:
        if self._attachment and not self.closed:
            self._attachment.watch_nccl(any(client.nccl for client in self.clients.copy()))

    def _follow_clients(self) -> None:
        """Watch CPU tensors and shapes as far as any client wants them."""
        if self._attachment:
            if tracker := self._attachment.tracker:
                wishes = (client.shapes for client in self.clients)
                tracker.set_shapes(max(wishes, key=(False, None, True).index, default=False))
            for client in self.clients:
                client.cpu = not self._attachment.has_gpu if client.cpu is None else client.cpu
            wanted = any(client.cpu for client in self.clients)
            self._attachment.watch_cpu(wanted)
            if not wanted:
                self.pipeline.forget(CPU)

    def _to_clients(self, send: Callable[[Sink], None]) -> None:
        for client in self.clients.copy():
            self._serve(client, functools.partial(send, client))

    def _serve(self, client: Client, work: Callable[[], None]) -> None:
        """Do work for one client. If it fails, only that client is stopped."""

        def drop(cause: str) -> None:
            if client in self.clients:
                self.clients.remove(client)
            client.fail(cause)

        with boundary(drop):
            work()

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
            began = time.monotonic()  # Events that arrive during a slow drain are already waiting for the next.
            with self.working:
                with boundary(self._fail):
                    self._drain(urgent=urgent)
                with boundary(self._fail):
                    work()
                while self._failure and self.clients:
                    self.clients.pop().fail(self._failure)
                if served and not self.clients:
                    self._close()
            due = began + min((client.latency for client in self.clients), default=0) - POLL_S / 2
            done.set_result(None)
        while not self._requests.empty():
            self._requests.get()[2].set_result(None)

    def _is_filling_up(self) -> bool:
        with optional("checking the backlog"):
            many_marks = len(ranges.outbox or ()) > ranges.MOST_WAITING // 32
            return many_marks or (self._attachment is not None and self._attachment.is_filling_up())
        return True  # The drain will meet the same error, and report it.

    def _drain(self, *, urgent: bool) -> None:
        if self._failure:
            return
        self.pipeline.note(ranges.take())
        tracker = self._attachment.tracker if self._attachment else None
        if self._attachment:
            self._attachment.drain(self.pipeline, urgent=urgent)
        elif torch := imported_torch():  # There is no import hook, or it was being imported when we started.
            self._attach(torch)
            self._follow_clients()
            self._watch_nccl_here()
        for client in self.clients.copy():
            self._serve(client, functools.partial(client.after_drain, tracker))

    def _close(self) -> None:
        with self._attaching:
            self._let_go()
        if self.delays_forks:
            process_changes.undone("fork_wait")
        if self._attachment:
            self._attachment.close()
            if not self._is_awaited:
                self._attachment.stop_history()

    def _let_go(self) -> None:
        self.closed = True
        ranges.outbox = None
        self._patches.undo()
        if self.pipeline.cells:
            self.pipeline.cells.close()

    def join(self) -> None:
        self._thread.join(LONGEST_WAIT_S)

    def disown(self) -> None:
        """Called in a forked child, which has the parent's objects but not its threads, and must write nothing."""
        self._let_go()
        if self._attachment:
            self._attachment.disown()
        for client in self.clients:
            client.disown()


_current: Controller | None = None
_lifecycle = threading.RLock()
_held_for_fork: list[Any] = []


class Connection:
    """A client's handle on the controller."""

    def __init__(self, controller: Controller, client: Client) -> None:
        self._controller, self._client = controller, client

    def flush(self, *, urgent: bool = True) -> None:
        self._controller.flush(urgent=urgent)

    def measure_children(self) -> None:
        """Have the next flush measure the child processes' memory, which is otherwise done seldom."""
        self._controller.pipeline.wants_children = True

    def in_use(self, device: int) -> tuple[int, int] | None:
        return self._controller.in_use(device)

    def close(self, error: BaseException | None = None) -> None:
        """Stop serving the client. Pass the `error` that is ending the watched code, if there is one."""
        report_failure(error)
        if not outcome.is_out_of_memory(error):
            self._controller.inspect_job([self._client])
        self._client.ending = outcome.ending_with(error)
        with _lifecycle:
            self._controller.remove(self._client)


def connect(client: Client) -> Connection:
    """Start serving a client. It is opened after the tracker is built, so that its time axis leaves out the build."""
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
            _current.flush()  # This closes the controller if it has no other client.
            raise
        _current.add(client)
        return Connection(_current, client)


def allocated() -> int | None:
    """The bytes allocated on all watched devices, or None if nothing is being watched."""
    if (controller := _current) is None or controller.closed:
        return None
    controller.flush()
    with controller.working:
        return sum(replay.totals.allocated for replay in controller.pipeline.mirror.values())


def watches_cpu() -> bool:
    return _current is not None and not _current.closed and any(client.cpu for client in _current.clients.copy())


def cells() -> Cells | None:
    return None if _current is None or _current.closed else _current.pipeline.cells


def report_failure(error: BaseException | None) -> None:
    """Call this with an error that the job did not catch. If it is an OOM, it is noted and the clients are told."""
    with optional("reading an error"):
        ranges.post(*host_errors(error))
    if (controller := _current) and not controller.closed and outcome.is_out_of_memory(error):
        ranges.post(FatalRow(clock.now()))
        controller.inspect_job(controller.clients.copy(), error)
        controller.flush()
        for client in controller.clients.copy():
            client.after_uncaught_oom()


@atexit.register
def finish_everything() -> None:
    if (controller := _current) and not controller.closed:
        report_failure(error := outcome.uncaught_error())
        if not outcome.is_out_of_memory(error):
            controller.inspect_job(controller.clients.copy())
        for client in controller.clients.copy():
            client.ending = outcome.process_ending()
            controller.remove(client)


def _before_fork() -> None:
    """Wait for any drain to end, so that the child does not inherit a lock of Arrow's or torch's that is held."""
    if _current and not _current.closed and _current.delays_forks and _current.working.acquire(timeout=1):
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
