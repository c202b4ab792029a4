"""Blocks over a span of time, and the layout of segments at one moment."""

from __future__ import annotations

from bisect import bisect_right
from typing import NamedTuple

import numpy as np

from gpuviz.analysis.arrays import first_places
from gpuviz.core import BLOCK, NEVER, PINNED, SPAN, Replay, select
from gpuviz.core.array_types import Blocks, Indexes, Numbers, Spans
from gpuviz.session.tables.versions import Table
from gpuviz.session.trace import Trace

STATES = ("live", "pending_free", "free")
LIVE, PENDING_FREE, FREE = range(3)


def blocks_between(
    trace: Trace, device: int, start: int, end: int, *, to_their_ends: bool = True, changing: bool = False
) -> Blocks:
    """Every block that was held at some moment of the span, oldest first.

    With `to_their_ends`, later chunks are read to learn when each block was freed.
    With `changing`, blocks that are live throughout the span are left out.
    """
    starts, chunks = trace.chunks(device)
    finished, carried, first = [], np.zeros(0, BLOCK), max(bisect_right(starts, start) - 1, 0)
    for index in range(first, len(chunks)):
        if index > first and starts[index] > end and not (to_their_ends and len(carried)):
            break
        if (replay := trace.replay(chunks[index], device, needed_until=0)) is None:
            continue
        blocks = replay.blocks(start, end, changing=changing)
        if starts[index] > end and index > first:  # This chunk is read only for the frees of earlier blocks.
            blocks = select(blocks, np.isin(blocks["address"], carried["address"]))
            blocks = blocks.take(np.sort(first_places(blocks["address"])))
        ended = blocks["freed_at"] != NEVER
        finished.append(select(blocks, ended))
        carried = select(blocks, ~ended)
    blocks = np.concatenate([*finished, carried])
    return blocks.take(np.argsort(blocks["allocated_at"], kind="stable"))


def as_known_at(blocks: Blocks, time: int) -> Blocks:
    """The same blocks, without the frees that came after `time`."""
    if time == NEVER:
        return blocks
    known = blocks.copy()
    for column in ("free_requested_at", "freed_at"):
        known[column][known[column] > time] = NEVER
    return known


def live_at(trace: Trace, device: int, time: int) -> Blocks | None:
    """The blocks that are allocated at `time`. None if the events of that moment were trimmed or lost."""
    if (replay := trace.replay_at(device, time)) is None:
        return None
    blocks = replay.blocks(time, time)
    return select(blocks, blocks["free_requested_at"] > time)


class Layout(NamedTuple):
    """A device at one moment. `blocks` includes the free ones, and covers the segments in address order."""

    segments: Spans
    blocks: Blocks
    state: Numbers
    segment_of: Indexes

    def total(self, state: int) -> int:
        return int(self.blocks["size"][self.state == state].sum())

    @property
    def largest_hole(self) -> int:
        return int(self.blocks["size"][self.state == FREE].max(initial=0))


def layout_at(trace: Trace, device: int, time: int) -> Layout | None:
    """A device's segments and blocks at `time`. None if the events of that moment were trimmed or lost."""
    starts, _ = trace.chunks(device)
    if not starts:
        return Layout(np.zeros(0, SPAN), np.zeros(0, BLOCK), np.zeros(0, int), np.zeros(0, int))
    if (replay := trace.replay_at(device, time)) is None:
        return None
    # This is cached because a zoom redraws the screen without moving the cursor. Only this one replay is read.
    time = min(max(time, starts[0]), NEVER - 1)
    return trace.cache.get(Layout, lambda: _layout(replay, time), reads=Table.NONE, given=(replay, replay.now, time))


def _layout(replay: Replay, time: int) -> Layout:
    spans = replay.spans()
    segments = select(spans, (spans["start"] <= time) & (spans["end"] > time))
    segments = segments.take(np.argsort(segments["address"]))
    blocks = replay.tiles(segments, time)
    state = (blocks["free_requested_at"] <= time).astype(np.int8) + (blocks["freed_at"] == 0)
    firsts = np.searchsorted(blocks["address"], segments["address"])
    return Layout(segments, blocks, state, np.repeat(np.arange(len(segments)), np.diff(firsts, append=len(blocks))))


def allocated_after(trace: Trace, device: int, time: int) -> bool:
    starts, chunks = trace.chunks(device)
    for chunk in chunks[max(bisect_right(starts, time) - 1, 0) :][::-1]:
        if chunk.overviews and not chunk.overviews[device].totals.events:
            continue
        replay = trace.replay(chunk, device)
        if replay is None or (replay.blocks(time)["allocated_at"] > time).any():
            return True
    return False


def live_block(trace: Trace, address: int) -> int | None:
    """The start of the block that contains `address` at the end of the recording."""
    for device in (*trace.devices, PINNED):
        blocks = live_at(trace, device, NEVER - 1)
        for start, size in [] if blocks is None else blocks[["address", "size"]].tolist():
            if start <= address < start + size:
                return start
    return None
