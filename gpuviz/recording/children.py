"""Sets the environment variables that let child processes record into their parent's folder, with no code change.

PYTHONPATH gets the `boot` folder, whose sitecustomize.py then runs in every child Python.
"""

from __future__ import annotations

import os
import socket
from pathlib import Path

from gpuviz import environment
from gpuviz.capture import process_changes
from gpuviz.environment import PARENT_VARIABLE, ParentRecording, as_variable, is_launched

BOOT = str(Path(__file__).parent / "boot")

has_recorded = False  # A child that starts its own recording is not recorded for its parent as well.
_offers: list[ParentRecording] = []
_inherited = os.environ.get(PARENT_VARIABLE)


def publish() -> None:
    offer = as_variable(_offers[-1]) if _offers else _inherited
    own = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    path = [entry for entry in own if entry != BOOT]
    if offer or is_launched():  # A job that `gpuviz run` started needs it after an exec.
        path.insert(0, BOOT)
    for name, value in ((PARENT_VARIABLE, offer), ("PYTHONPATH", os.pathsep.join(path))):
        if value:
            os.environ[name] = value
        else:
            os.environ.pop(name, None)


def has_a_recording_ancestor() -> bool:
    return _inherited is not None


def first_ranks_folder() -> str | None:
    """The folder that gpuviz chose for rank 0, if that rank started this one by running the script again.

    Lightning does that. It gives the new ranks the job's size, but no RANK.
    """
    parent = environment.parent_recording()
    if has_recorded or environment.world_size() == 1 or environment.launched_rank() is not None:
        return None
    return parent["folder"] if parent and parent.get("unnamed") else None


def invite(recording: ParentRecording) -> None:
    """Have the children that start from now on join this recording."""
    if not (environment.is_in_a_trial() or process_changes.is_off("child_processes")):
        _offers.append(recording)
        publish()
        process_changes.applied("child_processes")


def withdraw(recording: ParentRecording | None) -> None:
    if recording and recording in _offers:
        _offers.remove(recording)
        publish()
        process_changes.undone("child_processes")


def for_a_command(
    folder: str,
    *,
    cpu: bool | None,
    shapes: bool | None,
    max_disk: int,
    logs_hangs: bool,
    unnamed: bool = False,
    nccl: bool = False,
) -> dict[str, str]:
    """The environment in which each Python under a command that uses torch records itself into the folder."""
    offer = ParentRecording(
        folder=folder, family=os.urandom(4).hex(), host=socket.gethostname(), pid=os.getpid(), rank=None, cpu=cpu,
        shapes=shapes, max_disk=max_disk, logs_hangs=logs_hangs, unnamed=unnamed, from_import=True, by_command=True,
        nccl=nccl,
    )  # fmt: skip
    path = os.pathsep.join(filter(None, [BOOT, os.environ.get("PYTHONPATH")]))
    return {**os.environ, PARENT_VARIABLE: as_variable(offer), "PYTHONPATH": path}


def _after_fork() -> None:
    global _inherited, has_recorded
    _inherited, has_recorded = os.environ.get(PARENT_VARIABLE), False
    _offers.clear()


os.register_at_fork(after_in_child=_after_fork)
