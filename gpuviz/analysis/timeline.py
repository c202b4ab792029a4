"""Memory over time at the screen's resolution. The work grows with the columns, not with the events."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from typing import NamedTuple

import numpy as np

from .. import core
from ..core import LEVEL, Rows, select
from ..session.chunk import Chunk
from ..session.trace import LOADED_CHUNKS, Trace
from ..session.writer import OVERVIEW_BINS
from .blocks import blocks_between
from .owners import Grouping

GROUPS_PER_CHUNK = 24
MOST_SINGLES = 400
_WIDEST_OVERVIEW = 3 * OVERVIEW_BINS  # columns; a chunk that is wider than this is replayed


class Columns(NamedTuple):
    """One entry a column of pixels, each the state at the moment when the column's allocated bytes were highest."""

    time: Rows
    allocated: Rows
    reserved: Rows
    groups: Rows  # the largest, largest first
    stacked: Rows  # bytes by column and group; the rest of `allocated` belongs to smaller groups


class Singles(NamedTuple):
    """Allocations that begin or end on the screen, and the columns in which each is live."""

    blocks: Rows
    live: Rows


def _overview_stack(trace: Trace, chunk: Chunk, device: int, grouping: Grouping) -> tuple[Rows, Rows]:
    key = chunk, device, grouping
    if key not in trace.derived or trace.derived[key][0] != grouping.version:
        overview = (chunk.overviews or {})[device]
        stacked = core.stack(overview.changes(), grouping.of_owner, len(overview.levels), GROUPS_PER_CHUNK)
        trace.derived[key] = grouping.version, stacked
    return trace.derived[key][1]


def _highest_in_each(column: Rows, levels: Rows, count: int) -> tuple[Rows, Rows]:
    """For each column, the index of its highest level or else of the one left standing, and its highest reserved."""
    entering = np.searchsorted(column, np.arange(count)) - 1
    chosen, reserved = entering.copy(), np.where(entering >= 0, levels["reserved"][entering], 0)
    firsts = np.flatnonzero(np.diff(column, prepend=-2))
    highest = np.repeat(np.maximum.reduceat(levels["allocated"], firsts), np.diff(firsts, append=len(column)))
    tops = np.flatnonzero((levels["allocated"] == highest) & (column >= 0))[::-1]
    chosen[column[tops]] = tops
    shown = column[firsts] >= 0
    reserved[column[firsts][shown]] = np.maximum.reduceat(levels["reserved"], firsts)[shown]
    return chosen, reserved


def columns(trace: Trace, device: int, grouping: Grouping, start: int, end: int, count: int, bands: int) -> Columns:
    starts, chunks = trace.chunks(device)
    first, last = max(bisect_right(starts, start) - 1, 0), bisect_right(starts, end)
    edges = np.clip(np.array([*starts[first:last], trace.end], np.int64), start, end)
    widths = np.diff(edges) * (count / (end - start + 1))
    wide = {first + i for i in np.argsort(-widths)[: LOADED_CHUNKS - 1].tolist() if widths[i] > _WIDEST_OVERVIEW}

    parts: list[Rows] = []
    detailed: dict[int, tuple[Rows, Rows]] = {}
    with trace.decoding():
        for index in range(first, last):
            chunk = chunks[index]
            replay = trace.replay(chunk, device) if index in wide or chunk.overviews is None else None
            if replay:
                parts.append(replay.sample(start, end, count))
                detailed[index] = grouping.stack(replay, parts[-1], GROUPS_PER_CHUNK)
            else:
                parts.append((chunk.overviews or {})[device].levels)
        levels = np.concatenate([part.view(np.int64) for part in parts] or [np.zeros(0, np.int64)]).view(LEVEL)
        levels = levels[: np.searchsorted(levels["time"], end, "right")]
        if not len(levels):
            time, allocated, reserved = np.zeros((3, count), np.int64)
            return Columns(time, allocated, reserved, np.zeros(0, np.int64), np.zeros((count, 0), np.int64))
        column = np.floor(np.maximum(levels["time"] - start, -1) * (count / (end - start + 1))).astype(np.int64)
        chosen, reserved = _highest_in_each(column, levels, count)

        names, values = np.full((count, GROUPS_PER_CHUNK), -1), np.zeros((count, GROUPS_PER_CHUNK), np.int64)
        offsets = np.cumsum([0, *map(len, parts)])
        bounds = np.searchsorted(chosen, offsets)
        for part in np.flatnonzero(np.diff(bounds)).tolist():
            index, shown = first + part, slice(bounds[part], bounds[part + 1])
            names[shown], table = detailed.get(index) or _overview_stack(trace, chunks[index], device, grouping)
            values[shown] = table[chosen[shown] - offsets[part]]

    weight = np.bincount(names.ravel() + 1, np.square(values.ravel(), dtype=float))[1:]  # squared: spikes count
    groups = np.argsort(-weight, kind="stable")[: min(bands, np.count_nonzero(weight))]
    stacked = np.zeros((count, len(groups)), np.int64)
    for band, group in enumerate(groups):
        stacked[:, band] = np.where(names == group, values, 0).sum(axis=1)
    picked, known = levels.take(chosen), chosen >= 0
    return Columns(picked["time"] * known, picked["allocated"] * known, reserved, groups, stacked)


def chunks_spanned(trace: Trace, device: int, start: int, end: int) -> int:
    starts, _ = trace.chunks(device)
    return bisect_right(starts, end) - max(bisect_left(starts, start) - 1, 0)


def singles(trace: Trace, device: int, start: int, end: int, shown: Columns) -> Singles | None:
    """None while there are too many to tell apart."""
    if chunks_spanned(trace, device, start, end) > 2 or len(np.unique(shown.time)) > len(shown.time) * 0.9:
        return None
    blocks = blocks_between(trace, device, start, end, to_their_ends=False)
    blocks = select(blocks, (blocks["allocated_at"] > start) | (blocks["free_requested_at"] <= end))
    if len(blocks) > 3 * MOST_SINGLES:
        return None
    blocks = blocks.take(np.argsort(-blocks["size"], kind="stable")[:MOST_SINGLES])
    # The longest-lived lie lowest, so that fewer have to shift when one below them goes.
    blocks = blocks.take(np.lexsort((-blocks["free_requested_at"], np.maximum(blocks["allocated_at"], start))))
    live = (blocks["allocated_at"][:, None] <= shown.time) & (shown.time < blocks["free_requested_at"][:, None])
    return Singles(blocks, live & (shown.time > 0))
