"""Describes this process in a recording's header: its job, attempt and rank, as its launcher gave them."""

from __future__ import annotations

import os
import socket
import sys

from gpuviz import environment
from gpuviz.capture import clock
from gpuviz.capture.collectives.world import World, default_world
from gpuviz.capture.torch_build import imported_torch
from gpuviz.diagnostics import optional
from gpuviz.session.file.header import Header


def world() -> World | None:
    """This process's place among the ranks, if it is known to be a rank.

    The launcher's variables come first, since they are the same before and after a process group exists.
    """
    if (rank := environment.launched_rank()) is not None:
        return World(rank, environment.world_size(), environment.rendezvous())
    with optional("reading the default process group"):
        if (torch := imported_torch()) and (found := default_world(torch)) and found.size > 1:
            return found
    return None


def header(*, inherited: bool) -> Header:
    """`inherited` says that this process records only because an ancestor does."""
    parent, place = environment.parent_recording(), world()
    family = parent["family"] if parent else os.urandom(4).hex()
    return Header(
        time=clock.now(),
        mode="native",
        job=environment.job_name() if place else family,
        family=family,
        descendant=inherited,
        attempt=environment.restart_count(),
        rank=place.rank if place else None,
        world_size=place.size if place else environment.world_size(),
        rendezvous=place.rendezvous if place else None,
        agent=environment.torchrun_agent(),
        host=socket.gethostname(),
        pid=os.getpid(),
        program=sys.argv[0] if sys.argv else "",  # The arguments are left out, since they may hold secrets.
    )
