"""The hooks that call a user's function for each collective, and for each process group."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from gpuviz.analysis.report.tables.collectives import as_table, members_of
from gpuviz.capture import clock
from gpuviz.core import select
from gpuviz.session.file.collectives import Calls, Flag, has
from gpuviz.session.tables.communicators import COMMUNICATOR_PREFIX
from gpuviz.session.tables.group_rows import DestroyedRow, GroupRow
from gpuviz.session.tables.rows import Note, key_of

from .hook import Hook


@dataclass(frozen=True, slots=True)
class CollectiveEvent:
    """The fields match the columns of `session.collectives()`."""

    rank: int
    device: str
    group: str
    group_size: int | None
    members: tuple[int, ...]
    sequence: int | None
    operation: str
    dtype: str | None
    bytes: int
    output_bytes: int
    peer: int | None
    stream: int | None
    issued_at: int
    started_at: int | None
    ended_at: int | None
    estimated: bool
    captured: bool
    source: str
    error: str | None
    file: str | None
    line: int | None
    function: str | None
    module: str | None
    phase: str | None
    stack: str | None


@dataclass(frozen=True, slots=True)
class ProcessGroupEvent:
    action: str  # "created" or "destroyed"
    time: int
    rank: int
    group: str
    members: tuple[int, ...]
    backend: str
    description: str


class CollectiveHook(Hook):
    cpu = False

    def __init__(self, function: Callable[[CollectiveEvent], object], *, at_end: bool) -> None:
        super().__init__(function)
        self._at_end, self._since = at_end, 0
        self._started = np.zeros(0, np.int64)  # Calls whose start has been delivered, but that have not ended.
        self._last_ended = np.zeros(0, np.int64)

    def open(self) -> None:
        super().open()
        self._since = clock.now()

    def collectives(self, rows: Calls) -> None:
        rows = select(rows, (rows["issued_at"] >= self._since) & ~np.isin(rows["id"], self._last_ended))
        ended = (rows["ended_at"] > 0) | has(rows, Flag.CAPTURED)
        # A timeout can be reported after a call has ended, and must not deliver the call a second time.
        self._last_ended = np.append(self._last_ended, rows["id"][ended])[-(1 << 14) :]
        if self._at_end:
            due = select(rows, ended)
        else:
            begun = ended | (rows["started_at"] > 0)
            due = select(rows, begun & ~np.isin(rows["id"], self._started))
            due["ended_at"] = due["error"] = 0
            self._started = np.setdiff1d(np.append(self._started, due["id"]), rows["id"][ended])
        self._post(lambda: self._as_dataclasses(due), len(due))

    def _as_dataclasses(self, calls: Calls) -> Iterable[CollectiveEvent]:
        members = {label: tuple(members_of(self._names, label)) for label in np.unique(calls["group"]).tolist()}
        rows = as_table(calls, self._names, self._owners, self._rank, 0).to_pylist()
        for row, label in zip(rows, calls["group"].tolist(), strict=True):
            yield CollectiveEvent(members=members[label], **row)


class ProcessGroupHook(Hook):
    cpu = False

    def notes(self, notes: Sequence[Note]) -> None:
        super().notes(notes)
        changes = [note for note in notes if isinstance(note, GroupRow | DestroyedRow)]
        changes = [note for note in changes if not key_of(note).startswith(COMMUNICATOR_PREFIX)]
        self._post(lambda: map(self._as_dataclass, changes), len(changes))

    def _as_dataclass(self, change: GroupRow | DestroyedRow) -> ProcessGroupEvent:
        if isinstance(change, GroupRow):
            group, action, time = change, "created", change.created_at
        else:
            group, action, time = self._names.groups[change.group], "destroyed", change.time
        return ProcessGroupEvent(
            action, time, self._rank, group.name, tuple(group.members), group.backend or "", group.description or ""
        )
