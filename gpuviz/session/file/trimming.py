"""Copies a recording without its oldest events, to keep it under `max_disk`.

The events around each device's peak, an OOM or a hang stay. So do the summaries, though the oldest may be merged.
"""

from __future__ import annotations

import itertools
from bisect import bisect_right
from pathlib import Path
from typing import BinaryIO, NamedTuple

from gpuviz.core import PINNED
from gpuviz.errors import GpuvizError
from gpuviz.session.tables.rows import Oom, decode
from gpuviz.units import SECOND

from . import records, thinning
from .chunk import Overview, overviews_of
from .records import LINK, Record, RecordFile

_LONG_WAIT = 5 * SECOND
_OF_MEMORY = (records.CHECKPOINT, records.EVENTS, records.NOTES)


def summaries(file: RecordFile, latest: int, limit: int) -> list[Record] | None:
    """All summaries, oldest first, found by following links back from the latest. None if a link is broken."""
    found, offset = [], latest
    while offset:
        record = file.record_at(offset, limit)
        if not record or record.kind != records.SUMMARY or len(record.payload) < LINK.size:
            return None
        found.append(record)
        offset, limit = records.link_of(record.payload).previous, record.offset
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


def _peaks(chunks: list[Record]) -> list[int]:
    """The chunks in which a reader looks for each device's peak. The highest GPU's comes first."""
    tracks: dict[int, list[tuple[int, Overview]]] = {}
    for index, chunk in enumerate(chunks):
        for device, overview in overviews_of(*records.unpack(chunk.payload[LINK.size :])).items():
            tracks.setdefault(device, []).append((index, overview))
    found = []
    for device, track in tracks.items():
        peak = max((overview.totals for _, overview in track), key=lambda totals: totals.peak_allocated)
        index, _ = track[max(bisect_right([overview.start for _, overview in track], peak.peak_at) - 1, 0)]
        if peak.peak_allocated:
            found.append((device >= 0, device != PINNED, peak.peak_allocated, index))
    return list(dict.fromkeys(index for *_, index in sorted(found, reverse=True)))


def _events_of(chunk: Record) -> range:
    """The offsets of a chunk's records. It is empty if they were dropped."""
    return range(records.link_of(chunk.payload).first_record or chunk.offset, chunk.offset)


def _memory_only(file: RecordFile, chunk: Record) -> list[range]:
    """A chunk's records without its collectives. With the next chunk gone, calls in flight would seem never to end."""
    kept = (record for record in file.records(_events_of(chunk).start, chunk.offset) if record.kind in _OF_MEMORY)
    return [range(record.offset, record.end) for record in kept]


def _chunks_to_keep(chunks: list[Record], space: int) -> set[int]:
    """Up to half of the space goes to the latest OOMs and hangs, and the rest to the newest chunks."""
    # A chunk's size includes its summary, which cannot be merged while the chunk is kept.
    sizes = {i: chunk.end - events.start for i, chunk in enumerate(chunks) if (events := _events_of(chunk))}
    kept, spare = set(), space // 2
    for index in sorted(sizes.keys() & _incidents(chunks), reverse=True):
        if sizes[index] <= spare:
            kept.add(index)
            spare -= sizes[index]
            space -= sizes[index]
    for index in sorted(sizes.keys() - kept, reverse=True):
        space -= sizes[index]
        if space < 0:
            break
        kept.add(index)
    return kept


class _Entry(NamedTuple):
    """One chunk of the copy."""

    events: list[range]  # Its records' offsets in the original. It is empty if they are dropped.
    summary: bytes

    @property
    def size(self) -> int:
        return sum(map(len, self.events)) + records.FRAME.size + LINK.size + len(self.summary)


def _thinned(entries: list[_Entry], space: int) -> list[_Entry]:
    """Merge summaries until they fit in `space`, oldest first. Chunks that keep their events are left alone."""
    for length in (2, 8, len(entries)):
        excess, result = sum(len(entry.summary) for entry in entries) - space, list[_Entry]()
        for has_events, neighbours in itertools.groupby(entries, key=lambda entry: bool(entry.events)):
            while group := list(itertools.islice(neighbours, length)):
                if not has_events and excess > 0:
                    summary = thinning.merged([entry.summary for entry in group])
                    excess -= sum(len(entry.summary) for entry in group) - len(summary)
                    group = [_Entry([], summary)]
                result += group
        entries = result
    return entries


def _plan(file: RecordFile, chunks: list[Record], target: int, taken: int, ceiling: int) -> list[_Entry]:
    """Choose the chunks of a copy that already has `taken` bytes.

    Chunks with peaks may take it past `target`, up to `ceiling`. Past that, the least important are dropped too.
    """
    for_summaries = min(sum(chunk.end - chunk.offset for chunk in chunks), target // 2)
    kept = {i: [_events_of(chunks[i])] for i in _chunks_to_keep(chunks, target - for_summaries - taken)}
    peaks = {i: _memory_only(file, chunks[i]) for i in _peaks(chunks) if i not in kept and _events_of(chunks[i])}
    while True:
        events = kept | peaks
        space = ceiling - taken - sum(len(span) for spans in events.values() for span in spans)
        entries = [_Entry(events.get(i, []), chunk.payload[LINK.size :]) for i, chunk in enumerate(chunks)]
        entries = _thinned(entries, min(for_summaries, space * 7 // 8))
        if not peaks or taken + sum(entry.size for entry in entries) <= ceiling:
            return entries
        peaks.popitem()


def write_trimmed(
    path: Path, output: BinaryIO, latest: int, open_chunk: int, target: int, ceiling: int
) -> tuple[int, int]:
    """Write a copy of about `target` bytes. Returns the new offsets of the latest summary and of the open chunk."""
    source = RecordFile(path)
    size = source.size()
    header, chunks = source.record_at(records.PREAMBLE.size, size), summaries(source, latest, size)
    if header is None or chunks is None:
        raise GpuvizError(f"{path}: the file was changed by something else")
    preamble = records.PREAMBLE.pack(records.MAGIC, records.VERSION, 0)
    at, latest = output.write(preamble + records.frame(header.kind, header.payload)), 0
    for events, summary in _plan(source, chunks, target, header.end + size - open_chunk, ceiling):
        link = LINK.pack(latest, at if events else 0)
        latest = at = at + sum(output.write(source.read(span.start, len(span))) for span in events)
        at += output.write(records.frame(records.SUMMARY, link + summary))
    output.write(source.read(open_chunk, size - open_chunk))
    return latest, at
