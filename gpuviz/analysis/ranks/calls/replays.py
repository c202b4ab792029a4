"""Finds the call in which a CUDA graph's replay is stuck. The recording says only that the whole graph is running."""

from __future__ import annotations

import functools

import numpy as np

from gpuviz.core import select
from gpuviz.session.file.collectives import CallRecord, Calls, spans_a_graph

from .digests import MESSAGES
from .matching import Group, MatchedCalls


def _reached(matched: MatchedCalls, group: Group) -> tuple[int, int]:
    """The last sequence number that all recorded members have started and agree on, and the last that any finished."""
    sequences, signatures = group.values("sequence"), group.column("signature")
    finished = int((sequences * ((group.values("ended_at") > 0) & ~group.values("failed"))).max())
    if any(rank in matched.members and rank not in group.calls for rank in group.members):
        return 0, finished
    started = np.maximum.reduceat(sequences * (group.values("started_at") > 0), group.starts)
    differ = ((signatures != np.bitwise_or.reduce(signatures, axis=0)) & (signatures != 0)).any(axis=0)
    return int(np.append(started, group.sequences[differ & (group.sequences > finished)] - 1).min()), finished


def _answer(matched: MatchedCalls, group: Group, rank: int, call: CallRecord) -> tuple[bool, bool]:
    """Whether the peer of a send or receive has started its own side, and whether it has finished that."""
    if (peer := group.peer(call)) is None or peer not in group.messages or rank not in group.members:
        return peer not in matched.members, False
    other = "recv" if matched.members[rank].label(call["operation"]) == "send" else "send"
    theirs = group.messages[peer]
    theirs = select(theirs, (theirs["sequence"] == call["sequence"]) & (theirs["peer"] == group.members.index(rank)))
    theirs = select(theirs, matched.members[peer].labelled(theirs, "operation", [other]))
    return bool(theirs["started_at"].any()), bool(theirs["ended_at"].any())


class StuckCalls:
    def __init__(self, matched: MatchedCalls) -> None:
        self._matched, self._reached = matched, functools.cache(_reached)

    def among(self, rank: int, calls: Calls) -> Calls:
        """A rank's unsettled calls, with only those of a running replay that it is likely to be waiting in.

        That is the first call that some other rank has not come to, or makes differently. If there is none, it is the
        first in each group that no rank has finished, or else the graph's first.
        """
        running = spans_a_graph(calls) & (calls["started_at"] > 0) & (calls["error"] == 0)
        if not len(places := np.flatnonzero(running)):
            return calls
        firsts: dict[Group, int] = {}
        for place in places.tolist():
            group = self._matched.group_of(rank, calls[place])
            is_answered, is_finished = self._progress(group, rank, calls[place])
            if not is_answered:
                firsts = {group: place}
                break
            if not is_finished:
                firsts.setdefault(group, place)
        running[list(firsts.values()) or places[:1]] = False
        return select(calls, ~running)

    def _progress(self, group: Group, rank: int, call: CallRecord) -> tuple[bool, bool]:
        if self._matched.members[rank].label(call["operation"]) in MESSAGES:
            return _answer(self._matched, group, rank, call)
        if group.is_renumbered:
            call = group.calls[rank][np.searchsorted(group.calls[rank]["id"], call["id"])]
        started, finished = self._reached(self._matched, group)
        return call["sequence"] <= started, call["sequence"] <= finished
