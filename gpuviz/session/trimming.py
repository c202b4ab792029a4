"""Copies a recording without its oldest events, to keep it under `max_disk`.

The events around an OOM or a hang stay. So do the summaries, though the oldest may be merged.
"""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import BinaryIO, NamedTuple

from gpuviz.errors import GpuvizError
from gpuviz.units import SECOND

from . import records, thinning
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
    # A chunk's size includes its summary, which cannot be merged while the chunk is kept.
    sizes = {i: chunk.end - start for i, chunk in enumerate(chunks) if (start := LINK.unpack_from(chunk.payload)[1])}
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


class _Entry(NamedTuple):
    """One chunk of the copy."""

    events: range  # Its records' offsets in the original. It is empty if they are dropped.
    summary: bytes


def _thinned(entries: list[_Entry], room: int) -> list[_Entry]:
    """Merge summaries until they fit in `room`, oldest first. Chunks that keep their events are left alone."""
    for length in (2, 8, len(entries)):
        excess, result = sum(len(entry.summary) for entry in entries) - room, list[_Entry]()
        for has_events, neighbours in itertools.groupby(entries, key=lambda entry: bool(entry.events)):
            while group := list(itertools.islice(neighbours, length)):
                if not has_events and excess > 0:
                    summary = thinning.merged([entry.summary for entry in group])
                    excess -= sum(len(entry.summary) for entry in group) - len(summary)
                    group = [_Entry(range(0), summary)]
                result += group
        entries = result
    return entries


def write_trimmed(path: Path, output: BinaryIO, latest: int, open_chunk: int, target: int) -> tuple[int, int]:
    """Write a copy of about `target` bytes. Returns the new offsets of the latest summary and of the open chunk."""
    source = RecordFile(path)
    size = source.size()
    header, chunks = source.record_at(records.PREAMBLE.size, size), summaries(source, latest, size)
    if header is None or chunks is None:
        raise GpuvizError(f"{path}: the file was changed by something else")
    for_summaries = min(sum(chunk.end - chunk.offset for chunk in chunks), target // 2)
    kept = _chunks_to_keep(chunks, target - header.end - for_summaries - (size - open_chunk))
    entries = [
        _Entry(
            range(LINK.unpack_from(chunk.payload)[1], chunk.offset) if i in kept else range(0),
            chunk.payload[LINK.size :],
        )
        for i, chunk in enumerate(chunks)
    ]
    preamble = records.PREAMBLE.pack(records.MAGIC, records.VERSION, 0)
    at, latest = output.write(preamble + records.frame(header.kind, header.payload)), 0
    for events, summary in _thinned(entries, for_summaries):
        link = LINK.pack(latest, at if events else 0)
        latest = at = at + output.write(source.read(events.start, len(events)))
        at += output.write(records.frame(records.SUMMARY, link + summary))
    output.write(source.read(open_chunk, size - open_chunk))
    return latest, at
