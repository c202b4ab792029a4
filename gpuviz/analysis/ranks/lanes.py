"""Splits each rank's collectives into the time spent queued, waiting for other ranks and transferring."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuviz.analysis.intervals import covered_by, merged
from gpuviz.analysis.ranks.calls.matching import CALL_TABLES
from gpuviz.core import NEVER, select
from gpuviz.core.array_types import Durations, Floats, Indexes, Mask, Numbers, Times
from gpuviz.session.file.collectives import Calls, Flag, has, spans_a_graph

from .calls.clocks import offsets
from .calls.matching import Group, MatchedCalls
from .hangs.waits import open_waits, wait_in
from .stragglers.lateness import lateness_of

STATES = ("queued", "waiting for others", "transferring", "failed", "in a CUDA graph")
QUEUED, WAITING, TRANSFERRING, FAILED, IN_A_GRAPH = range(5)
NO_SPANS = np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0)  # As from `binned_spans`.


class Lane(NamedTuple):
    rank: int
    group: Group
    calls: Calls
    is_message: Mask
    # Each call's times, on the run's clock.
    issued: Times
    started: Times
    all_started: Times  # When it had started on every rank.
    ended: Times
    awaited: Numbers  # The last rank to start each call, or -1 if that is this rank or is unknown.

    @property
    def edges(self) -> tuple[Times, Times, Times, Times]:
        return self.issued, self.started, self.all_started, self.ended

    def only(self, mask: Mask) -> Lane:
        issued, started, all_started, ended = (each[mask] for each in self.edges)
        calls, is_message = self.calls[mask], self.is_message[mask]
        return Lane(self.rank, self.group, calls, is_message, issued, started, all_started, ended, self.awaited[mask])


def _last_arrivals(matched: MatchedCalls, group: Group, calls: Calls) -> tuple[Times, Numbers]:
    """When the last rank started each of these calls, or 0 if some rank has not started it, and that rank."""
    arrivals = lateness_of(matched).arrivals.get(group)
    if arrivals is None or not len(arrivals.sequences):
        return np.zeros(len(calls), np.int64), np.full(len(calls), -1)
    index = np.minimum(np.searchsorted(arrivals.sequences, calls["sequence"]), len(arrivals.sequences) - 1)
    return arrivals.last[index] * (arrivals.sequences[index] == calls["sequence"]), arrivals.last_rank[index]


def lane(matched: MatchedCalls, rank: int, group: Group, start: int, end: int) -> Lane:
    """One rank's calls in one group that overlap the span."""
    member, ahead = matched.members[rank], offsets(matched.run)[rank]
    parts = []
    for table in (group.calls, group.messages):
        calls = table.get(rank, member.calls[:0])
        ended = np.where(calls["ended_at"] > 0, calls["ended_at"], member.trace.end) - ahead
        parts.append(select(calls, (calls["issued_at"] - ahead <= end) & (ended >= start)))
    calls, is_message = np.concatenate(parts), np.repeat([False, True], list(map(len, parts)))
    issued, in_flight = calls["issued_at"] - ahead, calls["ended_at"] == 0
    ended = np.maximum(np.where(in_flight, member.trace.end, calls["ended_at"]) - ahead, issued)
    started = np.where((calls["started_at"] > 0) & ~has(calls, Flag.UNAWAITED), calls["started_at"] - ahead, ended)
    last, last_rank = _last_arrivals(matched, group, calls)
    last = last * ~is_message
    awaited = np.where((last > started) & (last_rank != rank), last_rank, -1)
    full = np.where(last > 0, last, np.where(in_flight | (calls["error"] > 0), ended, started))
    return Lane(rank, group, calls, is_message, issued, started, np.clip(full, started, ended), ended, awaited)


