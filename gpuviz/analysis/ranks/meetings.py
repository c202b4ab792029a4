"""Matches each rank's calls with the others'. A meeting is one collective, as all of its members saw it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ...core import NEVER, Rows, select
from ...session.collectives import Flag, has, unpack_members
from ...session.run import Run
from ...session.trace import Trace
from ..owners import Owner, owners_of

# Nobody leaves these before everybody has come, so they end together.
SYNCHRONISING = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier")
MESSAGES = ("send", "recv")
MOST_CALLS, MOST_LIVE_CALLS = 1 << 24, 1 << 17  # of all ranks together
_FEWEST_CALLS = 256  # of each


@dataclass
class Member:
    """One rank's calls."""

    trace: Trace
    calls: Rows

    def label(self, number: Any) -> str | None:
        return self.trace.notes.value("labels", int(number))

    def labelled(self, calls: Rows, column: str, names: Sequence[str]) -> Rows:
        table = np.zeros(1 << 16, bool)
        table[[n for n, (text, *_) in self.trace.notes.keyed["labels"].items() if text in names]] = True
        return table.take(calls[column])

    def owner(self, call: Rows) -> Owner:
        return owners_of(self.trace)[int(call["owner"])]


@dataclass(eq=False)
class Group:
    """Tables have a row for each rank that left calls, and a column for each meeting; 0 is unknown."""

    name: str
    members: Sequence[int]
    description: str | None
    backend: str | None
    calls: dict[int, Rows] = field(default_factory=dict)  # by rank, without sends and receives
    messages: dict[int, Rows] = field(default_factory=dict)
    synchronising: dict[int, Rows] = field(default_factory=dict)

    @property
    def title(self) -> str:
        if self.description == "default_pg":
            return "the default group"
        return f"group {self.name}" + (f" ({self.description})" if self.description not in (None, "undefined") else "")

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
        """Where each rank's calls lie in a table."""

        def place(sequence: Rows) -> Rows | slice:
            first = int(np.searchsorted(self.sequences, sequence[0]))
            whole = slice(first, first + len(sequence))
            return whole if np.array_equal(self.sequences[whole], sequence) else self.sequences.searchsorted(sequence)

        return {rank: place(self.calls[rank]["sequence"]) for rank in self.ranks}

    def table(self, rows: Iterator[Rows], dtype: Any = np.int64) -> Rows:
        """From one value a call, for each of `ranks`."""
        table = np.zeros((len(self.ranks), len(self.sequences)), dtype)
        for row, rank, values in zip(table, self.ranks, rows, strict=True):
            row[self.columns[rank]] = values
        return table

    def column(self, name: str) -> Rows:
        return self.table(self.calls[rank][name] for rank in self.ranks)

    def call(self, rank: int, sequence: int) -> Rows | None:
        if (calls := self.calls.get(rank)) is None:
            return None
        return calls[found[0]] if len(found := np.flatnonzero(calls["sequence"] == sequence)) else None

    def peer(self, call: Rows) -> int | None:
        return self.members[int(call["peer"])] if 0 <= call["peer"] < len(self.members) else None


class Meetings:
    def __init__(self, run: Run, end: int = NEVER) -> None:
        self.run = run
        self.derived: dict[object, Any] = {}
        most = max((MOST_LIVE_CALLS if run.live else MOST_CALLS) // max(len(run.traces), 1), _FEWEST_CALLS)

        def read(trace: Trace) -> Member:
            with trace.decoding():
                return Member(trace, trace.collectives.between(0, end, most))

        with ThreadPoolExecutor(4) as pool:  # decompressing and copying release the GIL
            members = (pool.map if len(run.traces) > 16 and not run.live else map)(read, run.traces)
            self.members = {member.trace.rank: member for member in members}
        self.complete = all(len(member.calls) < most for member in self.members.values())
        self._groups: dict[tuple[str, Sequence[int]], Group] = {}
        self._by_label: dict[tuple[int, int], Group] = {}
        for rank, member in self.members.items():
            with member.trace.decoding():
                self._sort_into_groups(rank, member)
        self.groups = list(self._groups.values())
        for group in self.groups:
            self._renumber(group)

    def group_of(self, rank: int, call: Rows) -> Group:
        return self._by_label[rank, int(call["group"])]

    def _sort_into_groups(self, rank: int, member: Member) -> None:
        calls, known = member.calls, member.trace.notes.keyed["groups"]
        labels = calls["group"]
        for label in labels[:1].tolist() if (labels == labels[:1]).all() else np.unique(labels).tolist():
            name = member.label(label) or "?"
            packed, backend, description = known.get(name, [[rank], None, None])[:3]
            members = unpack_members(packed)
            group = self._groups.setdefault((name, members), Group(name, members, description, backend))
            self._by_label[rank, label] = group
            mine = (labels == label) & ~has(calls, Flag.CAPTURED)
            is_message = member.labelled(calls, "operation", MESSAGES)
            for table, wanted in ((group.calls, mine & ~is_message), (group.messages, mine & is_message)):
                if wanted.any():
                    table[rank] = calls if wanted.all() else select(calls, wanted)
            if rank in group.calls:
                group.synchronising[rank] = member.labelled(group.calls[rank], "operation", SYNCHRONISING)

    def _renumber(self, group: Group) -> None:
        """Ranks may number apart in a group that is older than the recording: gloo counts sends in its sequence,
        and a profiler counts from wherever it began.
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
            # The two halves of a meeting overlap in time. Take the shift for which most do.
            nearby = reference[:256]
            overlap = (sample["started_at"][:, None] <= nearby["ended_at"]) & (
                nearby["started_at"] <= sample["ended_at"][:, None]
            )
            shifts, votes = np.unique((nearby["sequence"] - sample["sequence"][:, None])[overlap], return_counts=True)
            if len(votes) and votes.max() > votes[shifts == 0].sum():
                group.calls[rank] = calls.copy()
                group.calls[rank]["sequence"] += shifts[votes.argmax()]


def meetings_of(run: Run, end: int = NEVER) -> Meetings:
    """The latest calls up to `end`: all of them, short of a very long run."""
    key = Meetings, end == NEVER
    checked, state, meetings = run.derived.get(key, (None, None, None))
    if checked != (end, run.version):
        now = end, run.live, [(trace.rank, trace.collectives, trace.collectives.version) for trace in run.traces]
        run.derived[key] = (end, run.version), now, meetings if now == state else Meetings(run, end)
    return run.derived[key][2]
