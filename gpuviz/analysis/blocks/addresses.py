"""Draws reserved memory as an image, with addresses as rows and time as columns."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuviz.core import select
from gpuviz.core.array_types import Addresses, Blocks, Integers, Numbers, Records, Times
from gpuviz.session.trace import Trace

from .folds import TimeScale

UNRESERVED, FREE, PENDING, FIRST_COLOUR = range(4)
MOST_CHUNKS = 3


class Picture(NamedTuple):
    start: int
    end: int
    bytes: int  # The height. It covers every address that was ever reserved, with the gaps between segments removed.
    addresses: Addresses  # The address that each row shows.
    pixels: NDArray[np.uint8]


def _paint(
    canvas: Integers, addresses: Addresses, times: Times, rows: Records, begin: Times, end: Times, value: Integers | int
) -> None:
    """Mark only the four corners of each rectangle. A cumulative sum along both axes fills them in later."""
    low, high = np.searchsorted(addresses, rows["address"]), np.searchsorted(addresses, rows["address"] + rows["size"])
    left, right = np.searchsorted(times, begin), np.searchsorted(times, end)
    seen = (low < high) & (left < right)
    value = np.broadcast_to(value, seen.shape)[seen].astype(canvas.dtype)
    for row, column, sign in ((low, left, 1), (low, right, -1), (high, left, -1), (high, right, 1)):
        np.add.at(canvas, (row[seen], column[seen]), sign * value)


def picture(
    trace: Trace,
    device: int,
    start: int,
    end: int,
    around: int,
    shape: tuple[int, int],
    colours: Callable[[Blocks], Numbers],
    scale: TimeScale | None = None,
) -> Picture | None:
    """Draw the span, or only a few chunks near `around` if it is long. Returns None if nothing was reserved."""
    starts, chunks = trace.chunks(device)
    first, last = max(bisect_right(starts, start) - 1, 0), bisect_right(starts, end)
    if last - first > MOST_CHUNKS:
        first = min(max(bisect_right(starts, around) - 2, first), last - MOST_CHUNKS)
        last = first + MOST_CHUNKS
        start, end = max(start, starts[first]), min([end, *starts[last : last + 1]])
    ends = [*starts[1:], end + 1]
    replays = [(i, replay) for i in range(first, last) if (replay := trace.replay(chunks[i], device))]
    spans = {i: select(rows := r.spans(), (rows["start"] <= end) & (rows["end"] > start)) for i, r in replays}
    if not sum(map(len, spans.values())):
        return None

    every = np.sort(np.concatenate(list(spans.values())), order="address")
    reach = np.maximum.accumulate(every["address"] + every["size"])
    lows = np.maximum(every["address"], np.append(every["address"][0], reach[:-1]))
    stacked = np.append(0, np.cumsum(reach - lows))
    height, width = shape
    offsets = ((np.arange(height) + 0.5) * stacked[-1] / height).astype(np.int64)
    piece = np.searchsorted(stacked, offsets, "right") - 1
    addresses = lows[piece] + offsets - stacked[piece]
    times = (scale or TimeScale(start)).edges(start, end, 2 * width)[1::2]

    canvas = np.zeros((height + 1, width + 1), np.int16)
    for index, replay in replays:
        rows, blocks = spans[index], replay.blocks(start, end)
        born, freeing, freed, mapped, unmapped = (
            np.clip(column, starts[index], ends[index])
            for column in (
                blocks["allocated_at"],
                blocks["free_requested_at"],
                blocks["freed_at"],
                rows["start"],
                rows["end"],
            )
        )
        colour = colours(blocks)
        _paint(canvas, addresses, times, rows, mapped, unmapped, FREE)
        _paint(canvas, addresses, times, blocks, born, freeing, FIRST_COLOUR - FREE + colour)
        _paint(canvas, addresses, times, blocks, freeing, freed, PENDING - FREE)
    pixels = canvas.cumsum(0, np.int16).cumsum(1, np.int16)[:-1, :-1].astype(np.uint8)
    return Picture(start, end, int(stacked[-1]), addresses, pixels)
