"""Works out each call's algorithm and bus bandwidth, as nccl-tests defines them, without the wait for other ranks."""

from __future__ import annotations

import functools

import numpy as np

from gpuviz.core.array_types import Durations, Floats, Mask, Sizes
from gpuviz.session.file.collectives import Calls, Flag, has

from .clocks import offsets
from .digests import MESSAGES, Member
from .matching import CALL_TABLES, Group, MatchedCalls

_SPREAD = ("all_gather", "reduce_scatter", "all_to_all", "gather", "scatter")
_WHOLE = ("broadcast", "reduce", *MESSAGES)


def bus_factor(operation: str | None, members: int) -> float:
    """The factor from algorithm bandwidth to bus bandwidth, which can be compared with the link's speed.

    It is 0 for an operation that nccl-tests does not define.
    """
    others = (members - 1) / max(members, 1)
    if operation == "all_reduce":
        return 2 * others
    return others if operation in _SPREAD else float(operation in _WHOLE)


def _sizes(member: Member, calls: Calls, members: int) -> Sizes:
    """The size of the whole array. In a gather or a scatter, only the root's call shows more than one rank's part."""
    given, got = calls["bytes"], calls["output_bytes"]
    part = np.where((given > 0) & ((given < got) | (got == 0)), given, got)
    in_parts = member.labelled(calls, "operation", ["gather", "scatter"])
    in_parts |= member.labelled(calls, "operation", ["all_gather"]) & (got == 0)
    return np.where(in_parts, part * members, np.maximum(given, got))


def _is_timed(member: Member, calls: Calls) -> Mask:
    return (calls["started_at"] > 0) & (calls["ended_at"] > 0) & (calls["error"] == 0) & ~has(calls, _guessed(member))


def _guessed(member: Member) -> Flag:
    """Whether a call's length is only estimated. A Flight Recorder dump estimates times, but measures lengths."""
    return Flag.UNTIMED | (Flag.ESTIMATED if member.trace.has_heartbeats else Flag(0))


def _collective_times(matched: MatchedCalls, group: Group) -> Durations:
    """For each of the group's columns, the time from the last rank's start to the end, or 0 if it is unknown."""
    if not 1 < len(group.members) == len(group.ranks):
        return np.zeros(len(group.sequences), np.int64)
    starts, ends, ahead = group.column("started_at"), group.column("ended_at"), offsets(matched.run)
    guessed = group.column("flags") & int(_guessed(matched.members[group.ranks[0]])) != 0
    timed = ((starts > 0) & (ends > 0) & ~guessed).all(axis=0) & ~group.failed
    clocks = np.array([ahead[rank] for rank in group.ranks])[:, None]
    whole = (ends - clocks).max(axis=0) - (starts - clocks).max(axis=0)
    # Where all ranks end together, the last to start has the shortest call, and no clocks need to be compared.
    return np.where(group.all_synchronising, (ends - starts).min(axis=0), whole) * timed


def _message_times(matched: MatchedCalls, group: Group, rank: int, calls: Calls) -> Durations:
    """The same for sends and receives, each of which is paired with its peer's call of the same number."""
    member, ahead, times = matched.members[rank], offsets(matched.run), np.zeros(len(calls), np.int64)
    keys = calls["sequence"] * 2 + member.labelled(calls, "operation", ["send"])
    # If recording began after the group was created, sends and receives may be numbered differently on each rank.
    usable = _is_timed(member, calls) & ~has(calls, Flag.LATE_GROUP) & (rank in group.members)
    for place in np.unique(calls["peer"][usable]).tolist():
        if not 0 <= place < len(group.members) or (peer := group.members[place]) not in group.messages:
            continue
        other, theirs = matched.members[peer], group.messages[peer]
        theirs = theirs[(theirs["peer"] == group.members.index(rank)) & _is_timed(other, theirs)]
        own = np.flatnonzero(usable & (calls["peer"] == place))
        answers = theirs["sequence"] * 2 + other.labelled(theirs, "operation", ["recv"])
        _, mine, found = np.intersect1d(keys[own], answers, return_indices=True)
        start, end = (
            np.maximum(calls[name][own[mine]] - ahead[rank], theirs[name][found] - ahead[peer])
            for name in ("started_at", "ended_at")
        )
        times[own[mine]] = end - start
    return times


def _speeds(member: Member, calls: Calls, members: int, times: Durations) -> Floats:
    sizes = _sizes(member, calls, members)
    # Coalesced calls run as one, and so share their times.
    apart = np.ones(len(calls), bool)
    apart[1:] = (
        (np.diff(calls["started_at"]) != 0) | (np.diff(calls["ended_at"]) != 0) | (np.diff(calls["operation"]) != 0)
    )
    batch = apart.cumsum() - 1
    factor = member.by_label(calls["operation"], lambda operation: bus_factor(operation, members))
    known = (times > 0) & (sizes > 0) & (factor > 0)
    algorithm = np.where(known, np.bincount(batch, sizes)[batch] * 1e9 / np.maximum(times, 1), np.nan)
    return np.stack([algorithm, algorithm * factor])


def bandwidths(matched: MatchedCalls, rank: int, calls: Calls) -> Floats:
    """Two rows, the algorithm and the bus bandwidth of these calls of a rank's, in bytes per second. Unknown is NaN."""
    member, found = matched.members[rank], np.full((2, len(calls)), np.nan)

    def fill(own: Calls, speeds: Floats) -> None:
        _, wanted, places = np.intersect1d(calls["id"], own["id"], return_indices=True)
        found[:, wanted] = speeds[:, places]

    for group in (each for each in matched.groups_of(rank) if not each.is_partial):
        if (own := group.calls.get(rank)) is not None:
            times = matched.cache.get(
                (bandwidths, group), functools.partial(_collective_times, matched, group), reads=CALL_TABLES
            )
            fill(own, _speeds(member, own, len(group.members), times[group.columns_of(rank)]))
        if (own := group.messages.get(rank)) is not None:
            fill(own, _speeds(member, own, len(group.members), _message_times(matched, group, rank, own)))
    return found
