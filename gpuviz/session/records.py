"""The framing of a .gpuviz file: a preamble, then checksummed records. docs/format.md is the specification."""

from __future__ import annotations

import json
import os
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from gpuviz.errors import GpuvizError

MAGIC = b"\x89GPUVIZ\n"
VERSION = 1
PREAMBLE = struct.Struct("<8sIxxxxQ")  # The magic bytes, the version, and the offset of the latest summary.
INDEX_OFFSET = 16
FRAME = struct.Struct("<4sII")  # A record's kind, its payload's length, and the CRC-32 of kind and payload.
LINK = struct.Struct("<QQ")  # Starts a summary: the offsets of the previous one and of its chunk's events, or 0.
PENDING = struct.Struct("<QQ")  # The ring's position after the spilled events, and how many there are.
HEARTBEAT = struct.Struct("<qq")  # The time, and the nanoseconds since Python last drained the ring.

HEADER, CHECKPOINT, EVENTS, NOTES, SUMMARY, STOP = b"HEAD", b"CKPT", b"EVTS", b"NOTE", b"SUMM", b"STOP"
COLLECTIVES, BEAT, SPILL = b"COLL", b"BEAT", b"PEND"

_MAX_PART = 1 << 31
_PART = struct.Struct("<II")  # A part's compressed and original lengths.
_ZSTD = pa.Codec("zstd", 3)


class Record(NamedTuple):
    kind: bytes
    payload: bytes
    offset: int

    @property
    def end(self) -> int:
        return self.offset + FRAME.size + len(self.payload)


def frame(kind: bytes, payload: bytes) -> bytes:
    return FRAME.pack(kind, len(payload), zlib.crc32(payload, zlib.crc32(kind))) + payload


def compress(data: bytes | pa.Buffer) -> bytes:
    """Make one part of a payload."""
    stored = _ZSTD.compress(data, asbytes=True)
    return _PART.pack(len(stored), len(data)) + stored


def decompress(part: bytes) -> bytes:
    _, length = _PART.unpack_from(part)
    if length > _MAX_PART:
        raise ValueError("a part is too large")
    return _ZSTD.decompress(part[_PART.size :], length, asbytes=True)


def pack(meta: Any, *parts: bytes) -> bytes:
    """Make a payload: `meta` as JSON, followed by parts from `compress`."""
    return compress(json.dumps(meta, separators=(",", ":")).encode()) + b"".join(parts)


def unpack(payload: bytes) -> tuple[Any, list[bytes]]:
    parts, at = [], 0
    while at < len(payload):
        end = at + _PART.size + _PART.unpack_from(payload, at)[0]
        parts.append(payload[at:end])
        at = end
    return json.loads(decompress(parts[0])), parts[1:]


class RecordFile:
    """Reads records from a file that may still be growing. It keeps working if the path is replaced."""

    def __init__(self, path: Path, name: str | None = None) -> None:
        name = name or str(path)
        self._descriptor = -1
        try:
            self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # Opening a pipe would otherwise block.
            preamble = os.pread(self._descriptor, PREAMBLE.size, 0)
        except OSError as error:
            raise GpuvizError(f"{name}: {error.strerror}") from None
        if not preamble:
            raise GpuvizError(f"{name}: the file is empty")
        if not MAGIC.startswith(preamble[: len(MAGIC)]):
            raise GpuvizError(f"{name}: not a gpuviz recording")
        if len(preamble) < PREAMBLE.size:
            raise GpuvizError(f"{name}: the file is cut off before its header ends")
        _, version, self.latest_summary = PREAMBLE.unpack(preamble)
        if not 1 <= version <= VERSION:
            raise GpuvizError(f"{name}: format version {version}, but this gpuviz reads up to {VERSION}; upgrade it")
        self.stat = os.fstat(self._descriptor)

    def __del__(self, close: Any = os.close) -> None:  # `os` may already be gone at exit.
        if self._descriptor >= 0:
            close(self._descriptor)

    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def read(self, offset: int, length: int) -> bytes:
        return os.pread(self._descriptor, length, offset)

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

    def next_summary(self, offset: int, limit: int) -> Record | None:
        """Search past damage for the next place from which the file reads again."""
        window = 1 << 20
        for start in range(offset, limit, window):
            data, found = self.read(start, window + len(SUMMARY) - 1), -1
            while (found := data.find(SUMMARY, found + 1)) >= 0:
                if record := self.record_at(start + found, limit):
                    return record
        return None
