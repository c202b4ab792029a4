"""Runs the user's step or command at the batch sizes that `fit` asks for, and records each run."""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from gpuviz.analysis.prediction import workload
from gpuviz.analysis.prediction.largest_batch import largest_batch
from gpuviz.analysis.prediction.questions import parse_capacity
from gpuviz.analysis.prediction.workload import Workload
from gpuviz.analysis.refusals import fatal_ooms
from gpuviz.analysis.timing.loops import loops
from gpuviz.capture import clock, outcome
from gpuviz.core import NEVER
from gpuviz.errors import GpuvizError
from gpuviz.session.run import Run
from gpuviz.session.trace import Trace
from gpuviz.terminal import printable, say
from gpuviz.units import SECOND

from . import children
from .lifecycle import OwnJob
from .recorder import DEFAULT_MAX_DISK, Recording

PLACEHOLDER = "{batch}"
_STEPS = 3  # The first step lacks the optimizer's state, and the next two show whether sizes vary.
_GRACE_S = 5
_ALL_WRITTEN_AFTER = 3 * SECOND  # Every event is in the file this long after it happened.


def _devices(run: Run) -> list[tuple[Trace, int]]:
    """The GPUs of every rank, or the CPU where no GPU was used. A data loader's workers are left out."""
    every = [(trace, device) for trace in run.traces for device in trace.devices if trace.totals(device).events]
    chosen = [(trace, device) for trace, device in every if device >= 0] or every
    return [(trace, device) for trace, device in chosen if trace.notes.modules] or chosen


def _workloads(run: Run, span: Callable[[Trace], tuple[int, int] | None]) -> list[Workload]:
    if not (devices := _devices(run)):
        raise GpuvizError("the job allocated no tensor, so there is nothing to measure")
    return [
        workload.with_unseen_parameters(workload.load(trace, device, span=span(trace))) for trace, device in devices
    ]


def _ran_out(step: Callable[[int], object], batch: int) -> bool:
    try:
        for _ in range(_STEPS):
            step(batch)
    except Exception as error:
        if not outcome.is_out_of_memory(error):
            raise
        return True
    return False


def fit_step(step: Callable[[int], object], capacity: Any) -> dict[str, Any]:
    """All runs share one recording, so that what the first one allocated for good counts in the others too."""
    if not callable(step):
        raise GpuvizError(f"fit needs a function that takes a batch size, not {type(step).__name__}")
    room = parse_capacity(capacity)
    with tempfile.TemporaryDirectory(prefix="gpuviz-") as folder:
        job = OwnJob(recording := Recording(Path(folder, "fit.gpuviz"), cpu=None, max_disk=None))

        def measure(batch: int) -> list[Workload] | None:
            gc.collect()  # A failed run's tensors are held by its traceback, which is in a cycle.
            if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
                torch.cuda.empty_cache()
            start = clock.now()
            if _ran_out(step, batch):
                return None
            job.flush(urgent=True)
            return _workloads(Run.open(recording.file), lambda trace: (start, NEVER - 1))

        try:
            return largest_batch(measure, room, say, in_one_process=True)
        finally:
            job.stop()


def _has_events_until(trace: Trace, device: int, moment: int) -> bool:
    """Whether the file holds all of the device's events up to that moment.

    A step's note is written before its events, so stopping the job as soon as the note appears could lose them.
    """
    if trace.finished or trace.end - moment > _ALL_WRITTEN_AFTER:
        return True
    replay = trace.replay_at(device, NEVER - 1)
    return replay is not None and replay.now >= moment


def _end_of_enough_steps(trace: Trace, device: int) -> int | None:
    if len(ends := trace.notes.steps.rows["time"]) >= _STEPS:
        end = int(ends[_STEPS - 1])
        return end if _has_events_until(trace, device, end) else None
    if len(ends) or trace.notes.optimizers:
        return None
    # With no optimizer, it must be a loop that runs the model, and not one that prepares data.
    found = loops(trace, device, NEVER - 1) if trace.notes.modules else []
    return int(found[-1].moments[-1]) if found else None


def _ends(run: Run) -> dict[Trace, int | None]:
    """When each rank had taken enough steps. It is empty while some rank has yet to allocate."""
    with run.reading():
        ends = {trace: _end_of_enough_steps(trace, device) for trace, device in _devices(run)}
        return ends if len(ends) >= max((trace.world_size for trace in ends), default=0) else {}


def _stop(process: subprocess.Popen[bytes]) -> None:
    """End the command and all that it started. A trainer may take its time over SIGTERM."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number)
            process.wait(_GRACE_S)


def _measure_command(command: list[str], folder: Path) -> list[Workload] | None:
    folder.mkdir()
    run, ends, log = Run.open(folder, follow=True), dict[Trace, int | None](), folder.with_suffix(".log")
    environment = children.for_a_command(
        str(folder), cpu=None, shapes=None, max_disk=DEFAULT_MAX_DISK, logs_hangs=False
    )
    with log.open("wb") as output:
        options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        process = subprocess.Popen(command, env=environment, start_new_session=True, **options)
    try:
        status = None
        while not (ends and all(ends.values())) and status is None:
            time.sleep(0.2)
            status = process.poll()  # It is asked first, so that all of an ended job's recording is read.
            ends = _ends(run)
    finally:
        _stop(process)
    with run.reading():
        if status and any(fatal_ooms(trace, device) for trace, device in _devices(run)):
            return None
        if status and not (ends and all(ends.values())):
            last = printable("\n".join(log.read_text(errors="replace").splitlines()[-1:]))
            raise GpuvizError(f"the command failed with status {status}: {last}")
        return _workloads(run, lambda trace: (0, end) if (end := ends.get(trace)) else None)


def fit_command(command: Sequence[str], capacity: Any) -> dict[str, Any]:
    if not any(PLACEHOLDER in word for word in command):
        raise GpuvizError(f"put {PLACEHOLDER} in the command, where the batch size goes")
    room, numbers = parse_capacity(capacity), iter(range(1, 100))
    python = [sys.executable] if command[0].endswith(".py") else []
    with tempfile.TemporaryDirectory(prefix="gpuviz-") as folder:

        def measure(batch: int) -> list[Workload] | None:
            words = [word.replace(PLACEHOLDER, str(batch)) for word in command]
            return _measure_command([*python, *words], Path(folder, f"run{next(numbers)}"))

        return largest_batch(measure, room, say)
