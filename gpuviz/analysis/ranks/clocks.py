"""Puts every rank on the lowest rank's clock, by the collectives that they leave together."""

from __future__ import annotations

import numpy as np

from ...core import Rows
from ...session.collectives import Flag, has
from ...session.run import Run
from ...session.trace import Trace
from ...units import MILLISECOND
from .meetings import Group, Meetings, meetings_of

_SAMPLES, _SETTLED_AFTER = 512, 32
_SAME_HOST_SLACK = 20 * MILLISECOND  # one host has one clock; less than this is the scheduler's doing
_ESTIMATE_SLACK = 250 * MILLISECOND


def _ends(group: Group, rank: int) -> tuple[Rows, Rows, bool]:
    calls = group.calls[rank][-_SAMPLES:]
    usable = group.synchronising[rank][-_SAMPLES:] & (calls["ended_at"] > 0) & (calls["error"] == 0)
    usable &= ~has(calls, Flag.UNTIMED)
    return calls["sequence"][usable], calls["ended_at"][usable], bool(has(calls, Flag.ESTIMATED)[usable].any())


def _align(meetings: Meetings, settled: dict[Trace, int]) -> dict[int, int]:
    members = meetings.members
    ahead = {rank: settled[member.trace] for rank, member in members.items() if member.trace in settled}
    waiting = sorted((group for group in meetings.groups if len(group.ranks) > 1), key=lambda group: group.ranks[0])
    while waiting:
        group = next((group for group in waiting if not ahead.keys().isdisjoint(group.ranks)), waiting[0])
        waiting.remove(group)
        anchor = next((rank for rank in group.ranks if rank in ahead), group.ranks[0])
        ahead.setdefault(anchor, 0)
        sequences, ends, estimated = _ends(group, anchor)
        for rank in (rank for rank in group.ranks if rank not in ahead):
            own_sequences, own_ends, own_estimated = _ends(group, rank)
            _, theirs, mine = np.intersect1d(sequences, own_sequences, return_indices=True)
            if not len(mine):
                continue
            differences = np.sort(own_ends[mine] - ends[theirs])
            low, middle, high = (int(differences[(len(mine) - 1) * share // 4]) for share in (1, 2, 3))
            trace, hosts = members[rank].trace, {members[r].trace.header.get("host") for r in (rank, anchor)}
            slack = _ESTIMATE_SLACK if estimated or own_estimated else 0
            if len(hosts) == 1:
                slack = max(slack, _SAME_HOST_SLACK * (1 if len(mine) >= 8 else 25), 4 * (high - low))
            ahead[rank] = ahead[anchor] + (middle if abs(middle) > slack else 0)
            if len(mine) >= _SETTLED_AFTER:  # from now on a time that the user has been given stays valid
                settled[trace], settled[members[anchor].trace] = ahead[rank], ahead[anchor]
    by_host = {members[rank].trace.header.get("host"): offset for rank, offset in ahead.items()} | {None: 0}
    return {rank: ahead.get(rank, by_host.get(member.trace.header.get("host"), 0)) for rank, member in members.items()}


def offsets(run: Run) -> dict[int, int]:
    """By rank, how far its clock is ahead of the run's."""
    known = run.derived.get("offsets")
    if known and known[0] is run.traces and (known[1] or not run.follow):
        return known[2]
    settled = run.derived.setdefault("settled clocks", {})
    if final := len(run.traces) < 2 or all(trace in settled for trace in run.traces):
        ahead = {trace.rank: settled.get(trace, 0) for trace in run.traces}
    elif (ahead := (meetings := meetings_of(run)).derived.get("offsets", {})) == {}:
        ahead = meetings.derived["offsets"] = _align(meetings, settled)
    run.derived["offsets"] = run.traces, final, ahead
    return ahead
