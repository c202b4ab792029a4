"""What can be told of a rank that the others are waiting for."""

from __future__ import annotations

import socket
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...session.notes import Frame
from ...session.run import SILENT_AFTER
from ...session.trace import Trace
from ...units import SECOND, format_duration
from ..owners import Owner, owners_of
from .meetings import Member

_MISSED_BEATS = 3 * SECOND


class Vitals(NamedTuple):
    cause: str
    words: str


def _process_is_gone(trace: Trace) -> bool:
    """Known only on the process's own machine, in its own container."""
    if trace.header.get("host") != socket.gethostname() or not isinstance(pid := trace.header.get("pid"), int):
        return False
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[:1] == [b"Z"]
    except OSError:
        return Path("/proc/self").is_dir()


def vitals(member: Member | None, until: int, *, connection_lost: bool) -> Vitals:
    """As at `until`, on its own clock."""
    if member is None:
        return Vitals("unrecorded", "left no recording")
    trace = member.trace
    if not trace.has_heartbeats:
        return Vitals("absent", "never came")
    quiet = until - trace.end
    if trace.finished and trace.failure:
        return Vitals("unrecorded", "had stopped recording")
    if trace.finished and (quiet >= 0 or connection_lost):
        return Vitals("exited", "has exited")
    gone = _process_is_gone(trace) or time.time_ns() - trace.end > SILENT_AFTER
    if not trace.finished and gone and (quiet > _MISSED_BEATS or (connection_lost and quiet > -SECOND)):
        return Vitals("dead", "is dead (killed or crashed)")
    if quiet > _MISSED_BEATS:
        return Vitals("silent", f"has been silent for {format_duration(quiet)} (frozen, dead, or its file is behind)")
    if trace.python_stalled > _MISSED_BEATS:
        return Vitals("gil", f"is alive but absent, and has held the GIL for {format_duration(trace.python_stalled)}")
    return Vitals("alive", "is alive but absent")


def last_seen(member: Member, until: int) -> Owner | None:
    """The latest of its main thread's stack, its last allocation and its last collective, outside torch if any is."""
    trace, owners = member.trace, owners_of(member.trace)
    sightings = [
        (int(call["issued_at"]), member.owner(call)) for call in member.calls[member.calls["issued_at"] <= until][-1:]
    ]
    if (where := trace.notes.value("info", "where")) and where[0] <= until + 2 * SECOND:
        sightings.append((where[0], owners.of_frames([Frame(*frame) for frame in where[1]])))
    for device in trace.devices:
        if (replay := trace.replay_at(device, until)) and len(blocks := replay.blocks(0, until)):
            newest = blocks[np.argsort(blocks["allocated_at"])[-1000:]][["allocated_at", "owner"]].tolist()
            sightings += [(time, owners[owner]) for time, owner in newest]
    known = [(time, owner) for time, owner in sightings if owner.site]
    return max(known, key=lambda seen: (seen[1].outside_torch, seen[0]))[1] if known else None
