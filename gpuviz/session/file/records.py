"""The framing of a .gpuviz file: a preamble, then checksummed records. docs/reference/format.md specifies it."""

from __future__ import annotations

import json
import re
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from gpuviz.errors import GpuvizError
from gpuviz.units import MIB

from .descriptors import Reader

MAGIC = b"\x89GPUVIZ\n"
VERSION = 1
PREAMBLE = struct.Struct("<8sIxxxxQ")  # The magic bytes, the version, and the offset of the latest summary.
INDEX_OFFSET = 16
FRAME = struct.Struct("<4sII")  # A record's kind, its payload's length, and the CRC-32 of kind and payload.
LINK = struct.Struct("<QQ")
PENDING = struct.Struct("<QQ")  # The ring's position after the spilled events, and how many there are.
HEARTBEAT = struct.Struct("<qq")  # The time, and the nanoseconds since Python last drained the ring.

HEADER, CHECKPOINT, EVENTS, NOTES, SUMMARY, STOP = b"HEAD", b"CKPT", b"EVTS", b"NOTE", b"SUMM", b"STOP"
COLLECTIVES, BEAT, SPILL = b"COLL", b"BEAT", b"PEND"

# A part may expand to this many times its stored size, plus an allowance for small parts that are very regular.
MOST_EXPANSION, JSON_ALLOWANCE, _COLUMNS_ALLOWANCE = 2000, 4 * MIB, 256 * MIB
KINDS = re.compile(b"|".join([CHECKPOINT, EVENTS, NOTES, SUMMARY, STOP, COLLECTIVES, BEAT, SPILL]))
PART = struct.Struct("<II")  # A part's compressed and original lengths.
_ZSTD = pa.Codec("zstd", 3)


class Record(NamedTuple):
    kind: bytes
    payload: bytes
    offset: int

    @property
    def end(self) -> int:
        return self.offset + FRAME.size + len(self.payload)


class Payload(NamedTuple):
    meta: Any
    parts: list[bytes]


class Link(NamedTuple):
    """The offsets that start a summary. Each is 0 if there is no such record."""

    previous: int
    first_record: int  # Of its chunk.


def frame(kind: bytes, payload: bytes) -> bytes:
    return FRAME.pack(kind, len(payload), zlib.crc32(payload, zlib.crc32(kind))) + payload


def compress(data: bytes | pa.Buffer) -> bytes:
    """Make one part of a payload."""
    stored = _ZSTD.compress(data, asbytes=True)
    return PART.pack(len(stored), len(data)) + stored


def decompress(part: bytes, allowance: int = _COLUMNS_ALLOWANCE) -> bytes:
    _, length = PART.unpack_from(part)
    if length > min(allowance + MOST_EXPANSION * len(part), 1 << 31):
        raise ValueError(f"{len(part):,} bytes would expand to {length:,}, which is over the limit")
    return _ZSTD.decompress(part[PART.size :], length, asbytes=True)


def pack(meta: Any, *parts: bytes) -> bytes:
    """Make a payload: `meta` as JSON, followed by parts from `compress`."""
    return compress(json.dumps(meta, separators=(",", ":")).encode()) + b"".join(parts)


def link_of(summary: bytes) -> Link:
    return Link._make(LINK.unpack_from(summary))


def unpack(payload: bytes) -> Payload:
    parts, at = [], 0
    while at < len(payload):
        stored, _ = PART.unpack_from(payload, at)
        end = at + PART.size + stored
        parts.append(payload[at:end])
        at = end
    return Payload(json.loads(decompress(parts[0], JSON_ALLOWANCE)), parts[1:])


class Extent(NamedTuple):
    """Where a recording lies inside a larger file."""

    file: Reader
    offset: int
    size: int


