"""One process's collective calls. A call is written again whenever more is known, and its latest row counts."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntFlag
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuviz.core import NEVER, record_type, select
from gpuviz.core.array_types import Indexes, Integers, Mask, Numbers, Record

from . import columns

CallRecord = Record[Literal["call"]]  # One collective call, or one send or receive.
Calls = NDArray[CallRecord]

_WIDE = ("id", "sequence", "bytes", "output_bytes", "stream", "issued_at", "started_at", "ended_at", "input", "output")
# `group`, `operation`, `dtype` and `error` are numbers of labels. Unknown is 0, or -1 for `peer` and `device`.
COLLECTIVE: np.dtype[CallRecord] = record_type(
    **dict.fromkeys(_WIDE, "<i8"),
    group="<u4", owner="<u4", peer="<i4", operation="<u2", dtype="<u2", error="<u2", device="i1", flags="u1",
)  # fmt: skip
NONE = np.zeros(0, COLLECTIVE)
_TYPES = {name: COLLECTIVE[name] for name in COLLECTIVE.names or ()}
Columns = dict[str, Integers]  # The same fields, each in an array of its own.


class Flag(IntFlag):
    ESTIMATED = 1
    ASYNC = 2
    CAPTURED = 4  # It was captured into a CUDA graph, so it did not run then.
    UNAWAITED = 8  # It is a gloo send or receive that the program has not yet waited for.
    LATE_GROUP = 16  # Its group is older than the recording, so ranks may number it differently.
    UNTIMED = 32  # It finished, but the imported file does not say when. Its times all equal `issued_at`.
    UNSIZED = 64  # Some of its sizes could not be read, so a size of 0 means unknown.
    REPLAY = 128  # It was launched as a part of a CUDA graph.


def has(rows: Calls | CallRecord, flags: Flag) -> Mask:
    return rows["flags"] & int(flags) != 0


def spans_a_graph(rows: Calls) -> Mask:
    """A mask of the replayed calls whose times are those of their whole graph, compute included."""
    return has(rows, Flag.REPLAY) & has(rows, Flag.ESTIMATED)


def in_flight(rows: Calls) -> Mask:
    """A mask of the calls that the rank is still waiting for."""
    return (rows["ended_at"] == 0) & ~has(rows, Flag.CAPTURED | Flag.UNAWAITED)


def unfinished(rows: Calls) -> Calls:
    return select(rows, (rows["ended_at"] == 0) & ~has(rows, Flag.CAPTURED))


def _last_places(ids: Numbers) -> Indexes | None:
    """Where each call's last row is, in order of issue. It is None if that is every row in turn."""
    if len(ids) < 2 or (ids[1:] > ids[:-1]).all():
        return None
    _, from_the_end = np.unique(ids[::-1], return_index=True)
    return len(ids) - 1 - from_the_end


def latest(rows: Calls) -> Calls:
    """The last row of each call, in order of issue."""
    return rows if (places := _last_places(rows["id"])) is None else rows.take(places)


def joined(parts: Sequence[Calls]) -> Calls:
    """Concatenate rows as bytes, which NumPy does much faster than it concatenates records."""
    whole = [part for part in parts if len(part)]
    return (
        whole[0]
        if len(whole) == 1
        else np.concatenate([part.view(np.uint8) for part in (NONE, *whole)]).view(COLLECTIVE)
    )


def from_journal(rows: list[list[Any]]) -> Calls:
    """Pick out the calls from the native tracker's journal, where they are mixed with notes."""
    last = {row[1]: row for row in rows if row[0] == "collectives"}  # Converting a row costs more than dropping one.
    return latest(np.array([tuple(row[1:]) for row in last.values()], COLLECTIVE))


def encode(rows: Calls) -> bytes:
    stored = {name: rows[name] for name in COLLECTIVE.names or ()}
    return columns.encode(stored | {name: np.diff(rows[name], prepend=0) for name in _WIDE})


def _decode_columns(part: bytes) -> Columns:
    stored = columns.decode(part)
    found, count = {}, len(stored["id"])
    for name, kind in _TYPES.items():
        column = stored[name].astype(kind, copy=False) if name in stored else np.zeros(count, kind)
        found[name] = np.add.accumulate(column) if name in _WIDE else column
    return found


