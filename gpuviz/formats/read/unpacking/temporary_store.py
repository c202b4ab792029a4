"""Holds unpacked and converted recordings end to end in one temporary file, so that they need only one descriptor."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from gpuviz.session.file.descriptors import Reader
from gpuviz.session.file.records import Extent
from gpuviz.session.trace import Trace


class TemporaryStore:
    """Its traces stay readable after `folder` has been removed, since the file is then still open."""

    def __init__(self, folder: str) -> None:
        self._path = Path(folder, "store")
        self._reader: Reader | None = None

    def add(self, name: str, pieces: Iterable[bytes]) -> Trace:
        with self._path.open("ab") as file:
            offset = file.tell()
            file.writelines(pieces)
            size = file.tell() - offset
        self._reader = self._reader or Reader(self._path, keep_open=True)
        return Trace(self._path.with_name(f"store-{offset}"), name, Extent(self._reader, offset, size))
