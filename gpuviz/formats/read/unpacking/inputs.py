"""Finds the files under a path, looking inside folders, archives and compression, and detects each one's kind."""

from __future__ import annotations

import contextlib
import copy
import functools
import io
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
from gpuviz.session.file.records import MAGIC
from gpuviz.units import MIB, format_size

from . import bounds
from .bounds import Budget, OverLimit
from .compression import Compression, SmallReads, compression_of

OpenZip = Callable[[Path], zipfile.ZipFile]

_DEEPEST_FOLDER, _MOST_OPEN_ARCHIVES = 3, 8
_HEAD, _PIECE = 1 << 16, 8 * MIB
_OLD_PICKLE = re.compile(rb"\([dl]p\d|[}\]]q[\x00\x01]")  # Protocols 0 and 1 have no magic bytes.

_UNREADABLE = (
    *(OSError, EOFError, ValueError, RuntimeError, OverflowError),
    *(zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError, pa.ArrowException),
)
_OUR_KEYS = re.compile(
    rb"device_traces|total_size|pg_config|collective_seq_id|profiling_name|traceEvents|schemaVersion|"
    rb'local_files|"ph":|gpuviz-page|(?<!\w)segments'
)


@dataclass(eq=False)
class Input:
    name: str  # The name to use in messages.
    opener: Callable[[], contextlib.AbstractContextManager[IO[bytes]]]
    budget: Budget
    size: int = 0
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

    @property
    def head(self) -> bytes:
        return _head_of(self)

    @property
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

    @cached_property
    def looks_relevant(self) -> bool:
        """Whether it is worth reading, and worth a warning if it is damaged."""
        if self.kind in ("pickle", "json", "html"):
            return bool(_OUR_KEYS.search(self.head if self.kind == "pickle" else self.text_head))
        return self.kind is not None

    def _check(self, total: int) -> None:
        if total > bounds.LARGEST_FILE:
            raise OverLimit(f"{self.name}: it is over the limit of {format_size(bounds.LARGEST_FILE)}")
        self.budget.spend(unpacked=max(total - self._charged, 0))
        self._charged = max(total, self._charged)

    def measure(self, advance: Callable[[int], None] = lambda count: None) -> int:
        """Its size, which is checked against the limits before any of it is kept in memory or on disk."""
        self._check(self.size)
        return self.size

    def pieces(self, advance: Callable[[int], None] = lambda count: None) -> Iterator[bytes]:
        self.measure(advance)
        total = 0
        with self.blaming(), self.opener() as stream:
            while piece := stream.read(_PIECE):
                self._check(total := total + len(piece))
                advance(len(piece))
                yield piece

    def read(self, advance: Callable[[int], None]) -> bytearray:
        data = bytearray()
        with self.blaming():
            for piece in self.pieces(advance):
                data += piece
        return data

    def copy_to(self, folder: str) -> Path:
        with self.blaming(), tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.writelines(self.pieces())
        return Path(file.name)


@functools.lru_cache(1)  # An archive may have 100,000 members, so only the latest head is kept.
def _head_of(source: Input) -> bytes:
    source.budget.spend()  # Nothing more is unpacked once the file on disk is over a limit.
    with source.blaming(), source.opener() as stream:
        return stream.read(_HEAD)


class _Decompressed(Input):
    """A compressed stream does not say its size, or not truly, so it is unpacked once just to count its bytes."""

    def __init__(self, packed: Input, compression: Compression) -> None:
        super().__init__(packed.name, self._open, packed.budget)
        self._packed, self._compression = packed, compression
        self._is_expected = self._is_measured = False

    @contextlib.contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        with self._packed.opener() as raw, self._compression.open(raw) as stream:
            yield stream

    def expect(self) -> None:
        """Say that it will be read, so that the budget can foresee what the whole file on disk comes to."""
        if not self._is_expected:
            self._is_expected = True
            self.budget.packed += self._packed.measure()

    def measure(self, advance: Callable[[int], None] = lambda count: None) -> int:
        if not self._is_measured:
            self.expect()
            self.size, self._is_measured = self._count(advance), True
        return super().measure()

    def _count(self, advance: Callable[[int], None]) -> int:
        total = consumed = 0
        with self.blaming(), self._packed.opener() as raw, self._compression.open(meter := SmallReads(raw)) as stream:
            while unpacked := len(stream.read(_PIECE)):
                self._check(total := total + unpacked)
                left, patience = self._packed.size - meter.count, self._compression.patience
                self.budget.foresee(meter.count - consumed, unpacked, total=total, packed_left=left, patience=patience)
                consumed = meter.count
                advance(0)
        return total


def on_disk(path: Path) -> Input:
    try:
        status = path.stat()
    except OSError as error:
        raise GpuvizError(f"{path}: {error.strerror}") from None
    if not stat.S_ISREG(status.st_mode):  # Reading a pipe could block forever.
        raise GpuvizError(f"{path}: not a regular file")
    return Input(str(path), lambda: path.open("rb"), Budget(str(path), status.st_size), status.st_size, path)


def _is_hidden(name: str) -> bool:
    return any(part.startswith((".", "__MACOSX")) and part not in (".", "..") for part in name.split("/"))


