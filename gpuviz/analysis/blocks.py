"""Blocks over a span of time, and the layout of segments at one moment."""

from __future__ import annotations

from bisect import bisect_right
from typing import NamedTuple

import numpy as np

from ..core import BLOCK, NEVER, PINNED, SPAN, Replay, Rows, select
from ..session.trace import Trace

STATES = ("live", "pending_free", "free")
LIVE, PENDING_FREE, FREE = range(3)


def blocks_between(
    trace: Trace, device: int, start: int, end: int, *, to_their_ends: bool = True, changing: bool = False
) -> Rows:
    """Each block held at some moment of the span, once, oldest first.

    Without `to_their_ends`, no chunk after the span is read, and blocks that outlive its chunks seem never freed.
    With `changing`, blocks that are live throughout the span are left out.
    """
    starts, chunks = trace.chunks(device)
    finished, carried, first = [], np.zeros(0, BLOCK), max(bisect_right(starts, start) - 1, 0)
    for index in range(first, len(chunks)):
        if index > first and starts[index] > end and not (to_their_ends and len(carried)):
            break
        if (replay := trace.replay(chunks[index], device)) is None:
            continue
        blocks = replay.blocks(start, end, changing=changing)
        if starts[index] > end and index > first:  # here only to learn how the carried ones end
            blocks = select(blocks, np.isin(blocks["address"], carried["address"]))
            blocks = blocks.take(np.sort(np.unique(blocks["address"], return_index=True)[1]))
        ended = blocks["freed_at"] != NEVER
        finished.append(select(blocks, ended))
        carried = select(blocks, ~ended)
    blocks = np.concatenate([*finished, carried])
    return blocks.take(np.argsort(blocks["allocated_at"], kind="stable"))


def live_at(trace: Trace, device: int, time: int) -> Rows | None:
    """None where the detail is gone."""
    if (replay := trace.replay_at(device, time)) is None:
        return None
    blocks = replay.blocks(time, time)
    return select(blocks, blocks["free_requested_at"] > time)


class Layout(NamedTuple):
    """A device at one moment. `blocks` tile the segments in address order, free ones too."""

    segments: Rows
    blocks: Rows
    state: Rows
    segment_of: Rows

    def total(self, state: int) -> int:
        return int(self.blocks["size"][self.state == state].sum())

    @property
    def largest_hole(self) -> int:
        return int(self.blocks["size"][self.state == FREE].max(initial=0))


def layout_at(trace: Trace, device: int, time: int) -> Layout | None:
    """None where the detail is gone."""
    starts, _ = trace.chunks(device)
    if not starts:
        return Layout(np.zeros(0, SPAN), np.zeros(0, BLOCK), np.zeros(0, int), np.zeros(0, int))
    if (replay := trace.replay_at(device, time)) is None:
        return None
    # The latest is kept, so that a zoom, which leaves the cursor where it is, does not lay out every block again.
    question = replay, replay.now, min(max(time, starts[0]), NEVER - 1)
    if trace.derived.get(Layout, [None])[0] != question:
        trace.derived[Layout] = question, _layout(replay, question[2])
    return trace.derived[Layout][1]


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
    """Where the block begins that holds `address` at the end."""
    for device in (*trace.devices, PINNED):
        blocks = live_at(trace, device, NEVER - 1)
        for start, size in [] if blocks is None else blocks[["address", "size"]].tolist():
            if start <= address < start + size:
                return start
    return None
