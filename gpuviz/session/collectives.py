"""One process's collective calls. A call is written again whenever more is known, and its latest row counts."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntFlag
from typing import Any, NamedTuple

import numpy as np

from gpuviz.core import NEVER, Rows, select

from . import columns

_WIDE = ("id", "sequence", "bytes", "output_bytes", "stream", "issued_at", "started_at", "ended_at", "input", "output")
# `group`, `operation`, `dtype` and `error` are numbers of labels. Unknown is 0, or -1 for `peer` and `device`.
COLLECTIVE = np.dtype(
    [(name, "<i8") for name in _WIDE]
    + [("group", "<u4"), ("owner", "<u4"), ("peer", "<i4"), ("operation", "<u2"), ("dtype", "<u2"), ("error", "<u2")]
    + [("device", "i1"), ("flags", "u1")]
)
NONE = np.zeros(0, COLLECTIVE)


class Flag(IntFlag):
    ESTIMATED = 1
    ASYNC = 2
    CAPTURED = 4  # It was captured into a CUDA graph, so it did not run then.
    UNAWAITED = 8  # It is a gloo send or receive that the program has not yet waited for.
    LATE_GROUP = 16  # Its group is older than the recording, so ranks may number it differently.
    UNTIMED = 32  # It finished, but the imported file does not say when. Its times all equal `issued_at`.
    UNSIZED = 64  # The imported file does not give all its sizes, so a size of 0 is unknown.


def has(rows: Rows, flags: Flag) -> Rows:
    return rows["flags"] & int(flags) != 0


def in_flight(rows: Rows) -> Rows:
    """A mask of the calls that the rank is still waiting for."""
    return (rows["ended_at"] == 0) & ~has(rows, Flag.CAPTURED | Flag.UNAWAITED)


def unfinished(rows: Rows) -> Rows:
    return select(rows, (rows["ended_at"] == 0) & ~has(rows, Flag.CAPTURED))


def latest(rows: Rows) -> Rows:
    """The last row of each call, in order of issue."""
    if (np.diff(rows["id"]) > 0).all():
        return rows
    return rows.take(len(rows) - 1 - np.unique(rows["id"][::-1], return_index=True)[1])


def joined(parts: Sequence[Rows]) -> Rows:
    """Concatenate rows as bytes, which NumPy does much faster than it concatenates records."""
    whole = [part for part in parts if len(part)]
    return (
        whole[0]
        if len(whole) == 1
        else np.concatenate([part.view(np.uint8) for part in (NONE, *whole)]).view(COLLECTIVE)
    )


def from_journal(rows: list[list[Any]]) -> Rows:
    """Pick out the calls from the native tracker's journal, where they are mixed with notes."""
    return latest(np.array([tuple(row[1:]) for row in rows if row[0] == "collectives"], COLLECTIVE))


def encode(rows: Rows) -> bytes:
    stored = {name: rows[name] for name in COLLECTIVE.names or ()}
    return columns.encode(stored | {name: np.diff(rows[name], prepend=0) for name in _WIDE})


def decode(part: bytes) -> Rows:
    stored = columns.decode(part)
    rows = np.zeros(len(stored["id"]), COLLECTIVE)
    for name in stored.keys() & set(COLLECTIVE.names or ()):
        rows[name] = stored[name].cumsum() if name in _WIDE else stored[name]
    return rows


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
        self._open: list[Rows] = []
        self._latest_answer: tuple[object, Rows] = None, NONE
        self._waiting = 0, False

    def add(self, rows: Rows) -> None:
        self._open.append(rows)
        self.version += 1

    def finish_chunk(self, summary: dict[str, int], encoded: bytes | None) -> None:
        """`encoded` is None if the chunk was trimmed. Its calls are then counted, but cannot be listed."""
        if encoded:
            self._stored.append(Stored(summary["start"], summary["end"], summary["new"], summary["open"], encoded))
        self._counted, self._last_counted = self._counted + summary["new"], summary["last"]
        self._open = [select(rows := self._open_rows(), rows["id"] > self._last_counted)]
        self.version += 1

    def _open_rows(self) -> Rows:
        if len(self._open) != 1:
            self._open = [joined(self._open)]
        self._open[0] = latest(self._open[0])
        return self._open[0]

    @property
    def count(self) -> int:
        return self._counted + int(np.count_nonzero(self._open_rows()["id"] > self._last_counted))

    @property
    def any_in_flight(self) -> bool:
        if self._waiting[0] != self.version:
            carried = [decode(stored.encoded) for stored in self._stored[-1:] if stored.unfinished]
            self._waiting = self.version, bool(in_flight(latest(joined([*carried, self._open_rows()]))).any())
        return self._waiting[1]

    def between(self, start: int = 0, end: int = NEVER, most: int = NEVER) -> Rows:
        """The last `most` calls that overlap that span, in order of issue."""
        if self._latest_answer[0] != (question := (self.version, start, end, most)):
            chosen, found = [], 0
            for stored in reversed(self._stored):  # The last chunk repeats every call that is still unfinished.
                if (
                    stored.start <= end
                    and (stored.end >= start or (stored.unfinished and stored is self._stored[-1]))
                    and found < most
                ):
                    chosen.append(decode(stored.encoded))
                    found += stored.calls * (stored.end <= end)
            rows = latest(joined([*chosen[::-1], self._open_rows()]))
            if start or end != NEVER:
                open_ended = (rows["ended_at"] == 0) & ~has(rows, Flag.CAPTURED)
                reaches = open_ended | (np.maximum(rows["issued_at"], rows["ended_at"]) >= start)
                rows = select(rows, reaches & (rows["issued_at"] <= end))
            self._latest_answer = question, rows[-most:]
        return self._latest_answer[1]
