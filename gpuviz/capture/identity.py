"""Which job, attempt and rank this process is, as its launcher tells."""

from __future__ import annotations

import os
import secrets
import socket
import sys
from typing import Any

from . import clock


def _number_from(*variables: str) -> int | None:
    return next((int(text) for name in variables if (text := os.environ.get(name, "")).isdecimal()), None)


def launched_rank() -> int | None:
    return _number_from("RANK", "SLURM_PROCID")


def world_size() -> int:
    return _number_from("WORLD_SIZE", "SLURM_STEP_NUM_TASKS") or 1


def header() -> dict[str, Any]:
    job = os.environ.get("TORCHELASTIC_RUN_ID") or os.environ.get("SLURM_JOB_ID") or "none"
    return {
        "time": clock.now(),
        "mode": "native",
        "job": secrets.token_hex(4) if launched_rank() is None else job,
        "attempt": _number_from("TORCHELASTIC_RESTART_COUNT") or 0,
        "rank": launched_rank() or 0,
        "world_size": world_size(),
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "program": sys.argv[0] if sys.argv else "",  # not the arguments, which may hold secrets
    }
