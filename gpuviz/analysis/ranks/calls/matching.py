"""Matches each rank's calls with those of the other ranks, by process group and sequence number."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuviz.analysis import progress
from gpuviz.core import NEVER, select
from gpuviz.core.array_types import Numbers
from gpuviz.session.cache import Cache, Lag
from gpuviz.session.file.collectives import CallRecord, Flag
from gpuviz.session.run import Run
from gpuviz.session.tables.versions import EVERYTHING, Table

from .communicators import communicators
from .digests import SYNCHRONISING, Member, digests
from .groups import CallsByRank, Group

MOST_CALLS, MOST_LIVE_CALLS = 1 << 24, 1 << 17  # For all ranks together.
_FEWEST_CALLS = 256  # For each rank.
SHARE_OF_ANALYSIS = 0.6  # Matching takes about this much of the time.
CALL_TABLES = Table.COLLECTIVES | Table.GROUPS | Table.ENDING  # Fewer calls are matched while a job runs.
# What explains a delay, such as a step or a garbage collection, comes before the call that it delays.
UNTIL_THE_NEXT_CALL = Lag(EVERYTHING)


class MatchedCalls:
    """Every rank's calls, sorted into process groups."""

    def __init__(self, run: Run, end: int = NEVER) -> None:
        self.run = run
        self.cache = Cache(run.versions)
        most = max((MOST_LIVE_CALLS if run.live else MOST_CALLS) // max(len(run.traces), 1), _FEWEST_CALLS)
        self.members = {t.rank: Member(t, end, most) for t in sorted(run.traces, key=lambda trace: trace.rank)}
        self.columns: dict[str, NDArray[Any]] = {}  # The digests of all calls, one rank after another.
        self.groups: list[Group] = []
        self._numbers: dict[tuple[str, Sequence[int]], int] = {}
        self._communicators = communicators(run)
        self._by_label: dict[tuple[int, int], Group] = {}
        self._by_rank: dict[int, list[Group]] = {}
        self._sort_into_groups(*self._gather(sum(min(trace.collectives.count, most) for trace in run.traces)))
        self.complete = all(member.count < most for member in self.members.values())
        for group in self.groups:
            self._renumber(group)
            for rank in {*group.calls, *group.messages}:
                self._by_rank.setdefault(rank, []).append(group)

    def group_of(self, rank: int, call: CallRecord) -> Group:
        return self._by_label.get((rank, int(call["group"]))) or self._by_label[rank, -1]

    def groups_of(self, rank: int) -> list[Group]:
        """The groups in which a rank has made calls."""
        return self._by_rank.get(rank, [])

    def _group_number(self, member: Member, label: int) -> int:
        rank, name = member.trace.rank, member.label(label)
        row = member.trace.notes.groups.get(name or "?")
        direct = self._communicators.get(name or "?")
        key = name or "?", known.members if (known := row or direct) else (rank,)
        if key not in self._numbers:
            self._numbers[key] = len(self.groups)
            backend = row.backend if row else "nccl" if direct else None
            self.groups.append(group := Group(*key, known.description if known else None, backend, self))
            group.is_communicator, group.is_partial = bool(direct), bool(direct and direct.is_partial)
        self._by_label[rank, label if name else -1] = self.groups[self._numbers[key]]
        return self._numbers[key]

    def _gather(self, expected: int) -> tuple[Numbers, dict[int, list[tuple[Member, int]]]]:
        """Fill `columns`. Returns each call's bucket, and each group's ranks with the places of their first calls.

        A group has one bucket for its collectives, and the next for its messages. Captured calls are in bucket 0.
        """
        members, users = list(self.members.values()), dict[int, list[tuple[Member, int]]]()
        filled = done = 0
        for digest in digests(members, expected // max(len(members), 1), is_live=self.run.live):
            firsts, numbers, start = {}, [], filled
            for member in digest.members:
                firsts[member], filled = filled, filled + member.count
            for member, label in digest.groups:
                with member.trace.decoding():
                    numbers.append(self._group_number(member, label))
                users.setdefault(numbers[-1], []).append((member, firsts[member]))
            bucket = (2 * np.array(numbers, np.int32) + 1).take(digest.group) + digest.is_message
            bucket *= digest.columns["flags"] & int(Flag.CAPTURED) == 0
            for name, part in (digest.columns | {"bucket": bucket}).items():
                if name not in self.columns:
                    self.columns[name] = np.empty(max(expected, filled), part.dtype)
                elif len(self.columns[name]) < filled:  # A damaged file can hold more calls than it counts.
                    self.columns[name] = np.resize(self.columns[name], 2 * filled)
                self.columns[name][start:filled] = part
            done += len(digest.members)
            progress.reached("matching collectives", SHARE_OF_ANALYSIS * done / len(members))
        return self.columns.pop("bucket", np.zeros(0, np.int32))[:filled], users

    def _sort_into_groups(self, buckets: Numbers, users: dict[int, list[tuple[Member, int]]]) -> None:
        if len(self.groups) == 1 and (buckets == 1).all():
            self.groups[0].calls = CallsByRank(range(len(buckets)), users[0])
            return
        count = 2 * len(self.groups) + 1
        order = np.argsort(buckets.astype(np.min_scalar_type(count)), kind="stable")  # Small numbers sort faster.
        ends = np.bincount(buckets, minlength=count).cumsum().tolist()
        for number, group in enumerate(self.groups):
            start, middle, end = ends[2 * number : 2 * number + 3]
            group.calls = CallsByRank(order[start:middle], users[number])
            group.messages = CallsByRank(order[middle:end], users[number])

    def _renumber(self, group: Group) -> None:
        """Align the sequence numbers of a group that is older than the recording.

        They can differ between ranks, because gloo also counts sends and a profiler counts from when it was started.
        """
        if not group.calls or not (group.values("flags")[group.starts] & int(Flag.LATE_GROUP)).any():
            return
        first, *others = group.ranks
        reference, host = group.calls[first], self.members[first].trace.header.get("host")
        for rank in others:
            calls, header = group.calls[rank], self.members[rank].trace.header
            synchronising = self.members[rank].labelled(calls, "operation", SYNCHRONISING)
            sample = select(calls, synchronising & (calls["ended_at"] > 0))[:32]
            on_gloo = "gloo" in (group.backend or "") and header.get("host") == host
            if not (len(calls) != len(reference) if header.get("imported") else on_gloo):
                continue
            # Two ranks' calls of one collective overlap in time, so choose the shift under which most pairs do.
            nearby = reference[:256]
            overlap = (sample["started_at"][:, None] <= nearby["ended_at"]) & (
                nearby["started_at"] <= sample["ended_at"][:, None]
            )
            shifts, votes = np.unique((nearby["sequence"] - sample["sequence"][:, None])[overlap], return_counts=True)
            if len(votes) and votes.max() > votes[shifts == 0].sum():
                group.calls.shift(rank, self.columns["sequence"], shifts[votes.argmax()])
                group.is_renumbered = True


def matched_calls(run: Run, end: int = NEVER) -> MatchedCalls:
    """The matched calls up to `end`. For a very long run, only the latest ones are included."""
    key = MatchedCalls, end == NEVER
    return run.cache.get(key, lambda: MatchedCalls(run, end), reads=CALL_TABLES, given=(end, run.follow))
