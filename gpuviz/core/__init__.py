"""Typed NumPy wrappers for the C++ loops. Nothing here knows about torch or files."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import Any, NamedTuple

import _gpuviz_core
import numpy as np
from numpy.typing import NDArray

from .array_types import (
    BlockRecord,
    Blocks,
    ChangeRecord,
    Changes,
    EventRecord,
    Events,
    Indexes,
    Integers,
    LevelRecord,
    Levels,
    Mask,
    Numbers,
    Records,
    Scalar,
    Sizes,
    SpanRecord,
    Spans,
)


def record_type(**fields: str) -> np.dtype[Any]:
    """The dtype with these fields. Annotate the result with its scalar class."""
    return np.dtype(list(fields.items()))


EVENT: np.dtype[EventRecord] = record_type(
    time="<i8", address="<i8", requested="<i8", size="<i8", owner="<u4", origin="<u4", max_split_mib="<u4",
    device="i1", action="u1", divisions="u1", flags="u1",
)  # fmt: skip
BLOCK: np.dtype[BlockRecord] = record_type(
    address="<i8", size="<i8", requested="<i8", allocated_at="<i8", free_requested_at="<i8", freed_at="<i8",
    owner="<u4", origin="<u4",
)  # fmt: skip
SPAN: np.dtype[SpanRecord] = record_type(
    address="<i8", size="<i8", start="<i8", end="<i8", origin="<u4", expandable="<u4"
)
LEVEL: np.dtype[LevelRecord] = record_type(time="<i8", allocated="<i8", reserved="<i8")
CHANGE: np.dtype[ChangeRecord] = record_type(bytes="<i8", sample="<u4", owner="<u4")

STORED = ("time", "address", "requested", "size", "owner", "origin", "device", "action")
_DEVICE_SLOTS = 256

NEVER = 2**63 - 1
CPU, PINNED = -1, -2
EXPANDABLE = 1  # A bit in an event's flags.


class Action(IntEnum):
    ALLOC = 0
    FREE_REQUESTED = 1
    FREE_COMPLETED = 2
    SEGMENT_ALLOC = 3
    SEGMENT_FREE = 4
    SEGMENT_MAP = 5
    SEGMENT_UNMAP = 6
    SNAPSHOT = 7
    OOM = 8
    ANNOTATE = 9
    # The rest are gpuviz's own, and exist only in the tracker's ring.
    CUT = 64  # A snapshot was taken at this point.
    CHECK = 65  # The allocator's counters had these values at this point.
    STEP = 66  # An optimizer step ended.
    CALL = 67  # A model's call first allocated.
    CALL_AUTOCAST = 68  # Autocast was turned on inside that call.
    FETCH = 69  # A wait for a DataLoader ended.


class Totals(NamedTuple):
    """One device's totals over a span of time. `allocated` and `reserved` are the values at its end."""

    events: int
    allocated: int
    reserved: int
    peak_at: int
    peak_allocated: int
    peak_reserved: int

    def then(self, later: Totals) -> Totals:
        higher = later if later.peak_allocated > self.peak_allocated else self
        return later._replace(
            events=self.events + later.events,
            peak_at=higher.peak_at,
            peak_allocated=higher.peak_allocated,
            peak_reserved=max(self.peak_reserved, later.peak_reserved),
        )


def _bytes(rows: Records) -> NDArray[np.uint8]:
    return np.ascontiguousarray(rows).view(np.uint8)


def unsigned(address: int) -> int:
    """Addresses are held as signed 64-bit integers, so one of 2**63 or more is negative. This gives its true value."""
    return address % 2**64


def select(rows: NDArray[Scalar], mask: Mask) -> NDArray[Scalar]:
    """The same as `rows[mask]`, but several times faster, since that copies records field by field."""
    return rows.take(np.flatnonzero(mask))


