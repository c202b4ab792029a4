"""A process group's calls on all its ranks, by rank and as tables."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuviz.core.array_types import Indexes, Mask, Numbers, Scalar
from gpuviz.session.file.collectives import CallRecord, Calls, Flag

from . import group_names
from .digests import Member

_NO_DESCRIPTION = "undefined"  # What torch calls a group that was given none.


class CallsByRank(Mapping[int, Calls]):
    """Some of a job's calls. A rank's rows are read when they are first asked for."""

    def __init__(self, places: Indexes | range = range(0), users: Sequence[tuple[Member, int]] = ()) -> None:
        """`places` index the calls among all the job's.

        `users` has each rank that may have a call, and its first index.
        """
        self.places = places
        self.spans: dict[int, tuple[int, int]] = {}  # Each rank's part of `places`.
        self._users = {member.trace.rank: (member, first) for member, first in users} if len(places) else {}
        self._rows: dict[int, Calls] = {}
        starts = [first for _, first in self._users.values()]
        if starts and not isinstance(places, range):
            starts = np.searchsorted(places, starts).tolist()
        for rank, start, end in zip(self._users, starts, [*starts[1:], len(places)], strict=False):
            if start < end:
                self.spans[rank] = start, end

    def __getitem__(self, rank: int) -> Calls:
        if rank not in self._rows:
            (start, end), (member, first) = self.spans[rank], self._users[rank]
            is_all = end - start == member.count
            self._rows[rank] = member.calls if is_all else member.calls.take(np.subtract(self.places[start:end], first))
        return self._rows[rank]

    def __contains__(self, rank: object) -> bool:
        return rank in self.spans

    def __iter__(self) -> Iterator[int]:
        return iter(self.spans)

    def __len__(self) -> int:
        return len(self.spans)

    def shift(self, rank: int, sequences: Numbers, by: int) -> None:
        """Add to a rank's sequence numbers, in its rows and in the job's column of them."""
        self._rows[rank] = self[rank].copy()
        self._rows[rank]["sequence"] += by
        sequences[self.places[slice(*self.spans[rank])]] += by


class Group:
    """Its tables have a row for each recorded rank and a column for each collective."""

    def __init__(
        self, name: str, members: Sequence[int], description: str | None, backend: str | None, matched: Any
    ) -> None:
        self.name, self.members, self.backend = name, members, backend
        self.description = None if description == _NO_DESCRIPTION else description or None
        self.matched = weakref.ref(matched)  # It is weak, so that a run's calls are freed as soon as they are outdated.
        self.calls = self.messages = CallsByRank()  # Sends and receives are in `messages`, and in no table.
        self.is_renumbered = False
        self.is_communicator = self.is_partial = False  # For calls made straight to NCCL. See communicators.py.
        self._job_columns: dict[str, NDArray[Any]] = matched.columns

    @property
    def title(self) -> str:
        if self.is_communicator:
            return group_names.communicator_title(self.name, self.description, self.members)
        return group_names.title(self.name, self.description, self.members)

    @cached_property
    def ranks(self) -> list[int]:
        return list(self.calls)

    @cached_property
    def starts(self) -> Indexes:
        """Where each rank's calls begin in `values`."""
        return np.array([start for start, _ in self.calls.spans.values()], np.int64)

    def values(self, name: str) -> NDArray[Any]:
        """One column of the digests, for all the group's collectives, one rank after another. Do not change it."""
        column, places = self._job_columns[name], self.calls.places
        return column[: len(places)] if isinstance(places, range) else column.take(places)

    @cached_property
    def _layout(self) -> tuple[Numbers, Indexes | None]:
        """The sequence number of each column, and each call's cell. That is None if they fill the table in order."""
        every, counts = self.values("sequence"), [end - start for start, end in self.calls.spans.values()]
        if not counts:
            return every, None
        first, last, longest = int(every.min()), int(every.max()), max(counts)
        if last - first < 2 * longest:
            sequences = np.arange(first, last + 1)
            if len(every) == len(counts) * len(sequences) and (every.reshape(len(counts), -1) == sequences).all():
                return sequences, None
            cells = every - first
        else:
            sequences, cells = np.unique(every, return_inverse=True)
        cells += np.repeat(np.arange(len(counts)) * len(sequences), counts)
        return sequences, cells

    @property
    def sequences(self) -> Numbers:
        sequences, _ = self._layout
        return sequences

    def columns_of(self, rank: int) -> Indexes | slice:
        """The columns of a table that a rank's calls belong in."""
        sequences, cells = self._layout
        return slice(None) if cells is None else cells[slice(*self.calls.spans[rank])] % len(sequences)

    def table(self, values: NDArray[Scalar]) -> NDArray[Scalar]:
        """Lay out an array that is ordered like `values`. Missing calls are 0. The table may share its memory."""
        sequences, cells = self._layout
        if cells is not None:
            values, given = np.zeros(len(self.ranks) * len(sequences), values.dtype), values
            values[cells] = given
        return values.reshape(len(self.ranks), len(sequences))

    def column(self, name: str) -> NDArray[Any]:
        """A table of one column of the digests. Do not change it."""
        return self.table(self.values(name))

    @cached_property
    def all_synchronising(self) -> Mask:
        """A mask of the columns in which every rank made a synchronising call."""
        return np.asarray(self.column("synchronising").all(axis=0))

    @cached_property
    def failed(self) -> Mask:
        """A mask of the columns in which some rank's call failed."""
        return np.asarray(self.column("failed").any(axis=0))

    @cached_property
    def in_graphs(self) -> Mask:
        """A mask of the columns in which some rank has only the times of a whole CUDA graph."""
        both = int(Flag.REPLAY | Flag.ESTIMATED)
        return np.asarray((self.column("flags") & both == both).any(axis=0))

    def call(self, rank: int, sequence: int) -> CallRecord | None:
        if (calls := self.calls.get(rank)) is None:
            return None
        return calls[found[0]] if len(found := np.flatnonzero(calls["sequence"] == sequence)) else None

    def peer(self, call: CallRecord) -> int | None:
        return (
            self.members[int(call["peer"])] if 0 <= call["peer"] < len(self.members) and not self.is_partial else None
        )
