"""Finds the damage in a recording's file, and keeps the spans of time that it cost."""

from __future__ import annotations

from gpuviz.terminal import say
from gpuviz.units import SECOND

from .file import records
from .file.chunk import Chunk
from .file.malformed import decoding
from .file.records import Record, RecordFile
from .tables.notes import Notes
from .tables.rows import Gap, Loss
from .tables.versions import Table


class Damage:
    def __init__(self, file: RecordFile, name: str, notes: Notes, start: int) -> None:
        """Messages give times since `start`. A finished chunk's loss is added to `notes`."""
        self._file, self._name, self._notes, self._start = file, name, notes, start
        self._unchecked: dict[Chunk, tuple[int, int]] = {}  # With the span of time that each covers.
        self._tail_loss: Loss | None = None

    @property
    def known_losses(self) -> list[Loss]:
        """The losses found so far. The screen uses these, so that it need not read all of a large file."""
        return [*self._notes.losses, *filter(None, [self._tail_loss])]

    def all_losses(self) -> list[Loss]:
        """The spans that the recording should cover, but does not."""
        self.check_all()
        return self.known_losses

    def check_later(self, chunk: Chunk, start: int, end: int) -> None:
        self._unchecked[chunk] = start, end

    def check_all(self) -> None:
        """Read every chunk that has not been checked yet."""
        for chunk in list(self._unchecked):
            self.check(chunk)

    def check(self, chunk: Chunk) -> None:
        if (span := self._unchecked.pop(chunk, None)) and (at := self._file.first_damage(chunk.offset, chunk.end)):
            with decoding(self._name):
                self.cut_short(chunk, at, *span)

    def cut_short(self, chunk: Chunk, offset: int, start: int, end: int) -> None:
        """Keep the chunk's events up to the damage at `offset`, and note the loss of the rest."""
        for record in self._file.records(chunk.offset, offset) if chunk.offset else ():
            if record.kind in (records.EVENTS, records.CHECKPOINT):
                start = max(start, records.unpack(record.payload).meta["time"])
        chunk.end, chunk.readable_until = offset, start
        self._notes.versions.touch(Table.EVENTS)
        loss = self._loss(offset, start, end := max(end, start))
        self._notes.apply([loss, *(Gap(device, start, end, 0) for device in chunk.overviews or {})])
        say(f"{self._name}: {loss.message}")

    def note_tail(self, offset: int, last: Record | None, read_until: int) -> None:
        """Note the loss from damage at `offset`, in the last chunk. `last` is the last whole record after it."""
        end = read_until
        if last and last.kind == records.BEAT:
            end, _ = records.HEARTBEAT.unpack_from(last.payload)
        elif last and last.kind in (records.EVENTS, records.STOP):
            end = records.unpack(last.payload).meta["time"]
        loss = self._loss(offset, read_until, max(end, read_until))
        if not self._tail_loss:
            say(f"{self._name}: {loss.message}")
        self._tail_loss = loss

    def clear_tail(self) -> None:
        """Reading has gone past the place. On NFS, a record can look damaged for a moment."""
        self._tail_loss = None

    def _loss(self, offset: int, start: int, end: int) -> Loss:
        first, last = ((time - self._start) / SECOND for time in (start, end))
        span = f"from {first:,.3f} s to {last:,.3f} s" if end > start else f"after {first:,.3f} s"
        return Loss(start, end, f"the file is damaged at byte {offset:,}, so what happened {span} is lost")
