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
import stat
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
from gpuviz.units import MIB, format_size

from . import limits
from .limits import Budget, OverLimit

OpenZip = Callable[[Path], zipfile.ZipFile]

_DEEPEST_FOLDER, _MOST_OPEN_ARCHIVES = 3, 8
_HEAD, _PIECE = 1 << 16, 8 * MIB
_READ_BLINDLY = 128 * MIB  # Past this, a compressed file's size is checked before more is kept in memory.
_OLD_PICKLE = re.compile(rb"\([dl]p\d|[}\]]q[\x00\x01]")  # Protocols 0 and 1 have no magic bytes.

_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    **{b"BZh%d" % level: bz2.open for level in range(1, 10)},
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
    budget: Budget
    size: int | None = None
    path: Path | None = None  # Set if it is a plain file on disk.
    _charged: int = 0  # A source may be read more than once, but its bytes are charged to the budget only once.

    @contextlib.contextmanager
    def blaming(self) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise GpuvizError(f"{self.name}: there is not enough memory to read it") from None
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
        if head[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05") or _OLD_PICKLE.match(head):
            return "pickle"
        return {b"{": "json", b"[": "json", b"<": "html"}.get(self.text_head[:1])

    @property
    def looks_relevant(self) -> bool:
        """Whether it is worth reading, and worth a warning if it is damaged."""
        if self.kind in ("pickle", "json", "html"):
            return bool(_OUR_KEYS.search(self.head if self.kind == "pickle" else self.text_head))
        return self.kind is not None

    def _charge(self, total: int) -> None:
        if total > limits.LARGEST_FILE:
            raise OverLimit(f"{self.name}: it is over the limit of {format_size(limits.LARGEST_FILE)}")
        if total > self._charged:
            self.budget.spend(unpacked=total - self._charged)
            self._charged = total

    def pieces(self, advance: Callable[[int], None] = lambda count: None) -> Iterator[bytes]:
        total = 0
        self._charge(self.size or 0)
        with self.blaming(), self.opener() as stream:
            while piece := stream.read(_PIECE):
                self._charge(total := total + len(piece))
                advance(len(piece))
                yield piece

    def read(self, advance: Callable[[int], None]) -> bytearray:
        data, measured = bytearray(), self.size is not None
        with self.blaming():
            for piece in self.pieces(advance):
                data += piece
                if len(data) > _READ_BLINDLY and not measured:
                    measured = all(self.pieces())
        return data

    def copy_to(self, folder: str) -> Path:
        with self.blaming(), tempfile.NamedTemporaryFile(dir=folder, delete=False) as copy:
            copy.writelines(self.pieces())
        return Path(copy.name)


def on_disk(path: Path) -> Source:
    try:
        status = path.stat()
    except OSError as error:
        raise GpuvizError(f"{path}: {error.strerror}") from None
    if not stat.S_ISREG(status.st_mode):  # Reading a pipe could block forever.
        raise GpuvizError(f"{path}: not a regular file")
    return Source(str(path), lambda: path.open("rb"), Budget(str(path), status.st_size), status.st_size, path)


def _decompressed(source: Source, decompressor: Callable[[IO[bytes]], Any]) -> Source:
    @contextlib.contextmanager
    def opener() -> Iterator[IO[bytes]]:
        with source.opener() as raw, decompressor(raw) as stream:
            yield stream

    return Source(source.name, opener, source.budget)


def _is_hidden(name: str) -> bool:
    return any(part.startswith((".", "__MACOSX")) and part not in (".", "..") for part in name.split("/"))


def _zip_member(open_zip: OpenZip, archive: Path, entry: zipfile.ZipInfo) -> IO[bytes]:
    return open_zip(archive).open(entry)


@contextlib.contextmanager
def _tar_member(archive: Path, entry: tarfile.TarInfo) -> Iterator[IO[bytes]]:
    with tarfile.open(archive, "r:") as tarred:
        member = tarred.extractfile(entry)
        assert member is not None
        yield member


def _members(source: Source, open_zip: OpenZip, scratch: str) -> list[Source]:
    """The files in an archive. None is extracted under its own name, so a hostile path can do no harm."""
    path = source.path or source.copy_to(scratch)
    members: list[tuple[str, Any, int]] = []
    with source.blaming(), contextlib.ExitStack() as listing:
        if source.kind == "zip":
            source.budget.spend(members=len(entries := open_zip(path).infolist()))
            opener = functools.partial(_zip_member, open_zip, path)
            members = [(e.filename, functools.partial(opener, e), e.file_size) for e in entries if not e.is_dir()]
        else:
            for entry in listing.enter_context(tarfile.open(path, "r:")):
                source.budget.spend(members=1)
                if entry.isfile():
                    members.append((entry.name, functools.partial(_tar_member, path, entry), entry.size))
    # An archive of a hidden folder, such as ~/.cache/gpuviz, is read. Hidden things beside visible ones are not.
    visible = [member for member in members if not _is_hidden(member[0])]
    visible = visible or [member for member in members if not _is_hidden(member[0].rpartition("/")[2])]
    return [Source(f"{source.name}/{name}", opener, source.budget, size) for name, opener, size in visible]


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
        # A zip's index is slow to read again, so the latest few stay open. Each closes itself when it is dropped.
        self._open_zip = functools.lru_cache(_MOST_OPEN_ARCHIVES)(zipfile.ZipFile)
        self._scratch = tempfile.TemporaryDirectory(prefix="gpuviz-")
        self.scratch = self._scratch.name

    def close(self) -> None:
        self._open_zip.cache_clear()
        self._scratch.cleanup()

    def search(self, path: Path) -> None:
        for file in _files_under(path) if os.path.isdir(path) else [path]:  # noqa: PTH112 (Path.is_dir can raise)
            before = len(self.sources)
            try:
                self._unwrap(on_disk(file), 0)
            except OverLimit as error:
                del self.sources[before:]
                self.errors = {name: e for name, e in self.errors.items() if not name.startswith(f"{file}/")}
                self.errors[str(file)] = error
            if len(self.sources) > limits.MOST_FILES:
                raise GpuvizError(f"{path}: more than {limits.MOST_FILES:,} files")

    def _unwrap(self, source: Source, depth: int) -> None:
        try:
            decompressor = next((f for magic, f in _DECOMPRESSORS.items() if source.head.startswith(magic)), None)
            if not decompressor and source.kind not in ("zip", "tar"):
                return self.sources.append(source)
            if depth == limits.MOST_WRAPPERS:
                raise OverLimit(f"{source.name}: it is wrapped in more than {limits.MOST_WRAPPERS} archives")
            if decompressor:
                inner = [_decompressed(source, decompressor)]
            else:
                inner = _members(source, self._open_zip, self.scratch)
        except OverLimit:
            raise
        except GpuvizError as error:
            self.errors[source.name] = error
            return None
        for member in inner:
            self._unwrap(member, depth + 1)
        return None
