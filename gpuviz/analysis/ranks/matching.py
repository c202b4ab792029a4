"""Matches each rank's calls with those of the other ranks, by process group and sequence number."""

from __future__ import annotations

import concurrent.futures
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from gpuviz.analysis.owners import Owner, owners_of
from gpuviz.cache import Cache
from gpuviz.core import NEVER, Rows, select
from gpuviz.session.collectives import Flag, has
from gpuviz.session.run import Run
from gpuviz.session.trace import Trace
from gpuviz.units import format_ranks

# No rank can finish one of these before every rank has started it, so they end at the same moment on all ranks.
SYNCHRONISING = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier")
MESSAGES = ("send", "recv")
MOST_CALLS, MOST_LIVE_CALLS = 1 << 24, 1 << 17  # For all ranks together.
_FEWEST_CALLS = 256  # For each rank.
_NO_DESCRIPTION = "undefined"  # What torch calls a group that was given none.


@dataclass
class Member:
    """One rank's calls."""

    trace: Trace
    calls: Rows

    def label(self, number: Any) -> str | None:
        return self.trace.notes.label(int(number))

    def labelled(self, calls: Rows, column: str, names: Sequence[str]) -> Rows:
        """A mask of the calls whose label in `column` is one of `names`."""
        return self.by_label(calls[column], lambda text: text in names, bool)

    def by_label(self, numbers: Rows, value_of: Callable[[str], Any], dtype: Any) -> Rows:
        """The value for each of these labels' texts. It is 0 for a number that names no label."""
        labels = [label for label in self.trace.notes.labels.values() if 0 <= label.number < 1 << 16]
        table = np.zeros(max((label.number for label in labels), default=0) + 2, dtype)
        for label in labels:
            table[label.number] = value_of(label.text)
        return table.take(numbers, mode="clip")

    def owner(self, call: Rows) -> Owner:
        return owners_of(self.trace)[int(call["owner"])]


@dataclass(eq=False)
class Group:
    """A process group's calls. Its tables have a row for each recorded rank and a column for each collective."""

    name: str
    members: Sequence[int]
    description: str | None
    backend: str | None
    matched: weakref.ref[MatchedCalls]  # It is weak, so that a run's calls are freed as soon as they are outdated.
    calls: dict[int, Rows] = field(default_factory=dict)  # By rank. Sends and receives are in `messages`.
    messages: dict[int, Rows] = field(default_factory=dict)
    synchronising: dict[int, Rows] = field(default_factory=dict)
    is_renumbered: bool = False

    @property
    def title(self) -> str:
        if self.description == "default_pg":
            return "the default group"
        return f"group {self.name} ({self.description or format_ranks(self.members, 3)})"

    @cached_property
    def ranks(self) -> list[int]:
        return sorted(self.calls)

    @cached_property
    def sequences(self) -> Rows:
        every = [calls["sequence"] for calls in self.calls.values()]
        first, last = min((int(s.min()) for s in every), default=0), max((int(s.max()) for s in every), default=-1)
        dense = last - first < 2 * max(map(len, every), default=1)
        return np.arange(first, last + 1) if dense else np.unique(np.concatenate(every))

    @cached_property
    def columns(self) -> dict[int, Rows | slice]:
        """For each rank, the columns of a table that its calls belong in."""

        def place(sequence: Rows) -> Rows | slice:
            first = int(np.searchsorted(self.sequences, sequence[0]))
            whole = slice(first, first + len(sequence))
            return whole if np.array_equal(self.sequences[whole], sequence) else self.sequences.searchsorted(sequence)

        return {rank: place(self.calls[rank]["sequence"]) for rank in self.ranks}

    def table(self, rows: Iterator[Rows], dtype: Any = np.int64) -> Rows:
        """Build a table from one array for each rank, with a value for each of its calls. Missing calls are 0."""
        table = np.zeros((len(self.ranks), len(self.sequences)), dtype)
        for row, rank, values in zip(table, self.ranks, rows, strict=True):
            row[self.columns[rank]] = values
        return table

    def column(self, name: str) -> Rows:
        return self.table(self.calls[rank][name] for rank in self.ranks)

    @cached_property
    def all_synchronising(self) -> Rows:
        """A mask of the columns in which every rank made a synchronising call."""
        return np.asarray(self.table((self.synchronising[rank] for rank in self.ranks), bool).all(axis=0))

    @cached_property
    def failed(self) -> Rows:
        """A mask of the columns in which some rank's call failed."""
        return np.asarray(self.table((self.calls[rank]["error"] != 0 for rank in self.ranks), bool).any(axis=0))

    def call(self, rank: int, sequence: int) -> Rows | None:
        if (calls := self.calls.get(rank)) is None:
            return None
        return calls[found[0]] if len(found := np.flatnonzero(calls["sequence"] == sequence)) else None

    def peer(self, call: Rows) -> int | None:
        return self.members[int(call["peer"])] if 0 <= call["peer"] < len(self.members) else None


