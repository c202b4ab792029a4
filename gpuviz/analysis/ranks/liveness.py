"""Tells whether a rank that the others are waiting for is alive, frozen or dead, and where it was last seen."""

from __future__ import annotations

import socket
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpuviz.analysis.owners import Owner, owners_of
from gpuviz.session.rows import Frame
from gpuviz.session.run import SILENT_AFTER
from gpuviz.session.trace import Trace
from gpuviz.units import SECOND, format_duration

from .matching import Member

_MISSED_BEATS = 3 * SECOND


class Liveness(NamedTuple):
    cause: str
    words: str


def _process_is_gone(trace: Trace) -> bool:
    """Whether /proc shows that the process has ended. From another machine or container the answer is always False."""
    if trace.header.get("host") != socket.gethostname() or not isinstance(pid := trace.header.get("pid"), int):
        return False
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[:1] == [b"Z"]
    except OSError:
        return Path("/proc/self").is_dir()


def liveness(member: Member | None, until: int, *, connection_lost: bool) -> Liveness:
    """A rank's state at `until`, which is on that rank's clock."""
    if member is None:
        return Liveness("unrecorded", "left no recording")
    trace = member.trace
    if not trace.has_heartbeats:
        return Liveness("absent", "never came")
    quiet = until - trace.end
    if trace.finished and trace.failure:
        return Liveness("unrecorded", "had stopped recording")
    if trace.finished and (quiet >= 0 or connection_lost):
        return Liveness("exited", "has exited")
    gone = _process_is_gone(trace) or time.time_ns() - trace.end > SILENT_AFTER
    if not trace.finished and gone and (quiet > _MISSED_BEATS or (connection_lost and quiet > -SECOND)):
        return Liveness("dead", "is dead (killed or crashed)")
    if quiet > _MISSED_BEATS:
        return Liveness("silent", f"has been silent for {format_duration(quiet)} (frozen, dead, or its file is behind)")
    if trace.python_stalled > _MISSED_BEATS:
        return Liveness("gil", f"is alive but absent, and has held the GIL for {format_duration(trace.python_stalled)}")
    return Liveness("alive", "is alive but absent")


def last_seen(member: Member, until: int) -> Owner | None:
    """A rank's last known line: from its main thread's stack, its last allocation or its last collective.

    A line outside torch is preferred to a later one inside it.
    """
    trace, owners = member.trace, owners_of(member.trace)
    sightings = [
        (int(call["issued_at"]), member.owner(call)) for call in member.calls[member.calls["issued_at"] <= until][-1:]
    ]
    if (where := trace.notes.info.get("where")) and where[0] <= until + 2 * SECOND:
        sightings.append((where[0], owners.of_frames([Frame(*frame) for frame in where[1]])))
    for device in trace.devices:
        if (replay := trace.replay_at(device, until)) and len(blocks := replay.blocks(0, until)):
            newest = blocks[np.argsort(blocks["allocated_at"])[-1000:]][["allocated_at", "owner"]].tolist()
            sightings += [(time, owners[owner]) for time, owner in newest]
    known = [(time, owner) for time, owner in sightings if owner.site]
    return max(known, key=lambda seen: (seen[1].outside_torch, seen[0]))[1] if known else None
