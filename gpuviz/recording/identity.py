"""Describes this process in a recording's header: its job, attempt and rank, as its launcher gave them."""

from __future__ import annotations

import os
import socket
import sys

from gpuviz import environment
from gpuviz.capture import clock
from gpuviz.session.header import Header

_RESTART_COUNTS = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")


def header(*, inherited: bool) -> Header:
    """`inherited` says that this process records only because an ancestor does."""
    parent, rank = environment.parent_recording(), environment.launched_rank()
    family = parent["family"] if parent else os.urandom(4).hex()
    job = os.environ.get("TORCHELASTIC_RUN_ID") or os.environ.get("SLURM_JOB_ID") or "none"
    return Header(
        time=clock.now(),
        mode="native",
        job=family if rank is None else job,
        family=family,
        descendant=inherited,
        attempt=sum(environment.integer_variable(name) or 0 for name in _RESTART_COUNTS),
        rank=rank,
        world_size=environment.world_size(),
        host=socket.gethostname(),
        pid=os.getpid(),
        program=sys.argv[0] if sys.argv else "",  # The arguments are left out, since they may hold secrets.
    )
