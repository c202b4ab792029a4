"""Aligns the ranks' clocks, using collectives that end at the same moment on every rank."""

from __future__ import annotations

import numpy as np

from gpuviz.core import Rows
from gpuviz.session.collectives import Flag, has
from gpuviz.session.run import Run
from gpuviz.session.trace import Trace
from gpuviz.units import MILLISECOND

from .matching import Group, MatchedCalls, matched_calls

_SAMPLES, _SETTLED_AFTER = 512, 32
_SAME_HOST_SLACK = 20 * MILLISECOND  # Ranks on one host share a clock, so a smaller offset is scheduling noise.
_ESTIMATE_SLACK = 250 * MILLISECOND


def _ends(group: Group, rank: int) -> tuple[Rows, Rows, bool]:
    calls = group.calls[rank][-_SAMPLES:]
    usable = group.synchronising[rank][-_SAMPLES:] & (calls["ended_at"] > 0) & (calls["error"] == 0)
    usable &= ~has(calls, Flag.UNTIMED)
    return calls["sequence"][usable], calls["ended_at"][usable], bool(has(calls, Flag.ESTIMATED)[usable].any())


def _align(matched: MatchedCalls, settled: dict[Trace, int]) -> dict[int, int]:
    members = matched.members
    ahead = {rank: settled[member.trace] for rank, member in members.items() if member.trace in settled}
    waiting = sorted((group for group in matched.groups if len(group.ranks) > 1), key=lambda group: group.ranks[0])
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
            if len(mine) >= _SETTLED_AFTER:  # Freeze the offset, so that times already shown stay valid.
                settled[trace], settled[members[anchor].trace] = ahead[rank], ahead[anchor]
    by_host = {members[rank].trace.header.get("host"): offset for rank, offset in ahead.items()} | {None: 0}
    return {rank: ahead.get(rank, by_host.get(member.trace.header.get("host"), 0)) for rank, member in members.items()}


def offsets(run: Run) -> dict[int, int]:
    """For each rank, how far its clock is ahead of the run's clock, which is that of the lowest rank."""
    settled: dict[Trace, int] = run.cache.get("settled clocks", dict)

    def compute() -> dict[int, int]:
        if len(run.traces) < 2 or all(trace in settled for trace in run.traces):
            return {trace.rank: settled.get(trace, 0) for trace in run.traces}
        matched = matched_calls(run)
        return matched.cache.get(offsets, lambda: _align(matched, settled))

    return run.cache.get(offsets, compute, inputs=run.version)


def run_start(run: Run) -> int:
    """When the first rank began, on the run's clock."""
    ahead = offsets(run)
    return min((trace.start - ahead[trace.rank] for trace in run.traces), default=0)
