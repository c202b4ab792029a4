"""Rejects a small .gpuviz file whose records would expand past a limit, from the lengths that they declare."""

from __future__ import annotations

import zlib

from gpuviz.errors import GpuvizError
from gpuviz.units import GIB, MIB, format_size

from . import records
from .records import FRAME, JSON_ALLOWANCE, KINDS, LINK, MOST_EXPANSION, PART, RecordFile

SMALL_FILE = 64 * MIB
_COLUMNS_ALLOWANCE, _MOST_IN_ALL = GIB, 16 * GIB
_ORDINARY = 16  # A record that expands less is not worth a checksum, since a wrong length there can do no harm.


def _declared(payload: memoryview) -> list[int]:
    """The original length of each part."""
    lengths, at = [], 0
    while at + PART.size <= len(payload):
        stored, length = PART.unpack_from(payload, at)
        lengths.append(length)
        at += PART.size + stored
    return lengths


def _totals(data: bytes) -> tuple[int, int]:
    """The bytes of JSON and of columns. Like a reader, this searches on past damage."""
    in_json = in_columns = at = 0
    view = memoryview(data)
    while (found := KINDS.search(data, at)) and found.start() + FRAME.size <= len(data):
        kind, length, checksum = FRAME.unpack_from(data, found.start())
        start, at = found.start() + FRAME.size, found.end()
        if start + length > len(data):
            continue
        if kind not in (records.BEAT, records.SPILL):
            payload = view[start : start + length]
            lengths = _declared(payload[LINK.size :] if kind == records.SUMMARY else payload)
            if sum(lengths) > _ORDINARY * length and zlib.crc32(payload, zlib.crc32(kind)) != checksum:
                continue
            in_json, in_columns = in_json + sum(lengths[:1]), in_columns + sum(lengths[1:])
        at = start + length
    return in_json, in_columns


def check_expansion(file: RecordFile, name: str, size: int) -> None:
    """Each part has a limit too, but thousands of parts that are each within theirs would take minutes to read."""
    if size > SMALL_FILE:
        return
    in_json, in_columns = _totals(file.read(0, size))
    for total, limit in (
        (in_json, JSON_ALLOWANCE + MOST_EXPANSION * size),
        (in_columns, _COLUMNS_ALLOWANCE + MOST_EXPANSION * size),
        (in_json + in_columns, _MOST_IN_ALL),
    ):
        if total > limit:
            raise GpuvizError(f"{name}: its {format_size(size)} expand past the limit of {format_size(limit)}")
