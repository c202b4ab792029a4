"""Runs the user's function or command for a few steps, whether or not they fit, and keeps the recording of them."""

from __future__ import annotations

import numbers
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from gpuviz.analysis.blocks.lifetimes import live_at
from gpuviz.analysis.prediction.questions import parse_capacity
from gpuviz.capture.torch_build import has_gpu, imported_torch
from gpuviz.core import CPU, NEVER
from gpuviz.errors import GpuvizError
from gpuviz.paths import SUFFIX, StrPath
from gpuviz.recording.lifecycle import OwnJob
from gpuviz.recording.recorder import Recording
from gpuviz.session.run import Run
from gpuviz.session.trace import Trace
from gpuviz.terminal import say
from gpuviz.units import format_size

from . import algorithm_search, measured_files
from . import command as commands
from .in_process import earlier_tensors, tracebacks
from .in_process.function import Trial
from .in_process.step_runner import StepRunner
from .measured_files import Measured
from .progress import NO_CAPACITY, Plan, Progress
from .scratch import Scratch
from .setbacks import Setback

_NO_TENSOR = "the job allocated no tensor, so there is nothing to measure; where there is a GPU, only its tensors count"
_EVERY_STEP_UNTIL, _THEN_EVERY_S = 12, 2


def parse_steps(steps: Any) -> int | None:
    """The number of steps, or None for all of them."""
    if isinstance(steps, str) and steps == "all":
        return None
    if isinstance(steps, bool) or not isinstance(steps, numbers.Integral) or int(steps) < 1:
        raise GpuvizError(f"steps must be a whole number above 0, or all, not {steps!r}")
    return int(steps)


class _ProgressLines:
    def __init__(self) -> None:
        self._steps, self._spilled, self._said_at = 0, 0, time.monotonic()
        self._lock = threading.Lock()

    def show(self, steps: int, spilled: int, noun: str = "step") -> None:
        """`spilled` is the most that has been in host memory so far."""
        with self._lock:
            self._show(max(steps, self._steps), spilled, noun)

    def _show(self, steps: int, spilled: int, noun: str) -> None:
        is_due = time.monotonic() > self._said_at + _THEN_EVERY_S
        where = f", with {format_size(spilled)} in host memory" if spilled else ""
        if steps > self._steps and (is_due or steps <= _EVERY_STEP_UNTIL):
            for step in range(self._steps + 1, steps + 1) if steps <= _EVERY_STEP_UNTIL else [steps]:
                say(f"{noun} {step:,} has ended{where}")
        elif spilled > self._spilled and is_due:
            say(f"{noun} {steps + 1:,} is running{where}")
        else:
            return
        self._steps, self._spilled, self._said_at = steps, spilled, time.monotonic()

    def show_processes(self, processes: list[Progress]) -> None:
        steps = min((each.steps for each in processes if each.steps), default=0)
        noun = "call" if any(each.counts_calls for each in processes) else "step"
        self._steps = min(self._steps, steps)  # The count starts again when an optimizer is made.
        self.show(steps, sum(each.spilled.most for each in processes), noun)


def _keep(scratch: Scratch, processes: dict[int, Measured], capacity: int | None, place: Path | None) -> Path:
    if not any(scratch.recording.iterdir()):
        is_short = any(each.is_cut_short for each in processes.values())
        raise GpuvizError("host memory ran out before the job had used a GPU" if is_short else _NO_TENSOR)
    run = Run.open(scratch.recording)
    used = {device for trace in run.traces for device in trace.devices if trace.totals(device).peak_allocated}
    if not used:
        raise GpuvizError(_NO_TENSOR)
    if not capacity and max(used) < 0:
        raise GpuvizError(NO_CAPACITY)
    return measured_files.keep(run, processes, capacity, place)


def _live_addresses(job: OwnJob) -> set[int]:
    job.flush(urgent=True)
    live = live_at(Trace(job.recording.file), CPU, NEVER - 1)
    return set() if live is None else set(live["address"].tolist())


def measure_step(
    step: Callable[[], object], steps: Any, capacity: Any, *, undo: Callable[[], None] = lambda: None
) -> Path:
    """`undo` is called once the recording has ended, and before what the step has kept is moved to the GPU."""
    if not callable(step):
        raise GpuvizError(f"measure needs a function that runs one step, not {type(step).__name__}")
    wanted, limit = parse_steps(steps), parse_capacity(capacity)
    if (torch := imported_torch()) is None:
        raise GpuvizError("import torch before calling measure")
    if not limit and not has_gpu(torch):
        raise GpuvizError(NO_CAPACITY)
    tracebacks.drop_variables()
    lines = _ProgressLines()
    with Scratch() as scratch:
        with Trial(scratch) as trial:
            trial.at_the_end(algorithm_search.keep_off(torch, lambda: trial.notes.append(algorithm_search.NOTE)))
            trial.at_the_end(undo)
            spilling = trial.spill(torch, limit, on_poll=lambda: lines.show(0, trial.most_spilled))
            job = OwnJob(Recording(scratch.recording / "measure.gpuviz", cpu=None, max_disk=None, is_last=False))
            trial.at_the_end(job.stop)
            if not has_gpu(torch):
                trial.at_the_end(earlier_tensors.copy_into_view(torch, _live_addresses(job)))
            trial.isolate()
            measured = StepRunner(torch, trial, job, spilling, lines.show).run(step, wanted)
        for note in dict.fromkeys(trial.notes):
            say(note)
        place = _keep(scratch, measured, limit, None)
    job.recording.path, job.recording.file = place, next(place.glob(f"*{SUFFIX}"))  # `%gpuviz report` looks there.
    return place


def measure_command(command: Sequence[str], steps: Any, capacity: Any, output: StrPath | None) -> Path:
    plan = Plan(parse_steps(steps), spills=True, capacity=parse_capacity(capacity), searches=False)
    place = None if output is None else measured_files.checked_place(output)
    with Scratch() as scratch:
        ran = commands.run(command, scratch, plan, _ProgressLines().show_processes)
        if any(each.wants_search for each in ran.processes):
            say(algorithm_search.NOTE)
        if any(each.counts_calls and each.enough_at for each in ran.processes):
            say("no optimizer had been created when the job was stopped, so only calls of its model were measured")
        is_stopped = ran.setback in (Setback.OUT_OF_MEMORY, Setback.HOST_MEMORY)
        measured = {
            each.pid: Measured(each.enough_at, each.spilled, is_stopped or each.out_of_memory_errors > 0)
            for each in ran.processes
        }
        return _keep(scratch, measured, plan.capacity, place)
