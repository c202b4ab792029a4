"""Runs a command as a trial: for a few steps, under a recording, with its writes diverted."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from typing import NamedTuple

import psutil

from gpuviz.environment import PARENT_VARIABLE, TRIAL_VARIABLE
from gpuviz.errors import GpuvizError
from gpuviz.recording import children
from gpuviz.recording.recorder import DEFAULT_MAX_DISK
from gpuviz.terminal import say
from gpuviz.trials.largest_batch import Setback

from . import diversion, progress, services
from .progress import Progress
from .scratch import Scratch

_POLL_S = 0.05
_WAIT_FOR_RANKS_S = 120
_LINES_SHOWN = 60  # torchrun's own summary takes about 40, after the worker's traceback.
_HOST_RESERVE = 0.05  # The share of the machine's memory that a trial must leave free.


class Finished(NamedTuple):
    """A run whose steps are in the scratch folder's recording."""

    ends: dict[int | None, int]  # For each process that was held, when its last step ended.
    counts_calls: bool


def _all_are_held(processes: list[Progress]) -> bool:
    held = [each for each in processes if each.enough_at]
    return bool(held) and len(held) >= max(each.world_size for each in held)


def _watch(scratch: Scratch) -> Setback | None:
    """Wait until the command has ended, or there is nothing more to learn from it."""
    host = psutil.virtual_memory()
    least_free, first_held = min(host.total * _HOST_RESERVE, host.available / 2), None
    while True:
        status = scratch.status  # It is read first, so that an ended job's progress is final.
        processes = progress.read(scratch.progress)
        if any(each.ran_out for each in processes):
            return Setback.OUT_OF_MEMORY
        if _all_are_held(processes) or status == 0:
            return None
        if status is not None:
            raise _failure(scratch, f"the command failed with status {status}")
        if psutil.virtual_memory().available < least_free:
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


def run(command: Sequence[str], scratch: Scratch) -> Finished | Setback:
    offer = children.for_a_command(
        str(scratch.recording), cpu=None, shapes=None, max_disk=DEFAULT_MAX_DISK, logs_hangs=False
    )[PARENT_VARIABLE]
    required = {PARENT_VARIABLE: offer, TRIAL_VARIABLE: str(scratch.folder), "PYTHONPATH": children.BOOT}
    variables = diversion.environment(scratch.folder, required | services.ENVIRONMENT)
    scratch.begin(command, {**os.environ, **variables, "PYTHONUNBUFFERED": "1"})
    try:
        setback = _watch(scratch)
    finally:
        scratch.end()
    processes = progress.read(scratch.progress)
    stepped = [each for each in processes if each.steps]
    if setback or (processes and not stepped):
        return setback or Setback.NO_STEP
    if not any(scratch.recording.iterdir()):
        raise _failure(scratch, "no Python under the command both used torch and could import gpuviz")
    ends: dict[int | None, int] = {each.pid: each.enough_at for each in stepped if each.enough_at}
    return Finished(ends, any(each.counts_calls for each in stepped))
