"""What the environment variables say about this process: its rank, and whether an ancestor is recording."""

from __future__ import annotations

import contextlib
import getpass
import json
import os
from typing import NotRequired, TypedDict

PARENT_VARIABLE = "GPUVIZ_PARENT"
RUN_VARIABLE = "GPUVIZ_RUN"  # Set by `gpuviz run` to the job's pid, a colon, and its settings as JSON.


class ParentRecording(TypedDict):
    """What a process that records to a folder tells its child processes, so that they can record there too."""

    folder: str
    family: str  # A random name that the process and all its descendants share.
    pid: int
    rank: int | None
    cpu: bool | None
    shapes: bool | None
    max_disk: int
    logs_hangs: bool
    from_import: NotRequired[bool]  # Whether a child that uses only CPU tensors records too.
    by_command: NotRequired[bool]  # Whether the ancestor only runs a command, and records nothing itself.


def integer_variable(*names: str) -> int | None:
    """The value of the first of these variables that holds a whole number."""
    return next((int(text) for name in names if (text := os.environ.get(name, "")).isdecimal()), None)


def login_name() -> str | None:
    with contextlib.suppress(OSError, KeyError):  # A container's user may have no name.
        return getpass.getuser()
    return None


def parent_recording() -> ParentRecording | None:
    with contextlib.suppress(KeyError, ValueError):
        parent = json.loads(os.environ[PARENT_VARIABLE])
        return None if parent["pid"] == os.getpid() else parent
    return None


def is_launched() -> bool:
    """Whether `gpuviz run` started this very process."""
    return os.environ.get(RUN_VARIABLE, "").startswith(f"{os.getpid()}:")


def rank_variable() -> int | None:
    return integer_variable("RANK", "SLURM_PROCID")


def launched_rank() -> int | None:
    """The rank that a launcher gave this process. A helper process that only inherited a rank's variable has none."""
    parent = parent_recording()
    return None if parent and parent["rank"] == rank_variable() else rank_variable()


def world_size() -> int:
    return integer_variable("WORLD_SIZE", "SLURM_STEP_NUM_TASKS") or 1
