"""Measures when each rank started each collective, and how much of any delay the rank caused itself."""

from __future__ import annotations

from bisect import bisect_left
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuviz.analysis.intervals import Intervals, covered_by, merged
from gpuviz.analysis.ranks.calls.clocks import offsets
from gpuviz.analysis.ranks.calls.matching import CALL_TABLES, UNTIL_THE_NEXT_CALL, Group, MatchedCalls
from gpuviz.analysis.ranks.calls.paths import parting
from gpuviz.core.array_types import Durations, Indexes, Mask, Numbers, Scalar, Times
from gpuviz.session.file.collectives import Calls, Flag, has, spans_a_graph
from gpuviz.units import MILLISECOND

from .outliers import NOTICEABLE, beyond_chance, suspects, tally

MESSAGE_WAITS = "sends and receives"
_NO_TIMES = np.zeros(0, np.int64)


def _spans(calls: Calls, ahead: int) -> Intervals:
    """When the calls that have ended began and ended, on the run's clock."""
    ran = (calls["started_at"] > 0) & (calls["ended_at"] > calls["started_at"])
    return Intervals(calls["started_at"][ran] - ahead, calls["ended_at"][ran] - ahead)


def _lower_median(table: Times) -> Times:
    middle = (len(table) - 1) // 2
    return np.partition(np.ascontiguousarray(table.T), middle, axis=1)[:, middle].copy()


def _only(table: NDArray[Scalar], columns: Mask) -> NDArray[Scalar]:
    """Keep the masked columns. If that is all of them, skip the copy, which is slow with a thousand ranks."""
    return table if columns.all() else table.compress(columns, axis=1)


def _on_time(times: Times) -> tuple[Times, Indexes | None]:
    """When a punctual rank started each call, and the rows of the ranks that set that standard, unless all do.

    It is the median rank's start. But if most ranks are slow, a few are often earlier, and then it is their median.
    """
    usual, rows, own = _lower_median(times), None, times
    middle = usual
    while len(own) > 2:
        counts = tally(middle - own)
        early = np.flatnonzero(beyond_chance([counts], [suspects(counts)]))
        if not 0 < len(early) < len(own):
            break
        rows, own = early if rows is None else rows[early], own[early]
        middle = _lower_median(own)
        usual = np.minimum(usual, middle)
    return usual, rows