@contextlib.contextmanager
def _zip_member(open_zip: OpenZip, archive: Path, entry: zipfile.ZipInfo) -> Iterator[IO[bytes]]:
    with open_zip(archive).open(entry) as member:
        # For any other method, zipfile unpacks all that it has read in one call, however much that comes to.
        is_bounded = entry.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        yield member if is_bounded else io.BufferedReader(SmallReads(member))


def _with_bzip2_left_packed(entry: zipfile.ZipInfo) -> zipfile.ZipInfo:
    """Even a small read of bzip2 can give gigabytes, so such a member is read as stored, and unpacked like a .bz2."""
    if entry.compress_type == zipfile.ZIP_BZIP2:
        entry = copy.copy(entry)
        entry.compress_type, entry.file_size = zipfile.ZIP_STORED, entry.compress_size
        del entry.CRC  # That is of the unpacked bytes, and bzip2 has a checksum of its own.
    return entry


@contextlib.contextmanager
def _tar_member(archive: Path, entry: tarfile.TarInfo) -> Iterator[IO[bytes]]:
    with tarfile.open(archive, "r:") as tarred:
        member = tarred.extractfile(entry)
        assert member is not None
        yield member


def _members(source: Input, open_zip: OpenZip, scratch: str) -> list[Input]:
    """The files in an archive. None is extracted under its own name, so a hostile path can do no harm."""
    path = source.path or source.copy_to(scratch)
    members: list[tuple[str, Any, int]] = []
    with source.blaming(), contextlib.ExitStack() as listing:
        if source.kind == "zip":
            source.budget.spend(members=len(entries := open_zip(path).infolist()))
            opener, entries = functools.partial(_zip_member, open_zip, path), [*map(_with_bzip2_left_packed, entries)]
            members = [(e.filename, functools.partial(opener, e), e.file_size) for e in entries if not e.is_dir()]
        else:
            for entry in listing.enter_context(tarfile.open(path, "r:")):
                source.budget.spend(members=1)
                if entry.isfile():
                    members.append((entry.name, functools.partial(_tar_member, path, entry), entry.size))
    # An archive of a hidden folder, such as ~/.cache/gpuviz, is read. Hidden things beside visible ones are not.
    visible = [(name, opener, size) for name, opener, size in members if not _is_hidden(name)]
    visible = visible or [
        (name, opener, size) for name, opener, size in members if not _is_hidden(name.rpartition("/")[2])
    ]
    found = [
        Input(f"{source.name}/{name}", opener, source.budget, size, _charged=size) for name, opener, size in visible
    ]
    # An archive lists its members' sizes, so none need be unpacked to find them too large. Only what they add counts.
    source.budget.spend(unpacked=max(sum(member.size for member in found) - source.size, 0))
    return found


def files_under(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        deep = len(Path(parent).relative_to(folder).parts) >= _DEEPEST_FOLDER
        folders[:] = [] if deep else sorted(name for name in folders if not _is_hidden(name))
        yield from (path for name in sorted(files) if not _is_hidden(name) and (path := Path(parent, name)).is_file())


def _measure_together(members: list[Input]) -> None:
    """Many compressed members may each be within the limits, and yet be past them together."""
    wanted = [member for member in members if isinstance(member, _Decompressed) and member.looks_relevant]
    for step in (_Decompressed.expect, _Decompressed.measure):
        for member in wanted:
            try:
                step(member)
            except OverLimit:
                raise
            except GpuvizError:  # Damage is reported when the member is read.
                continue


class Finder:
    """Collects sources. They can be read until the finder is closed."""

    def __init__(self) -> None:
        self.sources: list[Input] = []
        self.errors: dict[str, GpuvizError] = {}
        # A zip's index is slow to read again, so the latest few stay open. Each closes itself when it is dropped.
        self._open_zip = functools.lru_cache(_MOST_OPEN_ARCHIVES)(zipfile.ZipFile)
        self._scratch = tempfile.TemporaryDirectory(prefix="gpuviz-")
        self.scratch = self._scratch.name

    def close(self) -> None:
        self._open_zip.cache_clear()
        _head_of.cache_clear()
        self._scratch.cleanup()

    def search(self, path: Path) -> None:
        for file in files_under(path) if os.path.isdir(path) else [path]:  # noqa: PTH112 (Path.is_dir can raise)
            before = len(self.sources)
            try:
                self._unwrap(on_disk(file), 0)
                if len(members := self.sources[before:]) > 1:
                    _measure_together(members)
            except OverLimit as error:
                del self.sources[before:]
                self.errors = {name: e for name, e in self.errors.items() if not name.startswith(f"{file}/")}
                self.errors[str(file)] = error
            if len(self.sources) > bounds.MOST_FILES:
                raise GpuvizError(f"{path}: more than {bounds.MOST_FILES:,} files")

    def _unwrap(self, source: Input, depth: int) -> None:
        try:
            compression = compression_of(source.head)
            if not compression and source.kind not in ("zip", "tar"):
                return self.sources.append(source)
            if depth == bounds.MOST_WRAPPERS:
                raise OverLimit(f"{source.name}: it is wrapped in more than {bounds.MOST_WRAPPERS} archives")
            if compression:
                if depth:  # Even the head of what is inside could take all of this layer to reach.
                    source.measure()
                inner: list[Input] = [_Decompressed(source, compression)]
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
