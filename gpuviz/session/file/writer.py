"""Appends a process's recording to one .gpuviz file, a chunk at a time."""

from __future__ import annotations

import contextlib
import os
import shutil
import struct
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from gpuviz.core import Replay, survey
from gpuviz.core.array_types import Events, Levels
from gpuviz.errors import GpuvizError, Unwritable
from gpuviz.session.tables.facts import InfoRow
from gpuviz.session.tables.rows import Note, Oom, encode

from . import collectives, columns, records
from .chunk import Overview, pack_summary
from .collectives import Calls
from .columns import MICROSECOND
from .descriptors import Descriptor
from .header import Header
from .mirror import Mirror
from .trimming import write_trimmed

CHUNK_EVENTS = 1 << 17
CHUNK_RECORDS = 2000  # This bounds what a reader must scan in the unfinished last chunk of a slow job.
CHUNK_CALLS = CHUNK_NOTES = 1 << 15
OVERVIEW_BINS = 64
_FINEST_BIN = 100 * MICROSECOND


def _create(path: Path) -> Descriptor:
    return Descriptor(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_EXCL)


def _overview_levels(replay: Replay, start: int) -> Levels:
    """A notebook's work is a few short bursts, so the bins are made finer until enough of them hold something."""
    bins = OVERVIEW_BINS
    while len(levels := replay.sample(start, replay.now, bins)) < min(OVERVIEW_BINS, replay.totals.events) // 2:
        if (bins := 4 * bins) > min((replay.now - start) // _FINEST_BIN, 1 << 30):
            break
    return levels


class Writer:
    def __init__(self, path: Path, header: Header, *, overwrite: bool = False, max_disk: int | None = None) -> None:
        self.path = path
        self.start = header["time"]
        self._max_disk = max_disk
        self._mirror = Mirror()
        self._starts: dict[int, int] = {}
        self._chunk_notes: list[Note] = []
        self._chunk_calls: list[Calls] = []
        self._last_call = 0
        self._chunk_records = self._latest_summary = self._end = 0
        self._to_repeat = 0  # The bytes of notes and calls that will be written again when the chunk ends.
        # These tell a reader which spilled events have been replaced (spills.py).
        self.position = self._still_to_write = 0
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if overwrite:
                path.unlink(missing_ok=True)  # It is not truncated, since a reader may still have it open.
            self.file = _create(path)
        except OSError as error:
            if isinstance(error, FileExistsError) and path.exists():
                raise GpuvizError(f"{path}: already exists; choose another path or ask to overwrite it") from None
            raise Unwritable(f"{path}: {error.strerror}") from None
        try:
            preamble = records.PREAMBLE.pack(records.MAGIC, records.VERSION, 0)
            self._write(preamble + records.frame(records.HEADER, records.pack(header)))
        except OSError as error:
            self.abandon()
            path.unlink(missing_ok=True)
            raise Unwritable(f"{path}: {error.strerror}") from None
        self._chunk_start = self._end

    def checkpoint(self, device: int, state: Events, time: int) -> None:
        """Write a device's whole state. That is needed before its first event, and after events were lost."""
        self._mirror.restore(device, state, time)
        self._write_checkpoint(device, state)

    def events(self, events: Events) -> None:
        """Write one batch of events, for devices that have a checkpoint. Replay fills in their sizes in place."""
        if not len(events):
            return
        self._mirror.feed(events)
        meta = {**self._progress, "time": max(replay.now for replay in self._mirror.values())}
        self._append(records.EVENTS, records.pack(meta, columns.encode_events(events, MICROSECOND)))
        fields = ["time", "device", "requested", "address", "owner", "origin"]
        self.notes([Oom(*oom) for oom in events.take(survey(events).notable)[fields].tolist()])

    def stream(self, events: Events, tidy: Callable[[int], None] | None = None) -> None:
        """Write any number of events. `tidy`, if given, is called to end each chunk that they fill."""
        while len(events):
            part, events = np.split(events, [max(self.space, 1)])
            self._still_to_write = len(events)
            self.events(part)
            if self.space <= 0:
                (tidy or self.end_chunk_if_full)(int(part["time"][-1]))

    def notes(self, notes: Sequence[Note]) -> None:
        if notes:
            self._append(records.NOTES, payload := records.pack(encode(notes)))
            self._to_repeat += len(payload)
            self._chunk_notes += notes
            self._chunk_records += len(notes) * CHUNK_RECORDS // CHUNK_NOTES

    def collectives(self, rows: Calls) -> None:
        self._append(records.COLLECTIVES, payload := records.pack({}, collectives.encode(rows)))
        self._to_repeat += len(payload)
        self._chunk_calls.append(rows)
        self._chunk_records += len(rows) * CHUNK_RECORDS // CHUNK_CALLS

    @property
    def space(self) -> int:
        """How many more events fit in this chunk. It grows with the live blocks, or checkpoints would fill the file."""
        wanted = CHUNK_EVENTS if self._max_disk is None else min(CHUNK_EVENTS, self._max_disk // 64)
        return max(wanted, self._mirror.live_blocks) - self._mirror.events

    def end_chunk_if_full(self, time: int) -> None:
        self._chunk_records += 1  # An idle job's calls count too, since its heartbeats add up.
        too_large = self._max_disk is not None and self._end - self._chunk_start > self._max_disk // 4
        if self.space > 0 and self._chunk_records < CHUNK_RECORDS and not too_large:
            return
        self._summarise(time)
        for device, replay in self._mirror.items():
            replay.forget_history(0)
            self._write_checkpoint(device, replay.checkpoint())

    @property
    def over_limit(self) -> bool:
        return self._max_disk is not None and self._end + self._to_repeat > self._max_disk * 7 // 8

    def trim(self) -> None:
        """Drop the oldest events. Nothing else may append meanwhile. A reader sees either the old file or the new."""
        assert self._max_disk is not None
        with self._replacement(self.path) as output:
            original = Path(f"/proc/self/fd/{self.file.fileno()}")
            sizes = self._max_disk // 2, self._max_disk * 3 // 4 - self._to_repeat
            offsets = write_trimmed(original, output, self._latest_summary, self._chunk_start, *sizes)
        self._latest_summary, self._chunk_start = offsets
        self._point_index()
        if self.over_limit:
            raise GpuvizError(f"{self.path}: max_disk is too small for even this run's names and live blocks")

    def copy_to(self, path: Path) -> None:
        """Continue writing in a copy of the file, which works even if it was deleted.

        Nothing else may append meanwhile.
        """
        with self._replacement(path) as output, Path(f"/proc/self/fd/{self.file.fileno()}").open("rb") as original:
            shutil.copyfileobj(original, output)

    @contextlib.contextmanager
    def _replacement(self, path: Path) -> Iterator[BinaryIO]:
        """Yield a new file to fill. It then takes the place of `path` in one step, and writing goes on there."""
        temporary = path.with_name(f".{path.name}.new")
        temporary.unlink(missing_ok=True)
        file = _create(temporary)
        try:
            with os.fdopen(file.fileno(), "ab", closefd=False) as output:
                yield output
            temporary.replace(path)
        except BaseException:
            file.close()
            temporary.unlink(missing_ok=True)
            raise
        self.file.close()
        self.path = file.path = path
        self.file, self._end = file, os.fstat(file.fileno()).st_size

    def beat(self, time: int, python_stalled: int = 0) -> None:
        self._append(records.BEAT, records.HEARTBEAT.pack(time, python_stalled))

    def close(self, time: int) -> None:
        self._summarise(time)
        self.stop(time)

    def close_like(self, time: int, finished: bool, failure: str | None, python_stalled: int) -> None:
        """End a copy of a recording in the way that the original ended."""
        self._summarise(time)
        self.beat(time, python_stalled)
        if finished:
            self.stop(time, failure)
        else:
            self.abandon()

    def has(self, device: int) -> bool:
        return device in self._mirror

    def overview_only(self, overviews: dict[int, Overview]) -> None:
        """Copy a chunk whose events were trimmed away. Each device then needs a new checkpoint."""
        self._summarise(min(overview.start for overview in overviews.values()))
        self._mirror = Mirror()
        self._append_summary({"time": max(overview.end for overview in overviews.values()), "notes": []}, overviews, 0)

    def stop(self, time: int, failure: str | None = None) -> None:
        try:
            self._append(records.STOP, records.pack({"time": time, "failure": failure}))
        finally:
            self.abandon()

    def abandon(self) -> None:
        """Close the file without writing anything more."""
        self.file.close()

    @property
    def _progress(self) -> dict[str, int]:
        return {"position": self.position} | ({"still_to_write": self._still_to_write} if self._still_to_write else {})

    def _write_checkpoint(self, device: int, state: Events) -> None:
        time = self._mirror[device].now
        self._starts.setdefault(device, time)
        self._append(
            records.CHECKPOINT, records.pack({"device": device, "time": time}, columns.encode_events(state, 1))
        )

    def _summarise(self, time: int) -> None:
        overviews = {}
        for device, replay in self._mirror.items():
            levels = _overview_levels(replay, self._starts[device])
            encoded = columns.encode_rows(levels), columns.encode_rows(replay.changes(levels))
            overviews[device] = Overview(self._starts[device], replay.now, replay.totals, *encoded)
        # Some facts change every few seconds, and the summary needs only the last value of each.
        facts = {note.name: note for note in self._chunk_notes if isinstance(note, InfoRow)}
        others = (note for note in self._chunk_notes if not isinstance(note, InfoRow))
        meta = {"time": time, "notes": encode([*others, *facts.values()])}
        if len(calls := collectives.latest(collectives.joined(self._chunk_calls))):
            meta["collectives"] = self._repeat_calls(calls)
        self._append_summary(meta, overviews, self._chunk_start)

    def _append_summary(self, meta: dict[str, Any], overviews: dict[int, Overview], detail: int) -> None:
        payload = pack_summary(meta | self._progress, overviews)
        self._latest_summary = self._append(records.SUMMARY, records.LINK.pack(self._latest_summary, detail) + payload)
        self._point_index()
        self._chunk_start, self._chunk_notes, self._starts = self._end, [], {}
        self._chunk_records = self._to_repeat = 0

    def _repeat_calls(self, calls: Calls) -> dict[str, int]:
        """Write the chunk's calls again as one batch, so that a reader need not scan the chunk for them."""
        offset = self._append(records.COLLECTIVES, records.pack({"repeated": True}, collectives.encode(calls)))
        new = int((calls["id"] > self._last_call).sum())
        self._last_call, self._chunk_calls = max(self._last_call, int(calls["id"][-1])), [collectives.unfinished(calls)]
        start, end = int(calls["issued_at"].min()), int(max(calls["issued_at"].max(), calls["ended_at"].max()))
        return {
            "at": offset - self._chunk_start,
            "new": new,
            "open": len(self._chunk_calls[0]),
            "last": self._last_call,
            "start": start,
            "end": end,
        }

    def _point_index(self) -> None:
        # An appending descriptor cannot write in place. The index is only a shortcut: readers can scan.
        with contextlib.suppress(OSError):
            in_place = Descriptor(Path(f"/proc/self/fd/{self.file.fileno()}"), os.O_WRONLY)
            with contextlib.closing(in_place):
                os.pwrite(in_place.fileno(), struct.pack("<Q", self._latest_summary), records.INDEX_OFFSET)

    def _append(self, kind: bytes, payload: bytes) -> int:
        record = records.frame(kind, payload)
        self._write(record)
        self._chunk_records += 1
        return self._end - len(record)

    def _write(self, data: bytes) -> None:
        descriptor = self.file.fileno()
        while data:  # After a short write, the next write raises the error that caused it.
            data = data[os.write(descriptor, data) :]
        # The tracker's native thread appends too, but never moves the offset, so this is where `data` ends.
        self._end = os.lseek(descriptor, 0, os.SEEK_CUR)