class Arrivals:
    """When each rank started a group's collectives, on the run's clock. It covers those that every rank started.

    Calls that have only their CUDA graph's times are left out. A graph's start does not say when it reached a call.
    """

    def __init__(self, matched: MatchedCalls, group: Group) -> None:
        self.group, ahead = group, offsets(matched.run)
        self._ahead = np.array([ahead[rank] for rank in group.ranks])[:, None]
        started = group.column("started_at")
        self.whole = np.asarray(started.min(axis=0) > 0) & ~group.in_graphs  # A mask of the group's columns.
        self.sequences = group.sequences[self.whole]
        hosts = {matched.members[rank].trace.header.get("host") for rank in group.ranks}
        if len(hosts) > 1 or (group.values("flags") & int(Flag.ESTIMATED)).any():
            self.times = self._counted_back_from_the_end(_only(started, self.whole))
        else:
            self.times = _only(started, self.whole) - self._ahead
        self.first, self.last = self.times.min(axis=0), self.times.max(axis=0)

    def _counted_back_from_the_end(self, started: Times) -> Times:
        """Correct start times for clock drift, using the fact that a synchronising call ends on all ranks at once."""
        group, ends = self.group, _only(self.group.column("ended_at"), self.whole)
        times = started - ends
        unusable = ~(group.all_synchronising & ~group.failed)[self.whole] | (times.max(axis=0) >= 0)
        times += ends[0] - self._ahead[0]
        times[:, unusable] = started[:, unusable] - self._ahead
        return times

    @cached_property
    def _loose(self) -> tuple[Indexes, Times]:
        """The calls that a rank may leave before all arrive, such as broadcasts, and when each stopped waiting."""
        group = self.group
        columns = np.flatnonzero(~group.all_synchronising[self.whole])
        if not len(columns):
            return columns, self.times[:, :0]
        timed = group.values("ended_at") * (group.values("flags") & int(Flag.UNTIMED) == 0)
        ends, last = group.table(timed).take(np.flatnonzero(self.whole)[columns], axis=1), self.last[columns]
        return columns, np.where(ends > 0, np.minimum(ends - self._ahead, last), last)

    def issued(self, rank: int) -> Times:
        """When a rank's host issued each call, on its own clock."""
        issued = np.zeros(len(self.group.sequences), np.int64)
        issued[self.group.columns_of(rank)] = self.group.calls[rank]["issued_at"]
        return issued[self.whole]

    @cached_property
    def last_rank(self) -> Numbers:
        return np.array(self.group.ranks)[self.times.argmax(axis=0)]

    @cached_property
    def longest_wait(self) -> Durations:
        longest, (columns, until) = self.last - self.first, self._loose
        longest[columns] = (until - self.times[:, columns]).max(axis=0).clip(0)
        return longest

    @cached_property
    def all_stayed(self) -> Mask:
        """A mask of the calls that no rank left much before the last one came."""
        stayed, (columns, until) = np.ones(len(self.last), bool), self._loose
        stayed[columns] = until.min(axis=0) > self.last[columns] - MILLISECOND
        return stayed

    def waits(self, row: int, among: Mask | bool = True) -> Intervals:
        """When a rank waited for the others, in the masked calls."""
        until, (columns, left_at) = self.last.copy(), self._loose
        until[columns] = left_at[row]
        long = (until - self.times[row] >= MILLISECOND) & among
        return Intervals(self.times[row][long], until[long])


class LateStarts(NamedTuple):
    """The collectives of a group that some rank came late to. Tables have a row for each rank."""

    columns: Indexes  # Their places in the group's `Arrivals`.
    since: Times  # When the group's ranks had last met. Only what happened after that can have made one late.
    behind: Durations  # How far each rank would have been behind a punctual one, had none of them waited elsewhere.
    late: Durations  # The part of that for which a punctual rank really waited.
    yardsticks: Indexes | None  # The rows of the punctual ranks, if most are not.


