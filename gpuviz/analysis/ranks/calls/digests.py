"""Boils every rank's calls down to the few columns that are compared between ranks.

A job can have thousands of ranks or millions of calls. So ranks with few calls are worked on in batches, and a rank's
whole rows are dropped again, to be read only if something is asked about that rank.
"""

from __future__ import annotations

import concurrent.futures
import functools
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuviz.analysis.attribution.owners import Owner, owners_of
from gpuviz.core.array_types import Indexes, Mask, Numbers
from gpuviz.session.file.collectives import COLLECTIVE, NONE, CallRecord, Calls, Columns, as_rows, joined
from gpuviz.session.trace import Trace

# No rank can finish one of these before every rank has started it, so they end at the same moment on all ranks.
SYNCHRONISING = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier")
MESSAGES = ("send", "recv")
_ANY_SIZE = ("all_to_all", "barrier", "gather", "scatter")  # Ranks may give these different sizes.
_IS_SYNCHRONISING, _IS_MESSAGE, _HAS_ANY_SIZE, _IS_ALL_GATHER = 1, 2, 4, 8
_BATCH_CALLS = 1 << 13
_REUSED_BYTES = 1 << 24
_MOST_LABELS = 1 << 16


class Member:
    """One rank's calls, as they were when this was made."""

    def __init__(self, trace: Trace, end: int, most: int) -> None:
        self.trace = trace
        self.count = 0
        self.unsettled = NONE  # The calls that have failed or not ended.
        self._collectives, self._end, self._most = trace.collectives.frozen(), end, most

    def read(self) -> Calls:
        with self.trace.decoding():
            return self._collectives.read(0, self._end, self._most)

    def read_columns(self) -> Columns:
        with self.trace.decoding():
            return self._collectives.read_columns(0, self._end, self._most)

    @cached_property
    def calls(self) -> Calls:
        return self.read()

    def label(self, number: Any) -> str | None:
        return self.trace.notes.label(int(number))

    def label_texts(self) -> list[str]:
        """Each label's text, by its number. The first and the last are empty, for numbers that name no label."""
        labels = self.trace.notes.labels
        texts = [""] * (min(max(labels, default=0), _MOST_LABELS) + 2)
        for number, text in labels.values():
            if 0 < number < _MOST_LABELS:
                texts[number] = str(text)
        return texts

    def labelled(self, calls: Calls, column: str, names: Sequence[str]) -> Mask:
        """A mask of the calls whose label in `column` is one of `names`."""
        return self.by_label(calls[column], lambda text: text in names)

    def by_label(self, numbers: Numbers, value_of: Callable[[str], Any]) -> NDArray[Any]:
        return np.array([value_of(text) for text in self.label_texts()]).take(numbers, mode="clip")

    def owner(self, call: CallRecord) -> Owner:
        return owners_of(self.trace)[int(call["owner"])]


class Digest(NamedTuple):
    """The calls of a few ranks, one rank after another."""

    members: list[Member]
    columns: dict[str, NDArray[Any]]
    is_message: Mask
    group: Indexes  # A place in `groups`.
    groups: list[tuple[Member, int]]  # Each rank's groups, by their labels.


@functools.lru_cache(1 << 12)
def _code(text: str) -> int:
    """A hash of a label's text, since its number differs between ranks. The low bits say what kind of call it names."""
    kinds = _IS_SYNCHRONISING * (text in SYNCHRONISING) | _IS_MESSAGE * (text in MESSAGES)
    kinds |= _HAS_ANY_SIZE * (text in _ANY_SIZE) | _IS_ALL_GATHER * (text == "all_gather")
    return zlib.crc32(text.encode(errors="replace")) << 8 | kinds


def _read(members: list[Member]) -> tuple[Columns, list[int]]:
    """These ranks' calls, and how many each has."""
    if len(members) == 1:
        calls = members[0].read_columns()
        return calls, [len(calls["id"])]
    rows = joined(parts := [member.read() for member in members])
    return {name: rows[name] for name in COLLECTIVE.names or ()}, list(map(len, parts))


def _digest(members: list[Member]) -> Digest:
    (calls, counts), texts = _read(members), list[list[str]]()
    for member in members:
        with member.trace.decoding():
            texts.append(member.label_texts())
    sizes = np.array(list(map(len, texts)))
    firsts = sizes.cumsum() - sizes
    # The ranks' tables of labels are laid end to end, and each call's labels become places in the whole.
    first, last = (each[0] if len(members) == 1 else each.repeat(counts) for each in (firsts, sizes - 1))
    operation, dtype, group = (np.minimum(calls[name], last) + first for name in ("operation", "dtype", "group"))
    codes = np.array([_code(text) for own in texts for text in own])
    operation, kinds = codes.take(operation), codes.astype(np.uint8).take(operation)
    size = np.where(kinds & _IS_ALL_GATHER, calls["output_bytes"], calls["bytes"]) * (kinds & _HAS_ANY_SIZE == 0)
    columns = {
        name: np.ascontiguousarray(calls[name]) for name in ("sequence", "started_at", "ended_at", "owner", "flags")
    }
    columns |= {"failed": calls["error"] != 0, "synchronising": kinds & _IS_SYNCHRONISING != 0}
    # Ranks that agree on a call's operation, dtype and size have the same signature for it.
    columns["signature"] = (operation * 0x1F123BB5 + codes.take(dtype)) * 0x2545F491 + size * 2 | 1

    places = np.flatnonzero((columns["ended_at"] == 0) | columns["failed"])
    unsettled = as_rows({name: column[places] for name, column in calls.items()})
    ends = np.searchsorted(places, np.cumsum(counts)).tolist()
    for member, count, start, end in zip(members, counts, [0, *ends], ends, strict=False):
        member.count, member.unsettled = count, unsettled[start:end]

    is_used = np.bincount(group, minlength=len(codes)) > 0
    used = np.flatnonzero(is_used)
    users = np.searchsorted(firsts, used, "right") - 1
    groups = list(zip([members[user] for user in users.tolist()], (used - firsts[users]).tolist(), strict=True))
    return Digest(members, columns, kinds & _IS_MESSAGE != 0, (is_used.cumsum() - 1).take(group), groups)


def digests(members: list[Member], calls_each: int, *, is_live: bool) -> Iterator[Digest]:
    size = max(_BATCH_CALLS // max(calls_each, 1), 1)
    batches = [members[first : first + size] for first in range(0, len(members), size)]
    if not is_live and len(batches) > 1:
        # glibc gives freed megabytes back to the system, and then pays for each page again. It stops doing so for
        # blocks that are smaller than one that it has seen freed.
        np.empty(_REUSED_BYTES, np.uint8)
    # Decompressing and copying release the GIL. No pool can be used once Python has begun to exit.
    if not is_live and size == 1 and len(batches) > 16 and threading.main_thread().is_alive():
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            for first in range(0, len(batches), 32):  # This bounds how many digests wait to be taken.
                yield from pool.map(_digest, batches[first : first + 32])
    else:
        yield from map(_digest, batches)
