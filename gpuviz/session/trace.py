"""A trace: one process's recording, read from its file as far as it has been written."""

from __future__ import annotations

import contextlib
import json
import time
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpuviz.core import CPU, EVENT, NEVER, PINNED, Replay, Totals
from gpuviz.core.array_types import Events
from gpuviz.errors import GpuvizError
from gpuviz.session.file.collectives import Calls
from gpuviz.units import MIB, SECOND

from .cache import Cache
from .damage import Damage
from .file import collectives, records
from .file.chunk import Checkpoint, Chunk
from .file.collectives import Collectives
from .file.expansion import check_expansion
from .file.header import Header
from .file.malformed import decoding
from .file.records import LINK, Extent, Record, RecordFile
from .file.spills import Spills
from .file.trimming import summaries
from .tables.notes import Notes
from .tables.rows import KeyedNote, Note, Range, decode
from .tables.versions import Table

LOADED_CHUNKS = 6
CHECKED_AT_ONCE = 64 * MIB  # In a larger file, a chunk is checked for damage only when it is needed.
_RECENTLY = 10 * SECOND


@dataclass
class _Track:
    """One device's finished chunks."""

    totals: Totals
    starts: list[int] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)


class DeviceChunks(NamedTuple):
    starts: list[int]  # When each of the chunks starts.
    chunks: list[Chunk]