class Lateness:
    def __init__(self, matched: MatchedCalls) -> None:
        self._matched = matched
        self.arrivals = {group: Arrivals(matched, group) for group in matched.groups if len(group.ranks) > 1}
        self._waits: dict[int, dict[object, Intervals]] = {}

    def waits_of(self, rank: int) -> dict[object, Intervals]:
        """The intervals in which a rank waited for others, by group. Sends and receives are under MESSAGE_WAITS."""
        if rank not in self._waits:
            found: dict[object, Intervals] = {}
            for group in self._matched.groups_of(rank):
                if group in self.arrivals and rank in group.calls:
                    found[group] = self.arrivals[group].waits(bisect_left(group.ranks, rank))
            if messages := [g.messages[rank] for g in self._matched.groups_of(rank) if rank in g.messages]:
                found[MESSAGE_WAITS] = _spans(np.concatenate(messages), offsets(self._matched.run)[rank])
            self._waits[rank] = found
        return self._waits[rank]

    def all_waits(self, rank: int, *, but: object = None) -> Intervals:
        parts = [spans for group, spans in self.waits_of(rank).items() if group is not but]
        if not (parts := [part for part in parts if len(part.starts)]):
            return Intervals(_NO_TIMES, _NO_TIMES)
        return merged(np.concatenate([part.starts for part in parts]), np.concatenate([part.ends for part in parts]))

    @cached_property
    def own(self) -> dict[Group, LateStarts]:
        """How late each rank came to each call through its own fault, compared with a punctual rank."""
        found = {}
        for group, arrivals in self.arrivals.items():
            # A group's first collective is skipped, since it shows only which process started first.
            columns = 1 + np.flatnonzero(arrivals.longest_wait[1:] >= NOTICEABLE // 4)
            if len(columns) and (parted := parting(self._matched, group)) and parted.shifted:
                columns = columns[arrivals.sequences[columns] < parted.sequence]
            if len(columns):
                since, times, unhindered = self._unhindered(arrivals, columns)
                usual, yardsticks = _on_time(unhindered)
                behind = np.maximum(unhindered - usual, 0)
                late = behind
                if unhindered is not times:
                    punctual, _ = _on_time(times)
                    late = np.clip(times - punctual, 0, behind)
                late = np.minimum(late, arrivals.longest_wait[columns])
                found[group] = LateStarts(columns, since, behind, late, yardsticks)
        return found

    def behind_the_first(self, group: Group, columns: Indexes) -> LateStarts:
        """The same for these columns, but compared with the earliest rank."""
        since, times, unhindered = self._unhindered(self.arrivals[group], columns)
        behind = unhindered - unhindered.min(axis=0)
        late = np.minimum(times - times.min(axis=0), self.arrivals[group].longest_wait[columns])
        return LateStarts(columns, since, behind, np.minimum(late, behind), None)

    def _unhindered(self, arrivals: Arrivals, columns: Indexes) -> tuple[Times, Times, Times]:
        """When the ranks had last met, when each started, and when it would have if it had not waited elsewhere."""
        group, times = arrivals.group, arrivals.times.take(columns, axis=1)
        met = np.maximum.accumulate(arrivals.last * (arrivals.all_stayed & ~self.overlapped(arrivals)))
        before = np.minimum(np.searchsorted(met, arrivals.first[columns], "right"), columns)
        since = np.append(0, met)[before]
        if len(self._matched.groups) == 1 and not group.messages:
            return since, times, times
        unhindered = times.copy()
        for row, rank in zip(unhindered, group.ranks, strict=True):
            if len((waits := self._hindrances(rank, group)).starts):
                covered = covered_by(np.append(row, since), *waits)
                row -= covered[: len(row)] - covered[len(row) :]
        return since, times, unhindered

    def _hindrances(self, rank: int, group: Group) -> Intervals:
        """When a rank may have been held up outside this group.

        With a member's file missing, a whole call counts. So does a whole CUDA graph that holds collectives.
        """
        waits, ahead = self.all_waits(rank, but=group), offsets(self._matched.run)[rank]
        for other in self._matched.groups_of(rank):
            if other is group or rank not in other.calls:
                continue
            if (lacks_a_rank := len(other.ranks) < len(other.members) or other.is_partial) or other.in_graphs.any():
                calls = other.calls[rank]
                starts, ends = _spans(calls if lacks_a_rank else calls[spans_a_graph(calls)], ahead)
                waits = merged(np.append(waits.starts, starts), np.append(waits.ends, ends))
        return waits

    def overlapped(self, arrivals: Arrivals) -> Mask:
        """A mask of the calls that no rank stops for: all but the last of a backward pass's, such as DDP's buckets."""
        group, rank = arrivals.group, arrivals.group.ranks[0]
        member = self._matched.members[rank]
        if not len(steps := member.trace.notes.steps.rows["time"]):
            return np.zeros(len(arrivals.sequences), bool)
        calls = group.calls[rank]
        overlapped = has(calls, Flag.ASYNC) | (not member.trace.has_heartbeats)
        _, firsts, owner = np.unique(calls["owner"], return_index=True, return_inverse=True)
        overlapped &= np.array([member.owner(call).phase == "backward" for call in calls[firsts]])[owner]
        step = np.searchsorted(steps, calls["issued_at"])
        followed = overlapped[1:] & (step[1:] == step[:-1]) & (calls["issued_at"][1:] <= steps[-1])
        by_column = np.zeros(len(group.sequences), bool)
        by_column[group.columns_of(rank)] = overlapped & np.append(followed, False)
        return by_column[arrivals.whole]


def lateness_of(matched: MatchedCalls) -> Lateness:
    return matched.cache.get(Lateness, lambda: Lateness(matched), reads=CALL_TABLES, lag=UNTIL_THE_NEXT_CALL)
