"""The compressions that are read, and a way to read them that bounds each call's work."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import pyarrow as pa

from gpuviz.units import GIB, KIB, MIB

_LARGEST_READ = 4 * KIB


class Compression(NamedTuple):
    open: Callable[[Any], Any]
    patience: int  # The bytes that it unpacks in a second or two, even of the slowest input.


_BY_MAGIC = {
    b"\x1f\x8b": Compression(gzip.open, 512 * MIB),
    b"\xfd7zXZ\0": Compression(lzma.open, 384 * MIB),
    **{b"BZh%d" % level: Compression(bz2.open, 128 * MIB) for level in range(1, 10)},
    b"\x28\xb5\x2f\xfd": Compression(lambda raw: pa.CompressedInputStream(raw, "zstd"), 2 * GIB),
}


def compression_of(head: bytes) -> Compression | None:
    return next((compression for magic, compression in _BY_MAGIC.items() if head.startswith(magic)), None)


class SmallReads(io.RawIOBase):
    """Reads a stream a little at a time, and counts the bytes. A decompressor then cannot run far ahead."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self.count = stream, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(min(len(buffer), _LARGEST_READ))
        memoryview(buffer).cast("B")[: len(data)] = data
        self.count += len(data)
        return len(data)