class RecordFile:
    """Reads records from a file that may still be growing."""

    def __init__(self, path: Path, name: str | None = None, extent: Extent | None = None) -> None:
        self._name = name = name or str(path)
        self._extent = extent
        try:
            self._reader = extent.file if extent else Reader(path)
        except OSError as error:
            raise GpuvizError(f"{name}: {error.strerror}") from None
        preamble = self.read(0, PREAMBLE.size)
        if not preamble:
            raise GpuvizError(f"{name}: the file is empty")
        if not MAGIC.startswith(preamble[: len(MAGIC)]):
            raise GpuvizError(f"{name}: not a gpuviz recording")
        if len(preamble) < PREAMBLE.size:
            raise GpuvizError(f"{name}: the file is cut off before its header ends")
        _, version, self.latest_summary = PREAMBLE.unpack(preamble)
        if not 1 <= version <= VERSION:
            raise GpuvizError(f"{name}: format version {version}, but this gpuviz reads up to {VERSION}; upgrade it")

    @property
    def is_at_path(self) -> bool:
        return self._reader.is_at_path

    @property
    def nameless_extent(self) -> Extent | None:
        return self._extent or (None if self.is_at_path else Extent(self._reader, 0, self.size()))

    def size(self) -> int:
        try:
            return self._extent.size if self._extent else self._reader.size()
        except OSError as error:
            raise GpuvizError(f"{self._name}: {error.strerror}") from None

    def read(self, offset: int, length: int) -> bytes:
        if extent := self._extent:
            offset, length = extent.offset + offset, max(min(length, extent.size - offset), 0)
        try:
            return self._reader.read(offset, length)
        except OSError as error:
            raise GpuvizError(f"{self._name}: {error.strerror}") from None

    def first_damage(self, offset: int, limit: int) -> int | None:
        """Check every record in that range. Returns the offset of the first bad one, if there is one."""
        data, at = memoryview(self.read(offset, limit - offset)), 0
        while at + FRAME.size <= len(data):
            kind, length, checksum = FRAME.unpack_from(data, at)
            if zlib.crc32(data[at + FRAME.size : at + FRAME.size + length], zlib.crc32(kind)) != checksum:
                break
            at += FRAME.size + length
        return None if at == limit - offset else offset + at

    def is_cut_off(self, offset: int, limit: int) -> bool:
        """Whether the file ends inside that record. If a readable one follows it, its length is damaged instead."""
        head = self.read(offset, FRAME.size)
        if len(head) < FRAME.size:
            return True
        _, length, _ = FRAME.unpack(head)
        return offset + FRAME.size + length > limit and not any(self.records_after_damage(offset + 1, limit))

    def record_at(self, offset: int, limit: int) -> Record | None:
        """The record there, or None if it is unfinished or damaged."""
        if offset + FRAME.size > limit or len(head := self.read(offset, FRAME.size)) < FRAME.size:
            return None
        kind, length, checksum = FRAME.unpack(head)
        if offset + FRAME.size + length > limit:
            return None
        payload = self.read(offset + FRAME.size, length)
        return Record(kind, payload, offset) if zlib.crc32(payload, zlib.crc32(kind)) == checksum else None

    def records(self, offset: int, limit: int) -> Iterator[Record]:
        while record := self.record_at(offset, limit):
            yield record
            offset = record.end

    def torn_tail(self) -> int | None:
        """The offset of a last record that was cut off. None if the file ends whole, or is damaged before its end."""
        offset, size = self.latest_summary or PREAMBLE.size, self.size()
        for record in self.records(offset, size):
            offset = record.end
        return offset if offset < size and self.is_cut_off(offset, size) else None

    def records_after_damage(self, offset: int, limit: int) -> Iterator[Record]:
        """Search for every record that can still be read."""
        window = 1 << 20
        for start in range(offset, limit, window):
            for found in KINDS.finditer(self.read(start, window + len(SUMMARY) - 1)):
                if record := self.record_at(start + found.start(), limit):
                    yield record


def append(path: Path, kind: bytes, payload: bytes) -> None:
    """Add a record to a file whose writer is gone. One that the writer left half written would hide it, and is cut."""
    with path.open("ab") as file:
        if torn := RecordFile(path).torn_tail():
            file.truncate(torn)
        file.write(frame(kind, payload))
