"""Copies a recording without its oldest events, to keep it under `max_disk`.

Every chunk's summary stays, and so do the events around an OOM or a hang.
"""

from __future__ import annotations

from pathlib import Path
from typing import BinaryIO

from gpuviz.errors import GpuvizError
from gpuviz.units import SECOND

from . import records
from .records import LINK, Record, RecordFile
from .rows import Oom, decode

_LONG_WAIT = 5 * SECOND


def summaries(file: RecordFile, latest: int, limit: int) -> list[Record] | None:
    """All summaries, oldest first, found by following links back from the latest. None if a link is broken."""
    found, offset = [], latest
    while offset:
        record = file.record_at(offset, limit)
        if not record or record.kind != records.SUMMARY or len(record.payload) < LINK.size:
            return None
        found.append(record)
        offset, limit = LINK.unpack_from(record.payload)[0], record.offset
    return found[::-1]


def _incidents(chunks: list[Record]) -> set[int]:
    """The chunks that hold an OOM, or the last call before a hang. A hang may show only in a later chunk."""
    found, last_issued_in = set(), 0
    for index, chunk in enumerate(chunks):
        meta, _ = records.unpack(chunk.payload[LINK.size :])
        if any(isinstance(note, Oom) for note in decode(meta["notes"])):
            found.add(index)
        if calls := meta.get("collectives"):
            last_issued_in = index if calls["new"] else last_issued_in
            if calls["open"] and meta["time"] - calls["end"] > _LONG_WAIT:
                found.add(last_issued_in)
    return found


def _chunks_to_keep(chunks: list[Record], room: int) -> set[int]:
    """Up to half of the room goes to the latest OOMs and hangs, and the rest to the newest chunks."""
    sizes = {i: chunk.offset - start for i, chunk in enumerate(chunks) if (start := LINK.unpack_from(chunk.payload)[1])}
    kept, spare = set(), room // 2
    for index in sorted(sizes.keys() & _incidents(chunks), reverse=True):
        if sizes[index] <= spare:
            kept.add(index)
            spare -= sizes[index]
            room -= sizes[index]
    for index in sorted(sizes.keys() - kept, reverse=True):
        room -= sizes[index]
        if room < 0:
            break
        kept.add(index)
    return kept


def write_trimmed(path: Path, output: BinaryIO, latest: int, open_chunk: int, target: int) -> tuple[int, int]:
    """Write a copy of about `target` bytes. Returns the new offsets of the latest summary and of the open chunk."""
    source = RecordFile(path)
    size = source.size()
    header, chunks = source.record_at(records.PREAMBLE.size, size), summaries(source, latest, size)
    if header is None or chunks is None:
        raise GpuvizError(f"{path}: the file was changed by something else")
    fixed = header.end + sum(chunk.end - chunk.offset for chunk in chunks) + size - open_chunk
    kept = _chunks_to_keep(chunks, target - fixed)
    preamble = records.PREAMBLE.pack(records.MAGIC, records.VERSION, 0)
    at, latest = output.write(preamble + records.frame(header.kind, header.payload)), 0
    for index, chunk in enumerate(chunks):
        detail = at if index in kept else 0
        if detail:
            start = LINK.unpack_from(chunk.payload)[1]
            at += output.write(source.read(start, chunk.offset - start))
        payload = LINK.pack(latest, detail) + chunk.payload[LINK.size :]
        latest = at
        at += output.write(records.frame(records.SUMMARY, payload))
    output.write(source.read(open_chunk, size - open_chunk))
    return latest, at