class Trace:
    def __init__(
        self, path: Path, name: str | None = None, extent: Extent | None = None, *, most_marks: int | None = None
    ) -> None:
        """For a recording that was unpacked or converted, `extent` says where it is and `name` what to call it."""
        self.path, self.name = path, name or str(path)
        self.rank = 0
        self._extent, self._most_marks = extent, most_marks
        self._open()

    def _open(self) -> None:
        file = RecordFile(self.path, self.name, self._extent)
        size = file.size()
        first = file.record_at(records.PREAMBLE.size, size)
        if first is None or first.kind != records.HEADER:
            raise GpuvizError(f"{self.name}: the header is cut off or damaged")
        check_expansion(file, self.name, size)
        self._file = file
        self.notes = Notes(self._most_marks)
        self.versions = self.notes.versions
        self.cache = Cache(self.versions)
        self.collectives = Collectives()
        self.calls_trimmed_until = 0  # Collectives from before this time may be missing.
        self.python_stalled = 0  # How long our thread had been waiting for the GIL at the last heartbeat.
        self.finished = False
        self._has_events = False  # Until an event or a checkpoint has been read, the last chunk needs no replay.
        self.failure: str | None = None
        self._tracks: dict[int, _Track] = {}
        self._loaded: list[Chunk] = []
        self._finished_chunks: list[Chunk] = []
        self._tail = Chunk(first.end, first.end)
        self._spills, self._searched_to = Spills(), 0
        with self.decoding():
            self.header: Header = records.unpack(first.payload).meta
            self.start = self.end = self.last_event = self._summarised_to = int(self.header["time"])
            self.damage = Damage(file, self.name, self.notes, self.start)
            for summary in summaries(file, file.latest_summary, size) or []:
                self._finish_chunk(summary, notes_read=False)
            if size <= CHECKED_AT_ONCE:
                self.damage.check_all()
            self._read_tail(size)
        self._size_read, self._refreshed_at = size, time.time_ns()
        self.heard_at = min(self.end, time.time_ns())  # When the file was last known to grow, on this machine's clock.

    def decoding(self, passing: Any = ()) -> contextlib.AbstractContextManager[None]:
        return decoding(self.name, passing)

    @property
    def own_rank(self) -> int | None:
        """The rank that its process group or launcher gave it. If it has none, the run numbers it after the ranks."""
        return self.notes.info.get("rank", self.header["rank"])

    @property
    def mode(self) -> str:
        mode, *_ = self.notes.info.get("mode") or [self.header["mode"]]
        return mode

    @property
    def left_out(self) -> dict[str, str]:
        """The names that were in GPUVIZ_OFF, each with what is lost."""
        found = self.notes.info.get("left_out")
        return found if isinstance(found, dict) else {}

    @property
    def misses_collectives(self) -> bool:
        return bool(self.notes.info.get("collectives_unseen"))

    @property
    def has_heartbeats(self) -> bool:
        """An imported file has none, so the time at which it ends says nothing about the process."""
        return not self.header.get("imported")

    @property
    def world_size(self) -> int:
        return max([self.header.get("world_size", 1), *(len(group.members) for group in self.notes.groups.values())])

    @property
    def has_unread_bytes(self) -> bool:
        with contextlib.suppress(GpuvizError):
            return self._file.size() > self._size_read
        return False

    @property
    def nameless_extent(self) -> Extent | None:
        """Where its bytes are, if `path` does not lead to them: it was unpacked, converted, moved or deleted."""
        return self._file.nameless_extent

    @property
    def was_replaced(self) -> bool:
        """Whether another recording now has this one's path."""
        with contextlib.suppress(OSError, GpuvizError), self.decoding():
            return not self._extent and not self._file.is_at_path and self._header_at_path() not in (None, self.header)
        return False

    def refresh(self) -> bool:
        """Read what is new. Returns whether there was anything."""
        with contextlib.suppress(OSError, GpuvizError):  # If the path is gone or unreadable, keep the open file.
            if not self._extent and not self._file.is_at_path and self._header_at_path() == self.header:
                self._open()  # It is a trimmed copy.
                return True
        before = self._tail.end
        with self.decoding():
            self._size_read = self._file.size()
            self._read_tail(self._size_read)
        if grew := self._tail.end != before:
            # After a long time with no refresh, what was read may itself be old.
            now = time.time_ns()
            self.heard_at = now if now - self._refreshed_at < _RECENTLY else min(self.end, now)
        self._refreshed_at = time.time_ns()
        return grew

    def _header_at_path(self) -> Header | None:
        other = RecordFile(self.path)
        first = other.record_at(records.PREAMBLE.size, other.size())
        return records.unpack(first.payload).meta if first else None

    def _read_tail(self, size: int) -> None:
        self._read_records(size)
        if self._spills.changed:
            self._tail.set_spilled(self._spills.unwritten())
            self.versions.touch(Table.EVENTS)

    def _read_records(self, size: int) -> None:
        while True:
            for record in self._file.records(self._tail.end, size):
                self._read(record)
            if size in (self._tail.end, self._searched_to):
                return None
            self._searched_to, damaged_at = size, self._tail.end
            if self._file.is_cut_off(damaged_at, size):  # It is still being written, or its writer was killed.
                return None
            later = None
            for later in self._file.records_after_damage(damaged_at + 1, size):
                if later.kind == records.SUMMARY:
                    break
            if later is None or later.kind != records.SUMMARY:
                return self.damage.note_tail(damaged_at, later, self.end)
            self._finish_chunk(later, notes_read=False, damaged_at=damaged_at)
            self._searched_to = 0

    def _read(self, record: Record) -> None:
        self.versions.touch(Table.CLOCK)
        if record.kind == records.SUMMARY:
            # A trimmed chunk's notes are only in its summary.
            return self._finish_chunk(record, notes_read=bool(records.link_of(record.payload).first_record))
        self._tail.end = record.end
        self.damage.clear_tail()
        if record.kind == records.NOTES:
            self.notes.apply(decode(records.unpack(record.payload).meta))
        elif record.kind == records.BEAT:
            beat, self.python_stalled = records.HEARTBEAT.unpack_from(record.payload)
            self.end = max(self.end, beat)
        elif record.kind == records.COLLECTIVES:
            meta, (part, *_) = records.unpack(record.payload)
            if not meta.get("repeated"):
                self._add_calls(collectives.decode(part))
        elif record.kind == records.SPILL:
            self._read_spill(record.payload)
        elif record.kind in (records.EVENTS, records.CHECKPOINT, records.STOP):
            meta = records.unpack(record.payload).meta
            self.end = max(self.end, meta["time"])
            if record.kind != records.STOP:
                self._has_events = True
                self.versions.touch(Table.EVENTS)
                self._note_event(meta["time"])
            if record.kind == records.STOP:
                self.finished, self.failure, self._spills = True, meta["failure"], Spills()
                self.versions.touch(Table.ENDING)
            self._spills.note_record(meta)
        return None

    def _read_spill(self, payload: bytes) -> None:
        position, count = records.PENDING.unpack_from(payload)
        journal = json.loads(b"[" + payload[records.PENDING.size + count * EVENT.itemsize : -1] + b"]")
        # Only keyed notes can be applied twice. The others will come again if Python recovers.
        self.notes.apply(note for note in decode(journal) if isinstance(note, KeyedNote))
        self._add_calls(collectives.from_journal(journal))
        if count:
            events = np.frombuffer(payload, EVENT, count, records.PENDING.size)
            # Recordings share one ring, so CPU events are skipped unless this one enabled them.
            self._spills.add(events, (events["device"] != CPU) | bool(self.notes.info.get("cpu")), position)
            self._note_event(int(events["time"][-1]))

    def _finish_chunk(self, summary: Record, *, notes_read: bool, damaged_at: int | None = None) -> None:
        """`damaged_at` is where reading stopped, if the summary was found by searching past damage."""
        meta, parts = records.unpack(summary.payload[LINK.size :])
        chunk, self._tail = self._tail, Chunk(summary.end, summary.end)
        self.damage.clear_tail()
        first_record = records.link_of(summary.payload).first_record
        # If the damage took an earlier summary, the records that were read belong to that lost chunk.
        chunk.offset = first_record if damaged_at is None or first_record == chunk.offset else 0
        chunk.end = summary.offset
        chunk.finish(meta, parts)
        self._finished_chunks.append(chunk)
        self.versions.touch(Table.EVENTS)
        self.versions.touch(Table.CLOCK)
        notes = decode(meta["notes"])
        if damaged_at is not None:  # Some of these have been read already, and only keyed ones can be applied twice.
            self.notes.apply(note for note in notes if isinstance(note, KeyedNote | Range) or self._is_later(note))
        elif not notes_read:
            self.notes.apply(notes)
        if calls := meta.get("collectives"):
            self.collectives.finish_chunk(calls, encoded := chunk.repeated_calls(self._file, calls["at"]))
            self.versions.touch(Table.COLLECTIVES)
            self.calls_trimmed_until = self.calls_trimmed_until if encoded else calls["end"]
            self._note_event(calls["end"])
        span = self._summarised_to, max([meta["time"], *(each.end for each in (chunk.overviews or {}).values())])
        if damaged_at is not None:
            self.damage.cut_short(chunk, damaged_at, *span)
        elif not notes_read and chunk.offset:
            self.damage.check_later(chunk, *span)
        self._summarised_to = meta["time"]
        self.end, self._spills = max(self.end, meta["time"]), Spills()  # The native thread spills again for each chunk.
        self._spills.note_record(meta)
        for device, overview in (chunk.overviews or {}).items():
            self._note_event(overview.end)
            track = self._tracks.get(device)
            if track is None:
                track = self._tracks[device] = _Track(overview.totals)
            else:
                track.totals = track.totals.then(overview.totals)
            track.starts.append(overview.start)
            track.chunks.append(chunk)
        self._keep_loaded(chunk)

    def _is_later(self, note: Note) -> bool:
        """Whether a note is about a time after everything that has been read."""
        return getattr(note, "time", 0) > self.end

    def _add_calls(self, rows: Calls) -> None:
        if len(rows):
            self.collectives.add(rows)
            self.versions.touch(Table.COLLECTIVES)
            self._note_event(int(max(rows["issued_at"].max(), rows["ended_at"].max())))

    def _note_event(self, time: int) -> None:
        self.last_event, self.end = max(self.last_event, time), max(self.end, time)

    def _keep_loaded(self, chunk: Chunk) -> None:
        self._loaded = [*(other for other in self._loaded if other is not chunk), chunk]
        if len(self._loaded) > LOADED_CHUNKS:
            self._loaded.pop(0).unload()

    def _tail_starts(self) -> dict[int, int]:
        if not (self._has_events or self._tail.spilled is not None):
            return {}
        with self.decoding():
            return self._tail.starts(self._file)

    def has_segments(self, device: int) -> bool:
        return self.notes.has_segments(device)

    def has(self, device: int) -> bool:
        return device in self._tracks or device in self._tail_starts()

    @property
    def devices(self) -> list[int]:
        """The GPUs in order, then the CPU. Pinned memory is stored like a device, but is not listed here."""
        found = (self._tracks.keys() | self._tail_starts().keys()) - {PINNED}
        return sorted(found, key=lambda device: (device < 0, device))

    def chunks(self, device: int) -> DeviceChunks:
        track = self._tracks.get(device)
        starts, chunks = (track.starts, track.chunks) if track else ([], [])
        tail_start = self._tail_starts().get(device)
        if tail_start is None:
            return DeviceChunks(starts, chunks)
        return DeviceChunks([*starts, tail_start], [*chunks, self._tail])

    def untrimmed_around(self, device: int, time: int) -> tuple[int, int]:
        """The span around `time` in which none of the device's events were trimmed. It is empty if those were."""
        starts, chunks = self.chunks(device)
        at = max(bisect_right(starts, time) - 1, 0)
        trimmed = [index for index, chunk in enumerate(chunks) if not chunk.offset]
        before, after = [i for i in trimmed if i <= at], [i for i in trimmed if i >= at]
        return [*starts, NEVER][before[-1] + 1] if before else 0, starts[after[0]] - 1 if after else NEVER - 1

    def all_chunks(self) -> list[Chunk]:
        return [*self._finished_chunks, self._tail]

    def contents(self, chunk: Chunk) -> Iterator[Checkpoint | Events]:
        self.damage.check(chunk)
        with self.decoding():
            yield from chunk.contents(self._file)

    def replay(self, chunk: Chunk, device: int, *, needed_until: int = NEVER) -> Replay | None:
        """Replay one device through a chunk. None if its events were trimmed, or are damaged before that time."""
        self.damage.check(chunk)
        if not chunk.offset or (chunk.readable_until is not None and chunk.readable_until < needed_until):
            return None
        if chunk is not self._tail:
            self._keep_loaded(chunk)
        with self.decoding():
            return chunk.replay(self._file).get(device)

    def replay_at(self, device: int, time: int) -> Replay | None:
        starts, chunks = self.chunks(device)
        chunk = chunks[max(bisect_right(starts, time) - 1, 0)] if chunks else None
        return self.replay(chunk, device, needed_until=time) if chunk else None

    def totals(self, device: int) -> Totals:
        track, tail = self._tracks.get(device), self.replay(self._tail, device)
        if track and tail:
            return track.totals.then(tail.totals)
        return track.totals if track else tail.totals if tail else Totals(0, 0, 0, self.start, 0, 0)
