"""Which job, attempt and rank this process is, as its launcher tells."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import socket
import sys
from typing import Any

from . import clock

INHERITANCE = "GPUVIZ_PARENT"


def _number_from(*variables: str) -> int | None:
    return next((int(text) for name in variables if (text := os.environ.get(name, "")).isdecimal()), None)


def inheritance() -> dict[str, Any] | None:
    """The terms on which an ancestor offers its folder, if one does."""
    with contextlib.suppress(KeyError, ValueError):
        terms = json.loads(os.environ[INHERITANCE])
        return None if terms["pid"] == os.getpid() else terms
    return None


def rank_variable() -> int | None:
    return _number_from("RANK", "SLURM_PROCID")


def launched_rank() -> int | None:
    """None also where the variable was only inherited from a rank, as a helper process inherits it."""
    terms = inheritance()
    return None if terms and terms["rank"] == rank_variable() else rank_variable()


def world_size() -> int:
    return _number_from("WORLD_SIZE", "SLURM_STEP_NUM_TASKS") or 1


def header(*, inherited: bool) -> dict[str, Any]:
    terms, rank = inheritance(), launched_rank()
    family = terms["family"] if terms else secrets.token_hex(4)
    job = os.environ.get("TORCHELASTIC_RUN_ID") or os.environ.get("SLURM_JOB_ID") or "none"
    return {
        "time": clock.now(),
        "mode": "native",
        "job": family if rank is None else job,
        "family": family,
        "descendant": inherited,
        "attempt": _number_from("TORCHELASTIC_RESTART_COUNT") or 0,
        "rank": rank,
        "world_size": world_size(),
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "program": sys.argv[0] if sys.argv else "",  # not the arguments, which may hold secrets
    }
