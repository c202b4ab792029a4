"""Measures when each rank started each collective, and how much of any delay the rank caused itself."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from gpuviz.core import Rows
from gpuviz.session.collectives import Flag, has
from gpuviz.units import MILLISECOND

from .clocks import offsets
from .matching import Group, MatchedCalls

NOTICEABLE = 15 * MILLISECOND  # A busy host's scheduler can cause any shorter delay.
MESSAGE_WAITS = "sends and receives"


def merged(starts: Rows, ends: Rows) -> tuple[Rows, Rows]:
    """The union of intervals, in order."""
    order = np.argsort(starts, kind="stable")
    starts, reach = starts[order], np.maximum.accumulate(ends[order])
    begins = np.append(True, starts[1:] > reach[:-1])[: len(starts)]
    return starts[begins], reach[np.roll(begins, -1)]


def covered_by(times: Rows, starts: Rows, ends: Rows) -> Rows:
    """For each time, the length of the merged intervals that lies before it."""
    index = np.searchsorted(starts, times, "right")
    before = np.append(0, np.cumsum(ends - starts))[index]
    return before - np.maximum(np.append(0, ends)[index] - times, 0) * (index > 0)


def _lower_median(table: Rows) -> Rows:
    middle = (len(table) - 1) // 2
    return np.partition(np.ascontiguousarray(table.T), middle, axis=1)[:, middle].copy()


def _only(table: Rows, columns: Rows) -> Rows:
    """Keep the masked columns. If that is all of them, skip the copy, which is slow with a thousand ranks."""
    return table if columns.all() else table.compress(columns, axis=1)


class Arrivals:
    """When each rank started a group's collectives, on the run's clock. It covers those that every rank started."""

    def __init__(self, matched: MatchedCalls, group: Group) -> None:
        self.group = group
        ahead = np.array([offsets(matched.run)[rank] for rank in group.ranks])[:, None]
        started = group.column("started_at")
        whole = np.asarray((started > 0).all(axis=0))
        self.sequences = group.sequences[whole]
        self.times = _only(started, whole)
        self.times -= ahead
        hosts = {matched.members[rank].trace.header.get("host") for rank in group.ranks}
        if len(hosts) > 1 or any(has(calls, Flag.ESTIMATED).any() for calls in group.calls.values()):
            ends = _only(group.column("ended_at"), whole)
            ends -= ahead
            self._count_back_from_the_end(ends, whole)
        self.last = self.times.max(axis=0, initial=0)
        self.usual = _lower_median(self.times)

    def _count_back_from_the_end(self, ends: Rows, whole: Rows) -> None:
        """Correct start times for clock drift, using the fact that a synchronising call ends on all ranks at once."""
        group = self.group
        sound = (group.synchronising[rank] & (group.calls[rank]["error"] == 0) for rank in group.ranks)
        usable = _only(group.table(sound, bool), whole).all(axis=0) & (ends > self.times).all(axis=0)
        ends -= ends[0].copy()
        ends *= usable
        self.times -= ends

    def waits(self, row: int) -> tuple[Rows, Rows]:
        long = self.last - self.times[row] >= MILLISECOND
        return self.times[row][long], self.last[long]


class Lateness:
    def __init__(self, matched: MatchedCalls) -> None:
        self._matched = matched
        self.arrivals = {group: Arrivals(matched, group) for group in matched.groups if len(group.ranks) > 1}
        self._waits: dict[int, dict[object, tuple[Rows, Rows]]] = {}

    def waits_of(self, rank: int) -> dict[object, tuple[Rows, Rows]]:
        """The intervals in which a rank waited for others, by group. Sends and receives are under MESSAGE_WAITS."""
        if rank not in self._waits:
            found: dict[object, tuple[Rows, Rows]] = {}
            for group in self._groups_of.get(rank, []):
                if group in self.arrivals and rank in group.calls:
                    found[group] = self.arrivals[group].waits(int(np.searchsorted(self._rows[group], rank)))
            if messages := [g.messages[rank] for g in self._groups_of.get(rank, []) if rank in g.messages]:
                calls, ahead = np.concatenate(messages), offsets(self._matched.run)[rank]
                calls = calls[(calls["started_at"] > 0) & (calls["ended_at"] > calls["started_at"])]
                found[MESSAGE_WAITS] = calls["started_at"] - ahead, calls["ended_at"] - ahead
            self._waits[rank] = found
        return self._waits[rank]

    def all_waits(self, rank: int, *, but: object = None) -> tuple[Rows, Rows]:
        parts = [spans for group, spans in self.waits_of(rank).items() if group is not but]
        starts, ends = (np.concatenate([np.zeros(0, np.int64), *(part[side] for part in parts)]) for side in (0, 1))
        return merged(starts, ends)

    @cached_property
    def _rows(self) -> dict[Group, Rows]:
        return {group: np.array(group.ranks) for group in self.arrivals}

    @cached_property
    def _groups_of(self) -> dict[int, list[Group]]:
        found: dict[int, list[Group]] = {}
        for group in self._matched.groups:
            for rank in group.calls.keys() | group.messages.keys():
                found.setdefault(rank, []).append(group)
        return found

    @cached_property
    def own(self) -> dict[Group, Rows]:
        """How long after the median rank each rank started each call, less the time that it waited in other groups."""
        return {group: self._own(arrivals) for group, arrivals in self.arrivals.items()}

    def _own(self, arrivals: Arrivals) -> Rows:
        group, late = arrivals.group, np.maximum(arrivals.times - arrivals.usual, 0)
        doubtful = np.flatnonzero(arrivals.last - arrivals.usual >= NOTICEABLE // 4)
        if not len(doubtful) or (len(self._matched.groups) == 1 and not group.messages):
            return late
        # Only the waits since this group's previous collective can have delayed this one.
        together = np.maximum.accumulate(arrivals.last)
        since = np.append(0, together)[np.searchsorted(together, arrivals.usual[doubtful], "left")]
        unhindered = arrivals.times[:, doubtful]
        for row, rank in zip(unhindered, group.ranks, strict=True):
            waits = self.all_waits(rank, but=group)
            row -= covered_by(row, *waits) - covered_by(since, *waits)
        late[:, doubtful] = np.clip(unhindered - _lower_median(unhindered), 0, late[:, doubtful])
        return late


def lateness_of(matched: MatchedCalls) -> Lateness:
    return matched.cache.get(Lateness, lambda: Lateness(matched))
