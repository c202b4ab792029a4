"""Sets the environment variables that let child processes record into their parent's folder, with no code change.

PYTHONPATH gets the `boot` folder, whose sitecustomize.py then runs in every child Python.
"""

from __future__ import annotations

import json
import os
from pathlib import Path

from gpuviz.environment import PARENT_VARIABLE, ParentRecording, is_launched

BOOT = str(Path(__file__).parent / "boot")

_offers: list[ParentRecording] = []
_inherited = os.environ.get(PARENT_VARIABLE)


def publish() -> None:
    offer = json.dumps(_offers[-1]) if _offers else _inherited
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


def invite(recording: ParentRecording) -> None:
    """Have the children that start from now on join this recording."""
    _offers.append(recording)
    publish()


def withdraw(recording: ParentRecording | None) -> None:
    if recording and recording in _offers:
        _offers.remove(recording)
        publish()


def for_a_command(
    folder: str, *, cpu: bool | None, shapes: bool | None, max_disk: int, logs_hangs: bool
) -> dict[str, str]:
    """The environment in which each Python under a command that uses torch records itself into the folder."""
    offer = ParentRecording(
        folder=folder, family=os.urandom(4).hex(), pid=os.getpid(), rank=None, cpu=cpu, shapes=shapes,
        max_disk=max_disk, logs_hangs=logs_hangs, from_import=True, by_command=True,
    )  # fmt: skip
    path = os.pathsep.join(filter(None, [BOOT, os.environ.get("PYTHONPATH")]))
    return {**os.environ, PARENT_VARIABLE: json.dumps(offer), "PYTHONPATH": path}


def _after_fork() -> None:
    global _inherited
    _inherited = os.environ.get(PARENT_VARIABLE)
    _offers.clear()


os.register_at_fork(after_in_child=_after_fork)
