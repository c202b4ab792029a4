"""Reads a spooled file as it grows, to tell a job that works from one that is idle."""

from __future__ import annotations

from pathlib import Path

from gpuviz.diagnostics import optional
from gpuviz.session.copies import COPIED_AFTER_A_KILL
from gpuviz.session.file import records
from gpuviz.session.file.records import Record, RecordFile
from gpuviz.session.tables.facts import InfoRow
from gpuviz.session.tables.rows import encode

# A job that replays CUDA graphs can work with no allocation. Samples, by contrast, change in an idle job too.
_TABLES_OF_WORK = {"steps", "device_steps", "calls", "fetches", "ranges"}


def _is_work(record: Record) -> bool:
    if record.kind == records.NOTES:
        return any(table in _TABLES_OF_WORK for table, *_ in records.unpack(record.payload).meta)
    if record.kind == records.COLLECTIVES:
        return not records.unpack(record.payload).meta.get("repeated")
    return record.kind in (records.EVENTS, records.SPILL)


class Activity:
    def __init__(self, path: Path) -> None:
        self._path, self._offset, self._has_stopped = path, 0, False
        self._file: RecordFile | None = None

    def has_new_work(self) -> bool:
        """Whether the records since the last call show work. A file that cannot be read counts as busy."""
        with optional(f"reading {self._path}"):
            if not (self._file and self._file.is_at_path):
                self._file, self._offset = RecordFile(self._path), records.PREAMBLE.size
            found = False
            for record in self._file.records(self._offset, self._file.size()):
                self._offset, found = record.end, found or _is_work(record)
                self._has_stopped |= record.kind == records.STOP
            return found
        return True

    def note_a_kill(self) -> None:
        """Call this once the process is gone. A reader on another host could not otherwise tell that from an outage."""
        self.has_new_work()
        with optional(f"noting the kill in {self._path}"):
            # After half a record, the note would make the file look damaged.
            if self._file and not self._has_stopped and self._offset == self._file.size():
                with self._path.open("ab") as output:
                    note = encode([InfoRow(COPIED_AFTER_A_KILL, True)])
                    output.write(records.frame(records.NOTES, records.pack(note)))
