"""Finds the files under a path, looking inside folders, archives and compression, and detects each one's kind."""

from __future__ import annotations

import bz2
import contextlib
import functools
import gzip
import json
import lzma
import os
import re
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from gpuviz.errors import GpuvizError
from gpuviz.session.records import MAGIC
from gpuviz.units import GIB, MIB, format_size

LARGEST_FILE = 16 * GIB
MOST_FILES = 100_000
_DEEPEST_FOLDER, _MOST_WRAPPERS = 3, 4
_HEAD, _PIECE = 1 << 16, 8 * MIB
_READ_BLINDLY = 512 * MIB  # Past this, a compressed file's size is checked before more is kept in memory.

_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    b"BZh9": bz2.open,
    b"\x28\xb5\x2f\xfd": lambda raw: pa.CompressedInputStream(raw, "zstd"),
}
_UNREADABLE = (
    *(OSError, EOFError, ValueError, RuntimeError, OverflowError),
    *(zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError, pa.ArrowException),
)
_OUR_KEYS = re.compile(
    rb"device_traces|total_size|pg_config|collective_seq_id|profiling_name|traceEvents|schemaVersion|"
    rb'local_files|"ph":|gpuviz-page|(?<!\w)segments'
)


@dataclass
class Source:
    name: str  # The name to use in messages.
    opener: Callable[[], contextlib.AbstractContextManager[IO[bytes]]]
    size: int | None = None
    path: Path | None = None  # Set if it is a plain file on disk.

    @contextlib.contextmanager
    def blaming(self) -> Iterator[None]:
        try:
            yield
        except _UNREADABLE as error:
            cause = getattr(error, "strerror", None) or "it is cut off or corrupt ({})".format(
                str(error).partition("\n")[0]
            )
            raise GpuvizError(f"{self.name}: {cause}") from error

    @cached_property
    def head(self) -> bytes:
        with self.blaming(), self.opener() as stream:
            return stream.read(_HEAD)

    @cached_property
    def text_head(self) -> bytes:
        return self.head.decode(json.detect_encoding(self.head), "ignore").encode().lstrip()

    @cached_property
    def kind(self) -> str | None:
        head = self.head
        if head and MAGIC.startswith(head[: len(MAGIC)]):
            return "gpuviz"
        if head[:4] in (b"PK\x03\x04", b"PK\x05\x06") or head[257:262] == b"ustar":
            return "zip" if head.startswith(b"PK") and head[257:262] != b"ustar" else "tar"
        if head[:1] == b"\x80" and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05"):
            return "pickle"
        return {b"{": "json", b"[": "json", b"<": "html"}.get(self.text_head[:1])

    @property
    def looks_relevant(self) -> bool:
        """Whether it is worth reading, and worth a warning if it is damaged."""
        if self.kind in ("pickle", "json", "html"):
            return bool(_OUR_KEYS.search(self.head if self.kind == "pickle" else self.text_head))
        return self.kind is not None

    def pieces(self, advance: Callable[[int], None] = lambda count: None) -> Iterator[bytes]:
        total = 0
        with self.blaming(), self.opener() as stream:
            while max(total, self.size or 0) <= LARGEST_FILE and (piece := stream.read(_PIECE)):
                total += len(piece)
                advance(len(piece))
                yield piece
        if max(total, self.size or 0) > LARGEST_FILE:
            raise GpuvizError(f"{self.name}: it is over the limit of {format_size(LARGEST_FILE)}")

    def read(self, advance: Callable[[int], None]) -> bytearray:
        data, measured = bytearray(), self.size is not None
        for piece in self.pieces(advance):
            data += piece
            if len(data) > _READ_BLINDLY and not measured:
                measured = all(self.pieces())
        return data

    def copy_to(self, folder: str) -> Path:
        with self.blaming(), tempfile.NamedTemporaryFile(dir=folder, delete=False) as copy:
            copy.writelines(self.pieces())
        return Path(copy.name)


def _on_disk(path: Path) -> Source:
    source = Source(str(path), lambda: path.open("rb"), path=path)
    with source.blaming():
        source.size = path.stat().st_size
    if not path.is_file():  # Reading a pipe could block forever.
        raise GpuvizError(f"{path}: not a regular file")
    return source


def _decompressed(source: Source, decompressor: Callable[[IO[bytes]], Any]) -> Source:
    @contextlib.contextmanager
    def opener() -> Iterator[IO[bytes]]:
        with source.opener() as raw, decompressor(raw) as stream:
            yield stream

    return Source(source.name, opener)


def _is_hidden(name: str) -> bool:
    return any(part.startswith((".", "__MACOSX")) and part not in (".", "..") for part in name.split("/"))


def _members(source: Source, keep: contextlib.ExitStack, scratch: str) -> list[Source]:
    """The files in an archive. None is extracted under its own name, so a hostile path can do no harm."""
    path = source.path or source.copy_to(scratch)
    members: list[tuple[str, Any, int]]
    with source.blaming():
        if source.kind == "zip":
            zipped = keep.enter_context(zipfile.ZipFile(path))  # noqa: SIM115
            members = [
                (e.filename, functools.partial(zipped.open, e), e.file_size)
                for e in zipped.infolist()
                if not e.is_dir()
            ]
        else:
            tarred = keep.enter_context(tarfile.open(path, "r:"))  # noqa: SIM115
            members = [(e.name, functools.partial(tarred.extractfile, e), e.size) for e in tarred if e.isfile()]
    return [Source(f"{source.name}/{name}", opener, size) for name, opener, size in members if not _is_hidden(name)]


def _files_under(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        deep = len(Path(parent).relative_to(folder).parts) >= _DEEPEST_FOLDER
        folders[:] = [] if deep else sorted(name for name in folders if not _is_hidden(name))
        yield from (path for name in sorted(files) if not _is_hidden(name) and (path := Path(parent, name)).is_file())


class Finder:
    """Collects sources. They can be read until the finder is closed."""

    def __init__(self) -> None:
        self.sources: list[Source] = []
        self.errors: dict[str, GpuvizError] = {}
        self._keep = contextlib.ExitStack()
        self.scratch = self._keep.enter_context(tempfile.TemporaryDirectory(prefix="gpuviz-"))  # noqa: SIM115

    def close(self) -> None:
        self._keep.close()

    def search(self, path: Path) -> None:
        for file in _files_under(path) if path.is_dir() else [path]:
            self._unwrap(_on_disk(file), 0)
            if len(self.sources) > MOST_FILES:
                raise GpuvizError(f"{path}: more than {MOST_FILES:,} files")

    def _unwrap(self, source: Source, depth: int) -> None:
        try:
            decompressor = next((f for magic, f in _DECOMPRESSORS.items() if source.head.startswith(magic)), None)
            if not decompressor and source.kind not in ("zip", "tar"):
                return self.sources.append(source)
            if depth == _MOST_WRAPPERS:
                raise GpuvizError(f"{source.name}: it is wrapped in more than {_MOST_WRAPPERS} archives")
            inner = (
                [_decompressed(source, decompressor)] if decompressor else _members(source, self._keep, self.scratch)
            )
        except GpuvizError as error:
            self.errors[source.name] = error
            return None
        for member in inner[: MOST_FILES + 1 - len(self.sources)]:
            self._unwrap(member, depth + 1)
        return None
