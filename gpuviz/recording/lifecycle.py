"""Starts and ends recordings: the ones that the user asks for, and those of child processes.

A child process waits, and starts recording only if it initialises CUDA or a process group. So DataLoader workers
write nothing.
"""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing.util
import os
import re
import sys
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any, cast

import wrapt

from gpuviz.capture import controller, outcome, torch_internals
from gpuviz.capture.patches import Patches
from gpuviz.capture.pipeline import Pipeline
from gpuviz.capture.referrers.holders import holders
from gpuviz.capture.torch_build import has_gpu, has_gpu_support, imported_torch
from gpuviz.core import CPU
from gpuviz.diagnostics import boundary
from gpuviz.environment import is_in_a_trial, parent_recording
from gpuviz.session.run import Holder

from . import children, retention, variable_notes
from .recorder import Recording

# These import torch only in order to start the job's real processes.
_LAUNCHERS = re.compile(
    r"(.*/)?(torchrun|accelerate|deepspeed)(\.commands\..*|\.launcher\..*)?|torch\.distributed\.(run|launch)"
)
_started: list[OwnJob] = []  # The recordings that are running, oldest first, and the one that was started last.


class _CpuSwitch:
    """A client that turns on a running recording's CPU tensors. That must be done on the controller's thread."""

    cpu, shapes, nccl, latency = True, False, False, 1.0

    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    def begin(self, pipeline: Pipeline) -> None:
        self._recording.cpu = True
        if replay := pipeline.mirror.get(CPU):  # Another recording watches them already.
            self._recording.checkpoint(CPU, replay.checkpoint(), replay.now)

    def __getattr__(self, name: str) -> Callable[..., None]:
        """It ignores everything else that a client is told."""
        return lambda *arguments: None


class OwnJob:
    """This process, while it is being recorded. It is the `LiveJob` of the session that `gpuviz.record` returns."""

    def __init__(self, recording: Recording) -> None:
        self._connection = controller.connect(recording)
        self.recording, self.is_running, self.started_at = recording, True, time.monotonic()
        self.error: BaseException | None = None  # Set it if the watched code failed and the error was caught.
        self.handle: Callable[[], object] | None = None  # A weak reference to the session that the user was given.
        children.has_recorded |= not is_in_a_trial()  # A trial needs its own recording, beside any of the job's.
        _started[:] = [*(job for job in _started if job.is_running), self]
        if (torch := imported_torch()) and torch.cuda.is_initialized() and controller.allocated():
            variable_notes.save("start")

    def add_cpu(self) -> None:
        """Record CPU tensors too, from now on."""
        if not self.recording.cpu:
            controller.connect(cast(controller.Client, _CpuSwitch(self.recording))).close()

    def flush(self, *, urgent: bool) -> None:
        self._connection.flush(urgent=urgent)

    def measure_children(self) -> None:
        self._connection.measure_children()

    def in_use(self, device: int) -> tuple[int, int] | None:
        return self._connection.in_use(device)

    def holders(self, addresses: list[int]) -> list[Holder]:
        return holders(sys.modules["torch"], [set(addresses)])[0]

    def watch_variables(self, viewer: int, is_open: bool) -> None:
        variable_notes.watch(viewer, is_open)

    def stop(self) -> None:
        """End the recording. If an error is on its way up the stack, it counts as having ended the watched code."""
        error, self.error, self.is_running = self.error or sys.exception(), None, False
        self._connection.close(error)


def latest_job() -> OwnJob | None:
    """This process's newest recording that is still running, or else the one that it started last."""
    return max(_started, key=lambda job: (job.is_running, job.started_at), default=None)


def running_jobs() -> list[OwnJob]:
    return [job for job in _started if job.is_running]


def _join_parent() -> None:
    """This runs inside the job's own initialisation, which must succeed whatever happens here."""
    if children.has_recorded or not (parent := parent_recording()):
        return
    children.has_recorded = True
    with boundary(f"process {os.getpid()} is not recorded"):
        recording = Recording.joining(parent)
        # multiprocessing's children leave through os._exit, which skips atexit.
        multiprocessing.util.Finalize(None, OwnJob(recording).stop, exitpriority=-100)


def stand_by(torch: ModuleType) -> None:
    """In a child process, arrange to join the parent's recording at the first use of CUDA or a process group."""
    patches, c10d = Patches("group_functions"), torch_internals.c10d_of(torch)

    def before_first_group(original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        patches.undo()
        was_recording = children.has_recorded
        _join_parent()
        # A recording that has just started has wrapped the function, and must see this call.
        create = original if was_recording else getattr(c10d, torch_internals.CREATE_GROUP)
        return create(*arguments, **named)

    with boundary(f"process {os.getpid()} is not recorded"):
        if c10d:
            patches.wrap(c10d, torch_internals.CREATE_GROUP, before_first_group)
        if has_gpu_support(torch):
            torch_internals.queue_for_cuda_start(torch, _join_parent)


def in_new_process(torch: ModuleType) -> None:
    """Called when a child that was not forked has imported torch."""
    parent = parent_recording()
    is_launcher = any(_LAUNCHERS.fullmatch(word) for word in sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1])
    if parent and parent.get("from_import") and (parent["cpu"] or not has_gpu(torch)) and not is_launcher:
        _join_parent()
    else:
        stand_by(torch)


def _after_fork() -> None:
    _started.clear()
    if parent_recording():
        wrapt.register_post_import_hook(stand_by, "torch")


@atexit.register
def finish() -> None:
    """End every recording, and remove those that were given no path and show no problem."""
    controller.finish_everything()
    retention.clean_up(failed=not outcome.process_ending().succeeded)
    if isinstance(outcome.uncaught_error(), KeyboardInterrupt):
        # After Ctrl-C, Python exits by SIGINT, unless source text is compiled meanwhile, as importing a namedtuple
        # does.
        # This restores that behaviour.
        with contextlib.suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


os.register_at_fork(after_in_child=_after_fork)