class Replay:
    """Rebuilds the state of one device's allocator from its events. It is not thread-safe."""

    def __init__(self, device: int) -> None:
        self.device = device
        self._native = _gpuviz_core.Replay(device)

    @property
    def now(self) -> int:
        return self._native.now

    @property
    def live_blocks(self) -> int:
        return self._native.live_blocks

    @property
    def drifted_since(self) -> int | None:
        """If the totals no longer match the allocator's counters, the time when they last did."""
        return self._native.verified_at if self._native.drifted else None

    @property
    def totals(self) -> Totals:
        native = self._native
        peak_at, peak_allocated, peak_reserved = native.peak
        return Totals(native.events, native.allocated, native.reserved, peak_at, max(peak_allocated, 0), peak_reserved)

    def feed(self, events: Events) -> None:
        """Apply this device's rows, completing their time, size, requested and owner in place."""
        self._native.feed(events.view(np.uint8))

    def restore(self, state: Events, time: int) -> None:
        self._native.restore(_bytes(state), time)

    def checkpoint(self) -> Events:
        return self._native.checkpoint().view(EVENT)

    def forget_history(self, time: int) -> None:
        self._native = self._native.successor(time)

    def blocks(self, start: int = 0, end: int = NEVER, *, changing: bool = False) -> Blocks:
        """Blocks that were held, live or pending, at some moment from `start` to `end`.

        With `changing`, blocks that were live throughout are left out.
        """
        return self._native.blocks(start, end, changing).view(BLOCK)

    def tiles(self, segments: Spans, time: int) -> Blocks:
        """The blocks and holes of those segments, in address order. A hole has only an address and a size."""
        return self._native.tiles(_bytes(segments), time).view(BLOCK)

    def spans(self) -> Spans:
        return self._native.spans().view(SPAN)

    def levels(self) -> Levels:
        return self._native.levels().view(LEVEL)

    def sample(self, start: int, end: int, bins: int) -> Levels:
        return self._native.sample(start, end, bins).view(LEVEL)

    def changes(self, samples: Levels) -> Changes:
        """How each owner's live bytes change from one sample to the next."""
        return self._native.changes(_bytes(samples)).view(CHANGE)


class Survey(NamedTuple):
    first_of: dict[int, int]  # The index of each device's first event, not counting snapshots.
    notable: Indexes  # The indices of OOM, CUT and STEP events.


def survey(events: Events) -> Survey:
    found = _gpuviz_core.survey(_bytes(events)).view(np.int64)
    slots = np.flatnonzero(found[:_DEVICE_SLOTS] >= 0)
    return Survey(dict(zip(slots.astype(np.int8).tolist(), found[slots].tolist(), strict=True)), found[_DEVICE_SLOTS:])


def compact(events: Events, devices: Iterable[int]) -> Events:
    """Filter `events` in place, keeping only the allocator's own events on those devices."""
    wanted = np.zeros(_DEVICE_SLOTS, np.uint8)
    wanted[list(devices)] = 1
    return events[: _gpuviz_core.compact(events.view(np.uint8), wanted)]


def to_columns(events: Events, time_unit: int) -> dict[str, Integers]:
    """Events in their stored form: times and addresses as differences, and `size` as its excess over `requested`."""
    data, at, columns = _gpuviz_core.to_columns(_bytes(events), time_unit), 0, {}
    for name in STORED:
        columns[name] = data[at : (at := at + len(events) * EVENT[name].itemsize)].view(EVENT[name])
    return columns


def from_columns(columns: Mapping[str, Integers], time_unit: int) -> Events:
    """The reverse of `to_columns`. A missing column is read as zeros."""
    none = np.zeros(len(next(iter(columns.values()))), np.uint8)
    stored = [np.require(columns.get(name, none), EVENT[name], ["C", "A"]).view(np.uint8) for name in STORED]
    return _gpuviz_core.from_columns(stored, time_unit).view(EVENT)


def stack(changes: Changes, group_of_owner: Numbers, samples: int, kept: int) -> tuple[Numbers, Sizes]:
    """The `kept` largest groups (padded with -1), and their live bytes at each sample."""
    table = _gpuviz_core.stack(_bytes(changes), group_of_owner, samples, kept).view(np.int64).reshape(-1, kept)
    return table[0], table[1:]


def vet_pickle(data: bytes | bytearray) -> str:
    """The reason that this pickle exceeds the input limits, or an empty string if it is safe to load."""
    return _gpuviz_core.vet_pickle(np.frombuffer(data, np.uint8))


def vet_json(data: bytes | bytearray) -> str:
    return _gpuviz_core.vet_json(np.frombuffer(data, np.uint8))
