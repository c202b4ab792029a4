"""Aligns the ranks' clocks, using collectives that end at the same moment on every rank."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gpuviz.core import NEVER
from gpuviz.session.file.collectives import Flag
from gpuviz.session.run import Run
from gpuviz.session.trace import Trace
from gpuviz.units import MILLISECOND

from .matching import CALL_TABLES, Group, MatchedCalls, matched_calls

_SAMPLES, _SETTLED_AFTER = 512, 32
_SAME_HOST_SLACK = 20 * MILLISECOND  # Ranks on one host share a clock, so a smaller offset is scheduling noise.
_ESTIMATE_SLACK = 250 * MILLISECOND


def _differences(group: Group, anchor: int) -> Iterator[tuple[int, int, int, int, bool]]:
    """For each rank, how much later than on the anchor the group's latest calls ended.

    Returns the number of usable calls, the three quartiles of the differences, and whether any time is estimated.
    """
    ends, flags = group.column("ended_at"), group.column("flags")
    usable = group.column("synchronising") & (ends > 0) & ~group.column("failed") & (flags & int(Flag.UNTIMED) == 0)
    # Some files may be behind the others, so the sample ends with the last call that all have.
    stop = 1 + int(np.append(-1, np.flatnonzero(usable.all(axis=0)))[-1]) or usable.shape[1]
    ends, flags, usable = (table[:, max(stop - _SAMPLES, 0) : stop] for table in (ends, flags, usable))
    row = group.ranks.index(anchor)
    estimated = (usable & (flags & int(Flag.ESTIMATED) != 0)).any(axis=1)
    usable = usable & usable[row]
    counts, differences = usable.sum(axis=1), np.sort(np.where(usable, ends - ends[row], NEVER), axis=1)
    quartiles = np.take_along_axis(differences, np.maximum(counts - 1, 0)[:, None] * [1, 2, 3] // 4, axis=1)
    return zip(counts.tolist(), *quartiles.T.tolist(), (estimated | estimated[row]).tolist(), strict=True)


def _align(matched: MatchedCalls, settled: dict[Trace, int]) -> dict[int, int]:
    members = matched.members
    ahead = {rank: settled[member.trace] for rank, member in members.items() if member.trace in settled}
    waiting = sorted((group for group in matched.groups if len(group.ranks) > 1), key=lambda group: group.ranks[0])
    while waiting and len(ahead) < len(members):
        group = next((group for group in waiting if not ahead.keys().isdisjoint(group.ranks)), waiting[0])
        waiting.remove(group)
        anchor = next((rank for rank in group.ranks if rank in ahead), group.ranks[0])
        ahead.setdefault(anchor, 0)
        if all(rank in ahead for rank in group.ranks):
            continue
        for rank, (count, low, middle, high, estimated) in zip(group.ranks, _differences(group, anchor), strict=True):
            if rank in ahead or not count:
                continue
            trace, slack = members[rank].trace, _ESTIMATE_SLACK if estimated else 0
            if trace.header.get("host") == members[anchor].trace.header.get("host"):
                slack = max(slack, _SAME_HOST_SLACK * (1 if count >= 8 else 25), 4 * (high - low))
            ahead[rank] = ahead[anchor] + (middle if abs(middle) > slack else 0)
            if count >= _SETTLED_AFTER:  # Freeze the offset, so that times already shown stay valid.
                settled[trace], settled[members[anchor].trace] = ahead[rank], ahead[anchor]
    by_host = {members[rank].trace.header.get("host"): offset for rank, offset in ahead.items()} | {None: 0}
    return {rank: ahead.get(rank, by_host.get(member.trace.header.get("host"), 0)) for rank, member in members.items()}


def offsets(run: Run) -> dict[int, int]:
    """For each rank, how far its clock is ahead of the run's clock, which is that of the lowest rank."""
    settled: dict[Trace, int] = run.cache.keep("settled clocks", dict)

    def compute() -> dict[int, int]:
        if len(run.traces) < 2 or all(trace in settled for trace in run.traces):
            return {trace.rank: settled.get(trace, 0) for trace in run.traces}
        matched = matched_calls(run)
        return matched.cache.get(offsets, lambda: _align(matched, settled), reads=CALL_TABLES)

    return run.cache.get(offsets, compute, reads=CALL_TABLES)


def run_start(run: Run) -> int:
    """When the first rank began, on the run's clock."""
    ahead = offsets(run)
    return min((trace.start - ahead[trace.rank] for trace in run.traces), default=0)
