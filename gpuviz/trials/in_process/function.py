"""Runs the user's function as a trial, in this process, and then puts everything back."""

from __future__ import annotations

import contextlib
import multiprocessing.util
import os
import re
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from types import ModuleType
from typing import Any

import psutil
import wrapt

from gpuviz.analysis.timing.steps import SPILLING_MARK
from gpuviz.capture import ranges
from gpuviz.capture.patches import Patches
from gpuviz.capture.torch_build import has_gpu, imported_torch
from gpuviz.errors import GpuvizError
from gpuviz.trials import diversion, guardian, out_of_memory, services
from gpuviz.trials.scratch import Scratch
from gpuviz.trials.spilling import Spilling, prepare
from gpuviz.units import format_size

from .random_state import RandomState
from .training_state import TrainingState

_WAIT_FOR_WORK_S = 60
_WAIT_FOR_DAEMONS_S = 2  # Most daemon threads never end, such as a progress bar's monitor.
# Libraries start these once for the life of a process, and fail later if they are gone.
_SHARED_HELPERS = re.compile(
    r"multiprocessing\.(resource_tracker|forkserver)|torch_shm_manager|_inductor/compile_worker"
)


class _Threads:
    """The work that a trial leaves to other threads, such as a save in the background."""

    def __init__(self, patches: Patches) -> None:
        self.spared = [thread.id for thread in psutil.Process().threads() if thread.id != threading.get_native_id()]
        self._not_to_join = set(threading.enumerate())
        self._tasks: list[futures.Future[Any]] = []
        patches.wrap(futures.ThreadPoolExecutor, "submit", self._submit)

    def _submit(self, submit: Callable[..., Any], pool: Any, task: Any, /, *arguments: Any, **named: Any) -> Any:
        def diverted() -> Any:
            self._not_to_join.add(threading.current_thread())
            with diversion.on_this_thread():
                return task(*arguments, **named)

        if threading.get_native_id() in self.spared:
            return submit(pool, task, *arguments, **named)
        self._tasks.append(future := submit(pool, diverted))
        future.add_done_callback(self._tasks.remove)  # A result may be a tensor, which must not be kept alive here.
        return future

    def wait(self) -> None:
        began = time.monotonic()
        futures.wait(self._tasks.copy(), _WAIT_FOR_WORK_S)
        for thread in set(threading.enumerate()) - self._not_to_join:
            limit = _WAIT_FOR_DAEMONS_S if thread.daemon else _WAIT_FOR_WORK_S
            with contextlib.suppress(RuntimeError, AssertionError):  # A thread that C code started cannot be joined.
                thread.join(max(began + limit - time.monotonic(), 0))


def _end_new_processes(earlier: set[psutil.Process]) -> None:
    """Kill the trial's processes, except a pool's or a loader's workers, whose owner would break."""
    workers = {each.pid for each in multiprocessing.active_children() if each.daemon}
    for child in set(psutil.Process().children()) - earlier:
        with contextlib.suppress(psutil.Error):
            if child.pid not in workers and not _SHARED_HELPERS.search(" ".join(child.cmdline())):
                guardian.kill([child, *child.children(recursive=True)])


def _set_variables(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        os.environ.pop(name, None) if value is None else os.environ.update({name: value})


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C. People press it twice, and the second must not leave half of the weights restored."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


class Trial:
    def __init__(self, scratch: Scratch) -> None:
        self.recording = scratch.recording
        self.out_of_memory_errors = 0
        self.notes: list[str] = []
        self.after_error: Callable[[], None] | None = None
        self._scratch = scratch
        self._spilling: Spilling | None = None
        self._undoing = contextlib.ExitStack()

    def __enter__(self) -> Trial:
        """Save the state that the function may change. Call `isolate` before running it."""
        # multiprocessing makes its sockets once for the life of a process, and removes this folder at exit.
        self._scratch.keep_new_files_in(multiprocessing.util.get_temp_dir())
        self._scratch.begin()
        self._undoing.callback(self.stop_spilling)  # It comes last, since restoring gradients takes memory too.
        self._undoing.callback(RandomState(torch := imported_torch()).restore)
        if torch:
            state = TrainingState(torch)
            self._undoing.callback(lambda: self.notes.extend(state.restore()))
        return self

    def __exit__(self, *exception: object) -> None:
        with _uninterrupted():
            self._undoing.close()

    def at_the_end(self, undo: Callable[[], object]) -> None:
        self._undoing.callback(undo)

    def spill(self, torch: ModuleType, capacity: int | None, on_poll: Callable[[], None] = lambda: None) -> Spilling:
        def refuse(error: GpuvizError) -> None:
            raise error

        if has_gpu(torch):
            prepare(torch)
        self._spilling = Spilling(torch, capacity, on_refusal=refuse, on_poll=on_poll)
        return self._spilling

    @property
    def most_spilled(self) -> int:
        return self._spilling.spilled.most if self._spilling else 0

    def stop_spilling(self) -> None:
        if spilling := self._spilling:
            self._spilling = None
            if spilling.spilled.most:
                ranges.end(ranges.begin("mark", SPILLING_MARK)._replace(start=spilling.spilled.since))
            try:
                if left := spilling.bring_back():
                    self.notes.append(
                        f"{format_size(left)} is still in host memory, because the step kept tensors that do not fit "
                        "on the GPU, or that a CUDA graph holds. Delete them, and call torch.cuda.empty_cache()."
                    )
            finally:
                spilling.stop()

    def isolate(self) -> None:
        """From now on, what this thread and any new thread or process writes is the trial's."""
        patches, variables = Patches(), diversion.environment(self._scratch.folder, services.ENVIRONMENT)
        earlier_variables = {name: os.environ.get(name) for name in variables}
        earlier_processes = set(psutil.Process().children())
        self.at_the_end(patches.undo)
        threads = _Threads(patches)
        self.at_the_end(diversion.stop_here)
        self.at_the_end(lambda: _set_variables(earlier_variables))
        self.at_the_end(lambda: _end_new_processes(earlier_processes))
        self.at_the_end(threads.wait)
        _set_variables(variables)
        diversion.start_here(patches, threads.spared)
        diversion.cover_safetensors(patches)
        services.skip_hub_uploads(patches)

        def watch(torch: ModuleType) -> None:
            out_of_memory.watch(torch, patches, self._count_error)

        wrapt.register_post_import_hook(watch, "torch")

    def _count_error(self) -> None:
        self.out_of_memory_errors += 1
        if self.after_error:
            self.after_error()
