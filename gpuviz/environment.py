"""What the environment variables say about this process: its rank, and whether an ancestor is recording."""

from __future__ import annotations

import base64
import contextlib
import getpass
import json
import os
import socket
from typing import NotRequired, TypedDict

# To other hosts, DeepSpeed passes on only the variables with certain prefixes. PYTHON is one of them.
PARENT_VARIABLE = "PYTHON_GPUVIZ_PARENT"
RUN_VARIABLE = "GPUVIZ_RUN"  # Set by `gpuviz run` to the job's pid, a colon, and its settings as JSON.
TRIAL_VARIABLE = "GPUVIZ_TRIAL"  # Set for a command that runs as a trial, to the trial's scratch folder.
NO_NAME = "none"  # torchrun's word for a job that was given no name.

# Launchers nest, as torchrun under mpirun under Slurm, so the innermost comes first.
_RANKS = ("RANK", "OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID")
_WORLD_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_JOB_NAMES = ("TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "PMIX_NAMESPACE")  # Slurm's stays the same in a requeued job.
_RESTART_COUNTS = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")


class ParentRecording(TypedDict):
    """What a process that records to a folder tells its child processes, so that they can record there too."""

    folder: str
    family: str  # A random name that the process and all its descendants share.
    host: str
    pid: int
    rank: int | None
    cpu: bool | None
    shapes: bool | None
    max_disk: int
    logs_hangs: bool
    nccl: NotRequired[bool]
    unnamed: NotRequired[bool]  # Whether gpuviz chose the folder, since the ancestor was given no path.
    from_import: NotRequired[bool]  # Whether a child that uses only CPU tensors records too.
    by_command: NotRequired[bool]  # Whether the ancestor only runs a command, and records nothing itself.


def integer_variable(*names: str) -> int | None:
    """The value of the first of these variables that holds a whole number."""
    return next((int(text) for name in names if (text := os.environ.get(name, "")).isdecimal()), None)


def login_name() -> str | None:
    with contextlib.suppress(OSError, KeyError):  # A container's user may have no name.
        return getpass.getuser()
    return None


def as_variable(parent: ParentRecording) -> str:
    """The value of PARENT_VARIABLE. Some launchers paste it into a remote shell's command without quoting it."""
    return base64.urlsafe_b64encode(json.dumps(parent).encode()).decode()


def from_variable(value: str) -> ParentRecording:
    return json.loads(base64.urlsafe_b64decode(value))


def parent_recording() -> ParentRecording | None:
    with contextlib.suppress(KeyError, ValueError):
        parent = from_variable(os.environ[PARENT_VARIABLE])
        return None if (parent["host"], parent["pid"]) == (socket.gethostname(), os.getpid()) else parent
    return None


def is_launched() -> bool:
    """Whether `gpuviz run` started this very process."""
    return os.environ.get(RUN_VARIABLE, "").startswith(f"{os.getpid()}:")


def is_in_a_trial() -> bool:
    return TRIAL_VARIABLE in os.environ


def rank_variable() -> int | None:
    return integer_variable(*_RANKS)


def launched_rank() -> int | None:
    """The rank that a launcher gave this process. A helper process that only inherited a rank's variable has none."""
    parent = parent_recording()
    return None if parent and parent["rank"] == rank_variable() else rank_variable()


def world_size() -> int:
    return integer_variable(*_WORLD_SIZES) or 1


def ranks_on_this_host() -> int | None:
    return integer_variable(*_LOCAL_SIZES)


def job_name() -> str:
    return next(filter(None, map(os.environ.get, _JOB_NAMES)), NO_NAME)


def restart_count() -> int:
    return sum(integer_variable(name) or 0 for name in _RESTART_COUNTS)


def torchrun_agent() -> str | None:
    """The name of the log folder that this host's torchrun made. It is random, and stays the same through restarts."""
    parts = os.environ.get("TORCHELASTIC_ERROR_FILE", "").split("/")  # It ends in NAME/attempt_N/RANK/error.json.
    return parts[-4] if len(parts) > 3 else None


def address(host: str, port: object) -> str:
    """A loopback address is replaced by this host's name, since it means another place on each host."""
    is_loopback = host in ("localhost", "::1") or host.startswith("127.")
    return f"{socket.gethostname() if is_loopback else host}:{port}"


def rendezvous() -> str | None:
    """Where the launcher told the ranks to meet."""
    host, port = os.environ.get("MASTER_ADDR"), integer_variable("MASTER_PORT")
    return address(host, port) if host and port else None
