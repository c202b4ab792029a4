"""The most memory that each of the user's lines has held at once, counting all that it called."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass

import numpy as np

from gpuviz.analysis.attribution.listing import Listing
from gpuviz.analysis.attribution.shapes import forms_by_owner
from gpuviz.core import select
from gpuviz.core.array_types import Blocks
from gpuviz.session.tables.versions import Table
from gpuviz.session.trace import Trace

MOST_CHUNKS = 8  # A longer recording replays only this many chunks, and the one with the device's peak.


@dataclass
class LinePeak:
    bytes: int
    time: int
    blocks: Blocks
    _forms: tuple[object, Counter[str]] = (None, Counter())

    def forms(self, trace: Trace) -> Counter[str]:
        """Its bytes by dtype and shape, which may be learnt after the peak."""
        if self._forms[0] != (version := trace.versions.of(Table.SHAPES | Table.TENSORS)):
            self._forms = version, sum(forms_by_owner(trace, self.blocks).values(), Counter())
        return self._forms[1]


class LinePeaks:
    """Follows one device of a growing recording, and reads each span of it once."""

    def __init__(self, trace: Trace, device: int) -> None:
        self.trace, self.device = trace, device
        self._start_again()

    def _start_again(self) -> None:
        self.by_key: dict[int, LinePeak] = {}
        self.is_complete = True  # Otherwise some of the recording was not read, and a line may have held more.
        self._read_until, self._renames = 0, self.trace.notes.renames

    def read_until(self, end: int, listing: Listing) -> None:
        trace, device = self.trace, self.device
        if end < self._read_until or self._renames != trace.notes.renames:
            self._start_again()
        starts, chunks = trace.chunks(device)
        first, last, at_peak = (
            max(bisect_right(starts, time) - 1, 0) for time in (self._read_until, end, trace.totals(device).peak_at)
        )
        chosen = {*np.linspace(first, last, MOST_CHUNKS).round().astype(int).tolist(), min(max(at_peak, first), last)}
        self.is_complete &= len(chosen) > last - first
        for index in sorted(chosen) if chunks else ():
            if (replay := trace.replay(chunks[index], device)) is None:
                self.is_complete = False
            elif (until := min(replay.now, end)) > self._read_until:
                since = max(self._read_until, starts[index])
                self._read(replay.blocks(since, max(until, since)), since, until, listing)
                self._read_until = until

    def _read(self, blocks: Blocks, start: int, end: int, listing: Listing) -> None:
        blocks = select(blocks, blocks["free_requested_at"] > start)
        born, freed, sizes = blocks["allocated_at"].clip(start), blocks["free_requested_at"], blocks["size"].astype(int)
        times = np.concatenate([freed, born])  # At one time, a free comes before an allocation.
        order = np.argsort(times, kind="stable")[: int((times <= max(end, start)).sum())]
        times, changes, block_of = times[order], np.concatenate([-sizes, sizes])[order], order % max(len(blocks), 1)
        numbers, owner_of = np.unique(blocks["owner"], return_inverse=True)
        by_key: dict[int, list[int]] = {}
        for index, number in enumerate(numbers.tolist()):
            for key in listing.keys.get(number, ()):
                by_key.setdefault(key, []).append(index)
        owner_of_change = owner_of[block_of]
        for key, indexes in by_key.items():
            (is_theirs := np.zeros(len(numbers), bool))[indexes] = True
            theirs = np.flatnonzero(is_theirs[owner_of_change])
            held, earlier = np.cumsum(changes[theirs]), self.by_key.get(key)
            if held.max(initial=0) > (earlier.bytes if earlier else 0):
                time = int(times[theirs[held.argmax()]])
                live = select(blocks, is_theirs[owner_of] & (born <= time) & (freed > time))
                self.by_key[key] = LinePeak(int(held.max()), time, live)
