"""Runs a command as a trial: for a few steps, under a recording, with its writes diverted."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import psutil

from gpuviz.environment import PARENT_VARIABLE, TRIAL_VARIABLE
from gpuviz.errors import GpuvizError
from gpuviz.recording import children
from gpuviz.recording.recorder import DEFAULT_MAX_DISK
from gpuviz.terminal import say

from . import diversion, out_of_memory, progress, services
from .host_memory import HostShare
from .progress import Plan, Progress
from .scratch import Scratch
from .setbacks import Setback

_POLL_S = 0.05
_WAIT_FOR_RANKS_S = 120
_LINES_SHOWN = 60  # torchrun's own summary takes about 40, after the worker's traceback.


class Finished(NamedTuple):
    """A finished run. The steps that it took are in the scratch folder's recording."""

    setback: Setback | None
    processes: list[Progress]


def _all_are_held(processes: list[Progress]) -> bool:
    held = [each for each in processes if each.enough_at]
    return bool(held) and len(held) >= max(each.world_size for each in held)


def _has_ended(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.Error:
        return True


def _watch(scratch: Scratch, plan: Plan, on_progress: Callable[[list[Progress]], None]) -> Setback | None:
    """Wait until the command has ended, or there is nothing more to learn from it."""
    host, first_held = HostShare(), None
    while True:
        status = scratch.status  # It is read first, so that an ended job's progress is final.
        on_progress(processes := progress.read(scratch.progress))
        if refusal := next(filter(None, (each.refusal for each in processes)), None):
            raise GpuvizError(refusal)
        for each in (each for each in processes if each.out_of_memory_errors):
            if each.out_of_memory_errors >= out_of_memory.most_errors(plan) or status or _has_ended(each.pid):
                return Setback.OUT_OF_MEMORY
        if _all_are_held(processes) or status == 0:
            return None
        if status is not None:
            raise _failure(scratch, f"the command failed with status {status}")
        if host.is_used_up:
            return Setback.HOST_MEMORY
        first_held = first_held or (time.monotonic() if any(each.enough_at for each in processes) else None)
        if first_held and time.monotonic() - first_held > _WAIT_FOR_RANKS_S:
            raise _failure(scratch, "some ranks finished their steps and others did not; all must run on this machine")
        time.sleep(_POLL_S)


def _failure(scratch: Scratch, cause: str) -> GpuvizError:
    if len(lines := scratch.end_of_output(_LINES_SHOWN)) == 1:
        return GpuvizError(f"{cause}: {lines[0]}")
    if lines:
        say("the command's output ends with:", *(f"  {line}" for line in lines))
    return GpuvizError(cause)


def run(
    command: Sequence[str], scratch: Scratch, plan: Plan, on_progress: Callable[[list[Progress]], None] = lambda _: None
) -> Finished:
    plan.write(scratch.folder)
    python = [sys.executable] if command[0].endswith(".py") else []
    offer = children.for_a_command(
        str(scratch.recording), cpu=None, shapes=None, max_disk=DEFAULT_MAX_DISK, logs_hangs=False
    )[PARENT_VARIABLE]
    required = {PARENT_VARIABLE: offer, TRIAL_VARIABLE: str(scratch.folder), "PYTHONPATH": children.BOOT}
    variables = diversion.environment(scratch.folder, required | services.ENVIRONMENT)
    scratch.begin([*python, *command], {**os.environ, **variables, "PYTHONUNBUFFERED": "1"})
    try:
        setback = _watch(scratch, plan, on_progress)
    finally:
        scratch.end()
    processes = progress.read(scratch.progress)
    if not setback and processes and not any(each.steps for each in processes):
        setback = Setback.NO_STEP
    if not setback and not (plan.spills and processes) and not any(scratch.recording.iterdir()):
        raise _failure(scratch, "no Python process in the command both used torch and could import gpuviz")
    return Finished(setback, processes)
