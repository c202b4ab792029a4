"""Each rank's collectives as spans of queueing, waiting and transferring, and what one meeting cost."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...core import Rows, select
from ...session.collectives import Flag, has
from .clocks import offsets
from .lateness import covered_by, lateness_of, merged
from .meetings import Group, Meetings

STATES = ("queued", "waiting for others", "transferring", "failed")
QUEUED, WAITING, TRANSFERRING, FAILED = range(4)


class Lane(NamedTuple):
    rank: int
    group: Group
    calls: Rows
    edges: Rows  # four a call, on the run's clock: issued, started, the last member started, ended
    is_message: Rows


def _last_arrivals(meetings: Meetings, group: Group, calls: Rows) -> Rows:
    """0 where somebody has not come."""
    arrivals = lateness_of(meetings).arrivals.get(group)
    if arrivals is None or not len(arrivals.sequences):
        return np.zeros(len(calls), np.int64)
    index = np.minimum(np.searchsorted(arrivals.sequences, calls["sequence"]), len(arrivals.sequences) - 1)
    return arrivals.last[index] * (arrivals.sequences[index] == calls["sequence"])


def lane(meetings: Meetings, rank: int, group: Group, start: int, end: int) -> Lane:
    member, ahead = meetings.members[rank], offsets(meetings.run)[rank]
    parts = []
    for table in (group.calls, group.messages):
        calls = table.get(rank, member.calls[:0])
        ended = np.where(calls["ended_at"] > 0, calls["ended_at"], member.trace.end) - ahead
        parts.append(select(calls, (calls["issued_at"] - ahead <= end) & (ended >= start)))
    calls, is_message = np.concatenate(parts), np.repeat([False, True], list(map(len, parts)))
    issued, in_flight = calls["issued_at"] - ahead, calls["ended_at"] == 0
    ended = np.maximum(np.where(in_flight, member.trace.end, calls["ended_at"]) - ahead, issued)
    started = np.where((calls["started_at"] > 0) & ~has(calls, Flag.UNAWAITED), calls["started_at"] - ahead, ended)
    last = _last_arrivals(meetings, group, calls) * ~is_message
    full = np.where(last > 0, last, np.where(in_flight | (calls["error"] > 0), ended, started))
    return Lane(
        rank, group, calls, np.stack([issued, started, np.clip(full, started, ended), ended], axis=1), is_message
    )


def spans(lane: Lane) -> tuple[Rows, Rows, Rows, Rows]:
    """Start, end, state and call of each span that has a length. Transfers come last, so that they lie on top."""
    starts, ends = lane.edges[:, :3].T.ravel(), lane.edges[:, 1:].T.ravel()
    state, call = np.repeat(np.arange(3), len(lane.calls)), np.tile(np.arange(len(lane.calls)), 3)
    failed = (lane.calls["error"] > 0)[call] & (state > QUEUED)
    shown = (ends > starts) | ((state == TRANSFERRING) & (lane.calls["ended_at"] > 0)[call])
    return starts[shown], ends[shown], np.where(failed, FAILED, state)[shown], call[shown]


def binned_spans(lane: Lane, start: int, end: int, bins: int) -> tuple[Rows, Rows, Rows, Rows]:
    """Start, end, state and share of runs of bins: each shows the state that fills most of it."""
    starts, ends, state, _ = spans(lane)
    edges = start + np.linspace(0, end - start, bins + 1).astype(np.int64)
    filled = np.array([np.diff(covered_by(edges, *merged(starts[state == s], ends[state == s]))) for s in range(4)])
    share = np.ceil(4 * np.minimum(filled.sum(axis=0) / np.maximum(np.diff(edges), 1), 1)) / 4
    top = np.where(filled[FAILED] > 0, FAILED, (filled * np.array([[0.5], [1], [1], [1]])).argmax(axis=0))
    firsts = np.flatnonzero(np.diff(top * 8 + share * 4, prepend=-1))
    drawn = share[firsts] > 0
    return edges[firsts][drawn], edges[np.append(firsts[1:], bins)][drawn], top[firsts][drawn], share[firsts][drawn]


def algorithm_bandwidth(calls: Rows, edges: Rows) -> Rows:
    """Bytes a second while transferring, as nccl-tests counts them; 0 where unknown."""
    moved, sound = edges[:, 3] - edges[:, 2], (calls["ended_at"] > 0) & (calls["error"] == 0)
    return np.maximum(calls["bytes"], calls["output_bytes"]) * 1e9 / np.maximum(moved, 1) * (sound & (moved > 0))


def bus_factor(operation: str | None, members: int) -> float:
    """From algorithm bandwidth to bus bandwidth, which can be compared with a link's."""
    others = (members - 1) / max(members, 1)
    if operation == "all_reduce":
        return 2 * others
    return others if operation in ("all_gather", "reduce_scatter", "all_to_all", "gather", "scatter") else 1
