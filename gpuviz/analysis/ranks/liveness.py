"""Tells whether a rank that the others are waiting for is alive, frozen or dead, and where it was last seen."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gpuviz.analysis.attribution.owners import Owner, owners_of
from gpuviz.session.copies import upload_lag
from gpuviz.session.file.collectives import CallRecord
from gpuviz.session.run import SILENT_AFTER
from gpuviz.session.status import is_gone, is_starting
from gpuviz.session.tables.rows import Frame
from gpuviz.session.trace import Trace
from gpuviz.units import SECOND, format_duration

from .calls.digests import Member
from .calls.groups import Group

MISSED_BEATS = 3 * SECOND
_NOTED_WITHIN = SECOND  # The others can lose their connection to a rank just before it notes that it has left.
Stack = Sequence[tuple[str, int, str]]


class Liveness(NamedTuple):
    cause: str
    words: str
    since: int | None = None  # When it ended or left the group, on its own clock.


def _departure(member: Member, group: Group, until: int, *, connection_lost: bool) -> Liveness | None:
    """How a rank had left by then, if it had: by an exception, by exiting, or by destroying the group."""
    trace = member.trace
    info, until = trace.notes.info, until + _NOTED_WITHIN * connection_lost
    destroyed = trace.notes.destroyed.get(group.name)
    left = destroyed.time if destroyed and destroyed.time <= until else None
    exited = trace.end if trace.finished and trace.end <= until else None
    raised, error = info.get("raised") or (None, None)  # A rank that made another call afterwards had recovered.
    if raised is not None and raised <= until and not (member.calls["issued_at"][-1:] > raised).any():
        return Liveness("raised", f"raised {error}{', and left the group' if left else ''}", raised)
    if info.get("error") and (since := left or exited):
        return Liveness("raised", f"{'left the group, and ' if left else ''}raised {info['error']}", since)
    if exited:
        return Liveness("exited", "has exited", left or exited)
    return Liveness("left", "has left the group (destroy_process_group)", left) if left else None


def has_stopped_growing(trace: Trace) -> bool:
    return time.time_ns() - trace.end > SILENT_AFTER + upload_lag(trace)


def is_over(trace: Trace) -> bool:
    return trace.has_heartbeats and (trace.finished or has_stopped_growing(trace))


def liveness(member: Member | None, group: Group, until: int, *, connection_lost: bool) -> Liveness:
    """The state of a group's member at `until`, which is on that rank's clock."""
    if member is None:
        return Liveness("unrecorded", "left no recording")
    trace = member.trace
    if not trace.has_heartbeats:
        return Liveness("absent", "never reached the collective")
    quiet = until - trace.end
    if trace.finished and trace.failure:
        return Liveness("unrecorded", "had stopped recording")
    if departure := _departure(member, group, until, connection_lost=connection_lost):
        return departure
    if is_starting(trace, until):
        return Liveness("starting", f"has not imported torch after {format_duration(max(quiet, 0))} of start-up")
    is_silent = quiet > MISSED_BEATS + upload_lag(trace)
    may_be_dead = not trace.finished and (is_silent or (connection_lost and quiet > -SECOND))
    if may_be_dead and (has_stopped_growing(trace) or is_gone(trace)):
        return Liveness("dead", "is dead (killed or crashed)", trace.end)
    if is_silent:
        return Liveness("silent", f"has been silent for {format_duration(quiet)} (frozen, dead, or its file is behind)")
    is_, has = ("was", "had") if is_over(trace) else ("is", "has")
    running = f"{is_} running but {has} not reached the collective"
    if trace.python_stalled > MISSED_BEATS:
        return Liveness("gil", f"{running}; it {has} held the GIL for {format_duration(trace.python_stalled)}")
    return Liveness("alive", running)


def last_call(member: Member, until: int) -> CallRecord | None:
    calls = np.flatnonzero(member.calls["issued_at"] <= until)
    return member.calls[calls[-1]] if len(calls) else None


def _sampled_stacks(trace: Trace, until: int) -> Iterator[tuple[int, Stack]]:
    """The main thread's stacks that were sampled by then, each with the last moment that it is known to have held."""
    info = trace.notes.info
    stays = list(info.get("stays", []))
    if where := info.get("where"):
        seen_at, frames = where
        stays.append((min(info.get("where_since", seen_at), seen_at), seen_at, frames))
    return ((min(last, until), stack) for first, last, stack in stays if first <= until)


def last_seen(member: Member, until: int, *, has_ended: bool = True) -> Owner | None:
    """A rank's last known line: from its main thread's stack, its last allocation or its last collective.

    A line outside torch is preferred to a later one inside it. `has_ended` says that the wait for it is over.
    """
    trace, owners, call = member.trace, owners_of(member.trace), last_call(member, until)
    sightings = [] if call is None else [(int(call["issued_at"]), member.owner(call))]
    # While a wait goes on, a rank's latest sample may be a little newer than the files of those that wait for it.
    stacks = _sampled_stacks(trace, until + 2 * SECOND * (not has_ended))
    sightings += [(time, owners.of_frames([Frame(*frame) for frame in stack])) for time, stack in stacks]
    for device in trace.devices:
        if (replay := trace.replay_at(device, until)) and len(blocks := replay.blocks(0, until)):
            newest = blocks[np.argsort(blocks["allocated_at"])[-1000:]][["allocated_at", "owner"]].tolist()
            sightings += [(time, owners[owner]) for time, owner in newest]
    known = [(time, owner) for time, owner in sightings if owner.site]
    ranking = [(owner.outside_torch, time) for time, owner in known]
    _, owner = known[ranking.index(max(ranking))] if known else (0, None)
    return owner