def spans(lane: Lane) -> tuple[Times, Times, Numbers, Indexes]:
    """The start, end, state and call of each span to draw. Transfers come last, so that they are drawn on top."""
    starts = np.concatenate([lane.issued, lane.started, lane.all_started])
    ends = np.concatenate([lane.started, lane.all_started, lane.ended])
    state, call = np.repeat(np.arange(3), len(lane.calls)), np.tile(np.arange(len(lane.calls)), 3)
    failed = (lane.calls["error"] > 0)[call] & (state > QUEUED)
    shown = (ends > starts) | ((state == TRANSFERRING) & (lane.calls["ended_at"] > 0)[call])
    state = np.where(spans_a_graph(lane.calls)[call] & (state > QUEUED), IN_A_GRAPH, state)
    return starts[shown], ends[shown], np.where(failed, FAILED, state)[shown], call[shown]


def binned_spans(lane: Lane, start: int, end: int, bins: int) -> tuple[Times, Times, Numbers, Floats]:
    """The start, end, state and opacity of spans, for calls too many to draw. Each bin shows its main state."""
    starts, ends, state, _ = spans(lane)
    edges = start + np.linspace(0, end - start, bins + 1).astype(np.int64)
    by_state = (merged(starts[state == each], ends[state == each]) for each in range(len(STATES)))
    filled = np.array([np.diff(covered_by(edges, *own)) for own in by_state])
    share = np.ceil(4 * np.minimum(filled.sum(axis=0) / np.maximum(np.diff(edges), 1), 1)) / 4
    top = np.where(filled[FAILED] > 0, FAILED, (filled * np.array([[0.5], [1], [1], [1], [1]])).argmax(axis=0))
    firsts = np.flatnonzero(np.diff(top * 8 + share * 4, prepend=-1))
    drawn = share[firsts] > 0
    return edges[firsts][drawn], edges[np.append(firsts[1:], bins)][drawn], top[firsts][drawn], share[firsts][drawn]


def arrival_skew(matched: MatchedCalls, lane: Lane) -> tuple[Durations, Numbers]:
    """For each call, the time from the first rank's start to the last rank's, and that last rank.

    Both are -1 unless at least two ranks have started the call, at times of its own.
    """
    group = lane.group

    def by_collective() -> tuple[Durations, Numbers]:
        started = group.column("started_at")
        came = started > 0
        started = started - np.array([offsets(matched.run)[rank] for rank in group.ranks])[:, None]
        first, latest = started.min(axis=0, where=came, initial=NEVER), started.max(axis=0, where=came, initial=0)
        last_rank = np.array(group.ranks[::-1])[(came & (started == latest))[::-1].argmax(axis=0)]
        known = (came.sum(axis=0) > 1) & ~group.in_graphs
        return np.where(known, latest - first, -1), np.where(known, last_rank, -1)

    if not group.calls:
        return np.full(len(lane.calls), -1), np.full(len(lane.calls), -1)
    skew, last_rank = matched.cache.get((arrival_skew, group), by_collective, reads=CALL_TABLES)
    index = np.minimum(np.searchsorted(group.sequences, lane.calls["sequence"]), len(skew) - 1)
    return np.where(lane.is_message, -1, skew[index]), np.where(lane.is_message, -1, last_rank[index])


def absent_ranks(group: Group, sequence: int) -> set[int]:
    """The members that this collective is waiting for. They are the ones that a finding about it names."""
    matched = group.matched()
    if matched and (wait := wait_in(matched, group, sequence)):
        return wait.awaited
    return {rank for rank in group.members if group.call(rank, sequence) is None}


def every_lane(matched: MatchedCalls) -> list[tuple[int, Group]]:
    """Each rank and group that has a lane. A rank that a group is waiting for has one, even if it made no call."""
    lanes = [(rank, group) for group in matched.groups for rank in group.calls.keys() | group.messages.keys()]
    awaited = [(rank, wait.group) for wait in open_waits(matched) for rank in wait.absent & matched.members.keys()]
    return list(dict.fromkeys(lanes + awaited))
