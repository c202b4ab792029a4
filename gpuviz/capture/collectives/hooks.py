"""The controller's clients that tell users' functions of collectives and process groups."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from ...analysis.ranks.table import as_table, members_of
from ...core import Rows, select
from ...session.collectives import Flag, has, unpack_members
from ...session.notes import Row
from .. import clock
from ..hook_clients import Hook


@dataclass(frozen=True, slots=True)
class CollectiveEvent:
    """Fields mean what the columns of `session.collectives()` do."""

    rank: int
    device: str
    group: str
    group_size: int | None
    members: tuple[int, ...]
    sequence: int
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
        self._started = np.zeros(0, np.int64)  # calls that have been announced and will be written again
        self._last_ended = np.zeros(0, np.int64)

    def open(self) -> None:
        super().open()
        self._since = clock.now()

    def collectives(self, rows: Rows) -> None:
        rows = select(rows, (rows["issued_at"] >= self._since) & ~np.isin(rows["id"], self._last_ended))
        ended = (rows["ended_at"] > 0) | has(rows, Flag.CAPTURED)
        # A timeout can follow a call's end, and must not announce it again.
        self._last_ended = np.append(self._last_ended, rows["id"][ended])[-(1 << 14) :]
        if self._at_end:
            due = select(rows, ended)
        else:
            begun = ended | (rows["started_at"] > 0)
            due = select(rows, begun & ~np.isin(rows["id"], self._started))
            due["ended_at"] = due["error"] = 0
            self._started = np.setdiff1d(np.append(self._started, due["id"]), rows["id"][ended])
        self._post(lambda: self._as_dataclasses(due), len(due))

    def _as_dataclasses(self, calls: Rows) -> Iterable[CollectiveEvent]:
        members = {label: tuple(members_of(self._names, label)) for label in np.unique(calls["group"]).tolist()}
        rows = as_table(calls, self._names, self._owners, self._rank, 0).to_pylist()
        for row, label in zip(rows, calls["group"].tolist(), strict=True):
            yield CollectiveEvent(members=members[label], **row)


class ProcessGroupHook(Hook):
    cpu = False

    def notes(self, rows: list[Row]) -> None:
        super().notes(rows)
        changes = [row for row in rows if row[0] in ("groups", "destroyed")]
        self._post(lambda: map(self._as_dataclass, changes), len(changes))

    def _as_dataclass(self, row: Row) -> ProcessGroupEvent:
        members, backend, description, created_at = self._names.keyed["groups"][row[1]]
        action, time = ("created", created_at) if row[0] == "groups" else ("destroyed", row[2])
        return ProcessGroupEvent(action, time, self._rank, row[1], tuple(unpack_members(members)), backend, description)