def as_rows(calls: Columns) -> Calls:
    rows = np.zeros(len(calls["id"]), COLLECTIVE)
    for name, column in calls.items():
        rows[name] = column
    return rows


def decode(part: bytes) -> Calls:
    return as_rows(_decode_columns(part))


class Stored(NamedTuple):
    """A finished chunk's calls, still compressed."""

    start: int
    end: int
    calls: int
    unfinished: int
    encoded: bytes


class Collectives:
    """The calls read so far. Finished chunks stay compressed until a query needs them."""

    def __init__(self) -> None:
        self.version = 0
        self._stored: list[Stored] = []
        self._counted = self._last_counted = 0
        self._open: list[Calls] = [NONE]
        self._merged_at = self._new = 0  # The version at which `_open` was merged, and its calls that no chunk counts.
        self._question: object = None  # The latest arguments to `between`.
        self._answer = NONE
        self._checked_at, self._in_flight = 0, False  # The version at which `any_in_flight` was worked out.

    def add(self, rows: Calls) -> None:
        self._open.append(rows)
        self.version += 1

    def finish_chunk(self, summary: dict[str, int], encoded: bytes | None) -> None:
        """`encoded` is None if the chunk was trimmed. Its calls are then counted, but cannot be listed."""
        if encoded:
            self._stored.append(Stored(summary["start"], summary["end"], summary["new"], summary["open"], encoded))
        self._counted, self._last_counted = self._counted + summary["new"], summary["last"]
        self._open = [select(rows := self._open_rows(), rows["id"] > self._last_counted)]
        self.version += 1

    def _open_rows(self) -> Calls:
        if self._merged_at != self.version:
            self._open = [latest(joined(self._open))]
            self._merged_at, self._new = self.version, int(np.count_nonzero(self._open[0]["id"] > self._last_counted))
        return self._open[0]

    def frozen(self) -> Collectives:
        """A copy that stays as it is while this one grows."""
        self._open_rows()
        other = Collectives()
        vars(other).update(
            vars(self), _stored=self._stored.copy(), _open=self._open.copy(), _question=None, _answer=NONE
        )
        return other

    @property
    def count(self) -> int:
        self._open_rows()
        return self._counted + self._new

    @property
    def any_in_flight(self) -> bool:
        if self._checked_at != self.version:
            carried = [decode(stored.encoded) for stored in self._stored[-1:] if stored.unfinished]
            self._in_flight = bool(in_flight(latest(joined([*carried, self._open_rows()]))).any())
            self._checked_at = self.version
        return self._in_flight

    def between(self, start: int = 0, end: int = NEVER, most: int = NEVER) -> Calls:
        """The last `most` calls that overlap that span, in order of issue."""
        if self._question != (question := (self.version, start, end, most)):
            self._question, self._answer = question, self.read(start, end, most)
        return self._answer

    def read(self, start: int, end: int, most: int) -> Calls:
        """The same, but the answer is not kept for next time."""
        if not self._stored and not start and end == NEVER:
            return self._open_rows()[-most:]
        return as_rows(self.read_columns(start, end, most))

    def read_columns(self, start: int, end: int, most: int) -> Columns:
        """The same as columns, which are quicker to make from finished chunks. Do not change them."""
        rows, found = self._open_rows(), 0
        parts = [{name: rows[name] for name in _TYPES}]
        for stored in reversed(self._stored):  # The last chunk repeats every call that is still unfinished.
            reaches = stored.end >= start or (stored.unfinished and stored is self._stored[-1])
            if stored.start <= end and reaches and found < most:
                parts.append(_decode_columns(stored.encoded))
                found += stored.calls * (stored.end <= end)
        calls, *later = [part for part in parts[::-1] if len(part["id"])] or parts
        if later:
            calls = {name: np.concatenate([part[name] for part in (calls, *later)]) for name in _TYPES}
        if (places := _last_places(calls["id"])) is not None:
            calls = {name: column.take(places) for name, column in calls.items()}
        if start or end != NEVER:
            issued, ended = calls["issued_at"], calls["ended_at"]
            open_ended = (ended == 0) & (calls["flags"] & int(Flag.CAPTURED) == 0)
            wanted = (open_ended | (np.maximum(issued, ended) >= start)) & (issued <= end)
            calls = {name: column[wanted] for name, column in calls.items()}
        return {name: column[-most:] for name, column in calls.items()}
