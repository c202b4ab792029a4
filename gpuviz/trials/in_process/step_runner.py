"""Calls a function until it has taken enough steps. One that holds a whole training loop is stopped from inside."""

from __future__ import annotations

import contextlib
import importlib
import os
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from gpuviz.capture import clock, outcome, ranges
from gpuviz.capture.torch_build import has_gpu
from gpuviz.recording.lifecycle import OwnJob
from gpuviz.trials import host_memory, out_of_memory
from gpuviz.trials.measured_files import Measured
from gpuviz.trials.progress import Plan
from gpuviz.trials.spilling import Spilling
from gpuviz.trials.step_counts import OptimizerSteps

from . import tracebacks
from .function import Trial


class _Enough(BaseException):
    """Stops the job's loop. It is not an Exception, so that a loop which skips a failed batch does not catch it."""


class StepRunner:
    """`show` is given the number of steps so far, and the most bytes that have been in host memory."""

    def __init__(
        self, torch: ModuleType, trial: Trial, job: OwnJob, spilling: Spilling, show: Callable[[int, int], None]
    ) -> None:
        self._torch, self._trial, self._job, self._spilling, self._show = torch, trial, job, spilling, show
        self._thread = threading.current_thread()
        self._wanted: int | None = None
        self._steps = self._marked = self._depth = 0
        self._stopped_at: int | None = None
        self._has_enough = self._is_one_step = self._is_inside_a_step = False

    def run(self, step: Callable[[], object], wanted: int | None) -> dict[int, Measured]:
        self._wanted, self._optimizers = wanted, OptimizerSteps(wanted)
        is_cut_short, on_the_host = False, not has_gpu(self._torch)
        try:
            with self._counting(), host_memory.limited() if on_the_host else contextlib.nullcontext():
                self._call(step)
        except _Enough as stop:
            self._end()
            tracebacks.clear_frames(stop)
        except BaseException as error:
            if not (outcome.is_out_of_memory(error) or (on_the_host and host_memory.was_refused(error))):
                if self._spilling.spilled.now:  # Its traceback would hold a step that does not fit on the GPU.
                    tracebacks.clear_frames(error)
                raise
            is_cut_short = True
            self._end()
            tracebacks.clear_frames(error)
        else:
            self._end()
        is_cut_short |= self._trial.out_of_memory_errors > 0
        return {os.getpid(): Measured(self._stopped_at, self._spilling.spilled, is_cut_short, self._is_inside_a_step)}

    def _call(self, step: Callable[[], object]) -> None:
        for _ in range(self._wanted or 1):
            steps, self._depth = self._steps, 0
            step()
            self._is_one_step = self._steps <= steps + 1
            if self._steps == steps and not self._optimizers.has_any:
                ranges.step()
            if self._has_enough or self._stopped_at:
                return

    def _end(self) -> None:
        self._spilling.note_capacity()
        if self._torch.cuda.is_initialized():
            with ranges.own_calls():
                self._torch.cuda.synchronize()
        self._job.stop()

    @contextlib.contextmanager
    def _counting(self) -> Iterator[None]:
        optimizers, outside_the_graph = importlib.import_module("torch.optim.optimizer"), self._torch.compiler.disable
        after_step = ranges.after_step
        with contextlib.ExitStack() as hooks:
            hooks.enter_context(optimizers.register_optimizer_step_pre_hook(outside_the_graph(self._step_begins)))
            hooks.enter_context(optimizers.register_optimizer_step_post_hook(outside_the_graph(self._step_ends)))
            hooks.callback(setattr, ranges, "after_step", after_step)
            hooks.callback(setattr, self._trial, "after_error", None)
            ranges.after_step, self._trial.after_error = self._step_marked, self._ran_out
            yield

    def _ran_out(self) -> None:
        if self._trial.out_of_memory_errors >= out_of_memory.most_errors(Plan(spills=True)):
            raise _Enough

    def _step_begins(self, *call: Any) -> None:
        self._depth += 1

    def _step_ends(self, optimizer: Any, *call: Any) -> None:
        self._depth -= 1
        if self._depth <= 0:  # Otherwise it is an optimizer inside another, or a base class's step.
            self._count(is_enough=self._optimizers.count(optimizer), is_inside=True)

    def _step_marked(self) -> None:
        if not self._optimizers.has_any:
            self._marked += 1
            self._count(is_enough=self._wanted is not None and self._marked >= self._wanted, is_inside=False)

    def _count(self, *, is_enough: bool, is_inside: bool) -> None:
        """A function that took one step when it was last called is left to finish this one."""
        self._steps += 1
        self._spilling.note_capacity()
        self._show(self._steps, self._spilling.spilled.most)
        had_enough, self._has_enough = self._has_enough, is_enough
        if is_enough and (had_enough or not self._is_one_step) and threading.current_thread() is self._thread:
            if not self._stopped_at:
                self._stopped_at, self._is_inside_a_step = clock.now(), is_inside
            raise _Enough
