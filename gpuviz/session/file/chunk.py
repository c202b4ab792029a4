"""A chunk: a stretch of a recording that begins with a checkpoint, and so can be replayed on its own."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpuviz.core import CHANGE, LEVEL, PINNED, Totals, survey
from gpuviz.core.array_types import Changes, Events, Levels

from . import columns, records
from .columns import MICROSECOND
from .mirror import Mirror
from .records import RecordFile


@dataclass
class Overview:
    """One device's totals and sampled levels in a finished chunk. It is enough to draw the chunk with no replay."""

    start: int
    end: int
    totals: Totals
    encoded_levels: bytes
    encoded_changes: bytes

    @cached_property
    def levels(self) -> Levels:
        return columns.decode_rows(self.encoded_levels, LEVEL)

    def changes(self) -> Changes:
        return columns.decode_rows(self.encoded_changes, CHANGE)

    def held_at(self, time: int) -> dict[int, int]:
        """Each owner's bytes at the last level that was sampled by `time`."""
        changes = self.changes()
        changes = changes[changes["sample"] < max(np.searchsorted(self.levels["time"], time, "right"), 1)]
        owners, index = np.unique(changes["owner"], return_inverse=True)
        sizes = np.bincount(index, changes["bytes"]).astype(np.int64)
        return dict(zip(owners[sizes > 0].tolist(), sizes[sizes > 0].tolist(), strict=True))


def pack_summary(meta: dict[str, Any], overviews: dict[int, Overview]) -> bytes:
    devices = [{"device": d, "start": o.start, "end": o.end, **o.totals._asdict()} for d, o in overviews.items()]
    parts = [part for each in overviews.values() for part in (each.encoded_levels, each.encoded_changes)]
    return records.pack(meta | {"devices": devices}, *parts)


def overviews_of(meta: dict[str, Any], parts: list[bytes]) -> dict[int, Overview]:
    """Each device's overview, from an unpacked summary."""
    return {
        entry["device"]: Overview(
            entry["start"],
            entry["end"],
            Totals(*(entry[name] for name in Totals._fields)),
            parts[2 * i],
            parts[2 * i + 1],
        )
        for i, entry in enumerate(meta["devices"])
    }


class Checkpoint(NamedTuple):
    device: int
    state: Events
    time: int


@dataclass(eq=False)
class Chunk:
    offset: int  # Where its first record is. It is 0 once the chunk's events have been trimmed away.
    end: int
    overviews: dict[int, Overview] | None = None  # None while the chunk is being written.
    spilled: Events | None = None  # Events that follow its records, and that only the native thread has written.
    readable_until: int | None = None  # If the chunk is damaged, the time of its last event before the damage.
    _mirror: Mirror = field(default_factory=Mirror)
    _starts: dict[int, int] = field(default_factory=dict)
    _replayed_to: int = 0
    _replayed_spill: bool = False

    def finish(self, meta: dict[str, Any], parts: list[bytes]) -> None:
        self.set_spilled(None)
        self.overviews = overviews_of(meta, parts)

    def set_spilled(self, events: Events | None) -> None:
        self.spilled = events
        if self._replayed_spill:
            self.unload()

    def unload(self) -> None:
        self._mirror, self._starts, self._replayed_to, self._replayed_spill = Mirror(), {}, 0, False

    def starts(self, file: RecordFile) -> dict[int, int]:
        """When each device's history in this chunk begins."""
        if self.overviews is not None:
            return {device: overview.start for device, overview in self.overviews.items()}
        self.replay(file)
        return self._starts

    @property
    def span(self) -> tuple[int, int] | None:
        overviews = (self.overviews or {}).values()
        return (min(o.start for o in overviews), max(o.end for o in overviews)) if overviews else None

    def contents(self, file: RecordFile) -> Iterator[Checkpoint | Events]:
        """Yield the chunk's checkpoints and batches of events, in the order in which they were written."""
        devices: set[int] = set()
        for content in self._read(file, self.offset, self.spilled, devices) if self.offset else ():
            devices.update([content.device] if isinstance(content, Checkpoint) else [])
            yield content

    def repeated_calls(self, file: RecordFile, at: int) -> bytes | None:
        """The batch of all the chunk's collective calls, still encoded. It is None if it was trimmed or is damaged."""
        if not self.offset:
            return None
        # The first release could give too high an offset, so the chunk is searched if no record is there.
        start = self.offset + at if file.record_at(self.offset + at, self.end) else self.offset
        batches = (records.unpack(r.payload) for r in file.records(start, self.end) if r.kind == records.COLLECTIVES)
        return next((parts[0] for meta, parts in batches if meta.get("repeated")), None)

    def replay(self, file: RecordFile) -> Mirror:
        """Replay whatever has been added since the last call."""
        spilled = None if self._replayed_spill else self.spilled
        for content in self._read(file, self._replayed_to or self.offset, spilled, self._mirror):
            if isinstance(content, Checkpoint):
                self._mirror.restore(*content)
                self._starts.setdefault(content.device, content.time)
            else:
                self._mirror.feed(content)
        self._replayed_to, self._replayed_spill = self.end, self.spilled is not None
        return self._mirror

    def _read(
        self, file: RecordFile, offset: int, spilled: Events | None, known: Container[int]
    ) -> Iterator[Checkpoint | Events]:
        for record in file.records(offset, self.end):
            if record.kind == records.CHECKPOINT:
                meta, (part, *_) = records.unpack(record.payload)
                yield Checkpoint(meta["device"], columns.decode_events(part, 1), meta["time"])
            elif record.kind == records.EVENTS:
                yield columns.decode_events(records.unpack(record.payload).parts[0], MICROSECOND)
        if spilled is not None:
            for device in survey(spilled).first_of:
                if device != PINNED and device not in known:
                    yield Checkpoint(device, spilled[:0], int(spilled["time"][0]) - 1)
            yield spilled.copy()
