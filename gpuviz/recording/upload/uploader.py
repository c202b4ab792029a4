"""Copies a growing recording to an object store."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from gpuviz.formats import stored_parts
from gpuviz.formats.object_store import COPIED_AT_ONCE, Store


class Upload:
    """Any method may fail, and can then be called again. Nothing is deleted before what replaces it is stored."""

    def __init__(self, store: Store, file: Path, on_progress: Callable[[], None] = lambda: None) -> None:
        self._store, self._file, self._on_progress = store, file, on_progress
        # A host's name and a pid can both come again, as they do in containers, and a store cannot refuse a taken name.
        self.name = f"{file.stem}-{os.urandom(4).hex()}{file.suffix}"
        self.sent = 0
        self._source: BinaryIO | None = None  # It stays open, so that a new file cannot get the same inode.
        self._generation = self._announced = 0  # Readers go by the highest generation that any tail names.
        self._tail_starts: list[int] = []  # Where each tail begins the next time that it is written.
        self._with_parts: set[int] = set()  # The generations that have more than tails in the store.
        self._is_joined = False

    def _current_source(self) -> BinaryIO:
        if self._source is None or not os.path.samestat(os.fstat(self._source.fileno()), self._file.stat()):
            self._source, self._generation = self._file.open("rb"), self._generation + 1
            self.sent, self._tail_starts = 0, [0] * len(stored_parts.TAIL_SIZES)
        return self._source

    def _copy(self, source: BinaryIO, name: str, start: int, end: int, header: bytes = b"") -> None:
        with self._store.errors(), self._store.writer(name) as output:
            output.write(header)
            for offset in range(start, end, COPIED_AT_ONCE):
                output.write(os.pread(source.fileno(), min(COPIED_AT_ONCE, end - offset), offset))
        self._on_progress()

    def _send_part(self, source: BinaryIO, size: int) -> None:
        start = self._tail_starts[-1]
        end = min(size, start + stored_parts.LARGEST_PART)
        self._with_parts.add(self._generation)
        self._copy(source, stored_parts.part_name(self.name, self._generation, start, end), start, end)
        self.sent, self._tail_starts = end, [end] * len(self._tail_starts)

    def _send_tail(self, source: BinaryIO, size: int) -> None:
        """A tail takes over the bytes of all the smaller tails."""
        fits = [size - start <= most for start, most in zip(self._tail_starts, stored_parts.TAIL_SIZES, strict=True)]
        start = self._tail_starts[level := fits.index(True)]
        header = stored_parts.TAIL_HEADER.pack(self._generation, start, size)
        self._copy(source, stored_parts.tail_name(self.name, level), start, size, header)
        self.sent, self._announced, self._tail_starts[:level] = size, self._generation, [size] * level

    def send_new_bytes(self) -> None:
        if not self._file.exists():  # It is being replaced.
            return
        source = self._current_source()
        size = os.fstat(source.fileno()).st_size
        while size - self._tail_starts[-1] > stored_parts.TAIL_SIZES[-1]:
            self._send_part(source, size)
        if size > self.sent or (size and self._announced != self._generation):
            self._send_tail(source, size)

    def delete_outdated(self) -> None:
        with self._store.errors():
            for generation in sorted(each for each in self._with_parts if each < self._announced):
                self._store.empty(stored_parts.folder_of(self.name, generation))
                self._with_parts.remove(generation)

    def finish(self) -> None:
        """Replace the parts by one ordinary file, which any tool can copy."""
        if self._source and self.sent and not self._is_joined:
            self._copy(self._source, self.name, 0, self.sent)
            self._is_joined = True
        if self._is_joined:
            with self._store.errors():
                self._store.empty(stored_parts.folder_of(self.name))