class MatchedCalls:
    """Every rank's calls, sorted into process groups."""

    def __init__(self, run: Run, end: int = NEVER) -> None:
        self.run = run
        self.cache = Cache()
        most = max((MOST_LIVE_CALLS if run.live else MOST_CALLS) // max(len(run.traces), 1), _FEWEST_CALLS)

        def read(trace: Trace) -> Member:
            with trace.decoding():
                return Member(trace, trace.collectives.between(0, end, most))

        # Decompressing and copying release the GIL. No pool can be used once Python has begun to exit.
        if len(run.traces) > 16 and not run.live and threading.main_thread().is_alive():
            with concurrent.futures.ThreadPoolExecutor(4) as pool:
                members = list(pool.map(read, run.traces))
        else:
            members = list(map(read, run.traces))
        self.members = {member.trace.rank: member for member in members}
        self.complete = all(len(member.calls) < most for member in self.members.values())
        self._groups: dict[tuple[str, Sequence[int]], Group] = {}
        self._by_label: dict[tuple[int, int], Group] = {}
        self._by_rank: dict[int, list[Group]] = {}
        for rank, member in self.members.items():
            with member.trace.decoding():
                self._sort_into_groups(rank, member)
        self.groups = list(self._groups.values())
        for group in self.groups:
            self._renumber(group)
            for rank in group.calls.keys() | group.messages.keys():
                self._by_rank.setdefault(rank, []).append(group)

    def group_of(self, rank: int, call: Rows) -> Group:
        return self._by_label[rank, int(call["group"])]

    def groups_of(self, rank: int) -> list[Group]:
        """The groups in which a rank has made calls."""
        return self._by_rank.get(rank, [])

    def _sort_into_groups(self, rank: int, member: Member) -> None:
        calls, known = member.calls, member.trace.notes.groups
        labels = calls["group"]
        for label in labels[:1].tolist() if (labels == labels[:1]).all() else np.unique(labels).tolist():
            name = member.label(label) or "?"
            row = known.get(name)
            members, backend, description = (
                (row.members, row.backend, row.description) if row else ((rank,), None, None)
            )
            if (name, members) not in self._groups:
                description = None if description == _NO_DESCRIPTION else description or None
                self._groups[name, members] = Group(name, members, description, backend, weakref.ref(self))
            group = self._by_label[rank, label] = self._groups[name, members]
            mine = (labels == label) & ~has(calls, Flag.CAPTURED)
            is_message = member.labelled(calls, "operation", MESSAGES)
            for table, wanted in ((group.calls, mine & ~is_message), (group.messages, mine & is_message)):
                if wanted.any():
                    table[rank] = calls if wanted.all() else select(calls, wanted)
            if rank in group.calls:
                group.synchronising[rank] = member.labelled(group.calls[rank], "operation", SYNCHRONISING)

    def _renumber(self, group: Group) -> None:
        """Align the sequence numbers of a group that is older than the recording.

        They can differ between ranks, because gloo also counts sends and a profiler counts from when it was started.
        """
        if not any(has(calls[:1], Flag.LATE_GROUP).any() for calls in group.calls.values()):
            return
        first, *others = group.ranks
        reference, host = group.calls[first], self.members[first].trace.header.get("host")
        for rank in others:
            calls, header = group.calls[rank], self.members[rank].trace.header
            sample = select(calls, group.synchronising[rank] & (calls["ended_at"] > 0))[:32]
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
                group.calls[rank], group.is_renumbered = calls.copy(), True
                group.calls[rank]["sequence"] += shifts[votes.argmax()]


def matched_calls(run: Run, end: int = NEVER) -> MatchedCalls:
    """The matched calls up to `end`. For a very long run, only the latest ones are included."""
    latest = end == NEVER

    def for_current_calls() -> MatchedCalls:
        calls = [(trace.rank, trace.collectives, trace.collectives.version) for trace in run.traces]
        return run.cache.get((MatchedCalls, latest), lambda: MatchedCalls(run, end), inputs=(end, run.live, calls))

    # Checking every rank for new calls is itself slow, so it is done only when the run has grown.
    return run.cache.get((matched_calls, latest), for_current_calls, inputs=(end, run.version))
