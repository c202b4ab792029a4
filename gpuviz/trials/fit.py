"""Runs the user's function or command at the batch sizes that the search for the largest batch asks for."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Sequence
from typing import Any

from gpuviz.analysis.prediction.questions import parse_capacity
from gpuviz.analysis.prediction.recorded.loading import load
from gpuviz.analysis.prediction.recorded.workload import Workload
from gpuviz.capture import clock, outcome
from gpuviz.capture.torch_build import imported_torch
from gpuviz.core import NEVER
from gpuviz.errors import GpuvizError
from gpuviz.recording.lifecycle import OwnJob
from gpuviz.recording.recorder import Recording
from gpuviz.session.run import Run
from gpuviz.session.trace import Trace
from gpuviz.terminal import say

from . import algorithm_search, measured_files
from . import command as commands
from .in_process.function import Trial
from .measured_files import Measured
from .progress import STEPS, Plan, Progress
from .scratch import Scratch
from .search.largest_batch import largest_batch, parse_most
from .search.varied import BATCH, Varied
from .setbacks import Setback

_ONLY_CALLS = "No optimizer had been created when the runs were stopped, so this batch is for inference only."


def _devices(run: Run) -> list[tuple[Trace, int]]:
    """The GPUs of every rank, or the CPU where no GPU was used. A data loader's workers are left out."""
    every = [(trace, device) for trace in run.traces for device in trace.devices if trace.totals(device).events]
    chosen = [(trace, device) for trace, device in every if device >= 0] or every
    return [(trace, device) for trace, device in chosen if trace.notes.modules] or chosen


def _workloads(run: Run, span: Callable[[Trace], tuple[int, int] | None]) -> list[Workload]:
    if not (devices := _devices(run)):
        raise GpuvizError("the job allocated no tensor, so there is nothing to measure")
    return [load(trace, device, span=span(trace), whole=True) for trace, device in devices]


def _ran_out(trial: Trial, step: Callable[[int], object], batch: int) -> bool:
    """Whether the run ran out of memory, even if the function caught the error and skipped its work."""
    errors = trial.out_of_memory_errors
    try:
        for _ in range(STEPS):
            if trial.out_of_memory_errors == errors:
                step(batch)
    except Exception as error:
        if not outcome.is_out_of_memory(error):
            raise
        return True
    return trial.out_of_memory_errors > errors


def _free_unused_memory() -> None:
    gc.collect()  # A failed run's tensors are held by its traceback, which is in a cycle.
    if (torch := imported_torch()) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def _starts_spilling(trial: Trial) -> bool:
    """Start spilling to the host. Where that is impossible, the search continues from the failure alone."""
    with contextlib.suppress(GpuvizError):
        return bool((torch := imported_torch()) and trial.spill(torch, None))
    return False


def _spilled_run(command: Sequence[str], scratch: Scratch, plan: Plan) -> Run | None:
    with contextlib.suppress(GpuvizError):
        ran = commands.run(command, scratch, plan)
        if not ran.setback and not any(each.out_of_memory_errors for each in ran.processes):
            measured = {each.pid: Measured(each.enough_at, each.spilled) for each in ran.processes}
            measured_files.write(Run.open(scratch.recording), measured, None, folder := scratch.folder / "measured")
            return Run.open(folder)
    return None


def fit_step(step: Callable[[int], object], capacity: Any, most: Any) -> dict[str, Any]:
    """All runs share one recording, so that the first run's lasting allocations count in the others too."""
    if not callable(step):
        raise GpuvizError(f"fit needs a function that takes a batch size, not {type(step).__name__}")
    limit, most = parse_capacity(capacity), parse_most(most)
    with Scratch() as scratch, Trial(scratch) as trial:
        trial.at_the_end(_free_unused_memory)
        job = OwnJob(recording := Recording(scratch.recording / "fit.gpuviz", cpu=None, max_disk=None, is_last=False))
        trial.at_the_end(job.stop)
        trial.isolate()
        if torch := imported_torch():
            trial.at_the_end(algorithm_search.keep_off(torch, lambda: trial.notes.append(algorithm_search.NOTE)))

        def measure(batch: int, plan: Plan) -> list[Workload] | Setback:
            _free_unused_memory()
            if plan.spills and not _starts_spilling(trial):
                return Setback.OUT_OF_MEMORY
            start = clock.now()
            ran_out, end = _ran_out(trial, step, batch), clock.now() if plan.spills else NEVER - 1
            trial.stop_spilling()
            if ran_out:
                return Setback.OUT_OF_MEMORY
            job.flush(urgent=True)
            return _workloads(Run.open(recording.file), lambda trace: (start, end))

        result = largest_batch(measure, limit, most, say, in_one_process=True)
    result["notes"] += dict.fromkeys(trial.notes)
    return result


def fit_command(command: Sequence[str], capacity: Any, most: Any, vary: str = BATCH) -> dict[str, Any]:
    varied, placeholder = Varied(vary), f"{{{vary}}}"
    if not any(placeholder in word for word in command):
        raise GpuvizError(f"put {placeholder} in the command, where the {'batch ' * varied.is_batch}size goes")
    limit, most, processes = parse_capacity(capacity), parse_most(most), list[Progress]()
    with contextlib.ExitStack() as scratches:

        def measure(batch: int, plan: Plan) -> list[Workload] | Setback:
            scratch = scratches.enter_context(Scratch())
            words = [word.replace(placeholder, str(batch)) for word in command]
            if plan.spills:
                run = _spilled_run(words, scratch, plan)
                return _workloads(run, lambda trace: (0, trace.end)) if run else Setback.OUT_OF_MEMORY
            try:
                ran = commands.run(words, scratch, plan)
            except GpuvizError as error:
                if varied.is_batch or not processes:
                    raise
                say(f"  {error}")  # A model may have a longest input, or take only some sizes.
                return Setback.ERROR
            if ran.setback:
                return ran.setback
            processes.extend(ran.processes)
            ends: dict[int | None, int | None] = {each.pid: each.enough_at for each in ran.processes}
            run = Run.open(scratch.recording)
            return _workloads(run, lambda trace: (0, end) if (end := ends.get(trace.header["pid"])) else None)

        result = largest_batch(
            measure, limit, most, say, varied=varied, wants_search=lambda: any(p.wants_search for p in processes)
        )
    result["notes"] += [_ONLY_CALLS] * any(each.steps and each.counts_calls for each in processes)
    return result
