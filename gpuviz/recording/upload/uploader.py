"""Copies a growing recording to an object store."""

from __future__ import annotations

import os
from pathlib import Path
from typing import BinaryIO, NamedTuple

from gpuviz.formats.object_store import COPIED_AT_ONCE, Part, Store

_MERGED_AT = 8  # So many parts of one level become one of the next, which keeps a long run's listing short.


class _Stored(NamedTuple):
    part: Part
    level: int  # How often its bytes have been merged.


class Upload:
    """Any method may fail, and can then be called again. Nothing is removed before what replaces it is stored."""

    def __init__(self, store: Store, file: Path) -> None:
        self._store, self._file = store, file
        # A host's name and a pid can both come again, as they do in containers, and a store cannot refuse a taken name.
        self.name = f"{file.stem}-{os.urandom(4).hex()}{file.suffix}"
        self._source: BinaryIO | None = None  # It stays open, so that a new file cannot get the same inode.
        self._generation = 0
        self._parts: list[_Stored] = []
        self._outdated: list[Part] = []

    @property
    def sent(self) -> int:
        return self._parts[-1].part.end if self._parts else 0

    def _current_source(self) -> BinaryIO:
        if self._source is None or not os.path.samestat(os.fstat(self._source.fileno()), self._file.stat()):
            self._source, self._generation = self._file.open("rb"), self._generation + 1
            self._outdated += [part for part, _ in self._parts]
            self._parts = []
        return self._source

    def _copy(self, source: BinaryIO, name: str, start: int, end: int) -> None:
        with self._store.errors(), self._store.writer(name) as output:
            for offset in range(start, end, COPIED_AT_ONCE):
                output.write(os.pread(source.fileno(), min(COPIED_AT_ONCE, end - offset), offset))

    def _remove_outdated(self) -> None:
        with self._store.errors():
            while self._outdated:
                self._store.remove(self._outdated[-1].name)
                self._outdated.pop()

    def _add(self, source: BinaryIO, replaced: int, end: int, level: int) -> None:
        """Store one part, in place of the last `replaced` ones."""
        kept = self._parts[: len(self._parts) - replaced]
        part = Part(self.name, self._generation, kept[-1].part.end if kept else 0, end)
        self._copy(source, part.name, part.start, part.end)
        self._outdated += [old for old, _ in self._parts[len(kept) :]]
        self._parts = [*kept, _Stored(part, level)]

    def send_new_bytes(self) -> None:
        if not self._file.exists():  # It is being replaced.
            return
        source = self._current_source()
        if (size := os.fstat(source.fileno()).st_size) > self.sent:
            self._add(source, 0, size, 0)

    def tidy(self) -> None:
        while self._source and len(last := self._parts[-_MERGED_AT:]) == _MERGED_AT and last[0].level == last[-1].level:
            self._add(self._source, _MERGED_AT, self.sent, last[0].level + 1)
        if self._parts:
            self._remove_outdated()

    def finish(self) -> None:
        """Replace the parts by one ordinary file, which any tool can copy."""
        if self._source and self._parts:
            self._copy(self._source, self.name, 0, self.sent)
            self._outdated += [part for part, _ in self._parts]
            self._parts = []
        self._remove_outdated()
