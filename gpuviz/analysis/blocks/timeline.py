"""Samples memory over time into columns of pixels. The cost grows with the columns, not with the events."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuviz import core
from gpuviz.core import LEVEL, NEVER, PINNED, Replay, Totals
from gpuviz.core.array_types import Blocks, Indexes, Integers, Levels, Mask, Numbers, Records, Scalar, Sizes, Times
from gpuviz.session.file.chunk import Chunk, Overview
from gpuviz.session.file.writer import CHUNK_EVENTS, OVERVIEW_BINS
from gpuviz.session.trace import LOADED_CHUNKS, Trace
from gpuviz.units import SECOND

from .folds import TimeScale
from .grouping import Grouping
from .lifetimes import blocks_between

GROUPS_PER_CHUNK = 24
MOST_SINGLES = 400
# Single allocations are drawn only up to this many chunks and blocks, and this share of busy columns.
SINGLES_CHUNKS, SINGLES_BLOCKS, SINGLES_BUSY_SHARE = 2, 3 * MOST_SINGLES, 0.9
SINGLES_THINNEST = 256  # A block below 1/256 of the highest column would be under a pixel tall.
_LEVEL_FIELDS = LEVEL.itemsize // 8  # NumPy copies plain integers much faster than records.
# Where a chunk's rows are: its two from the totals, its own levels, and which of those is its peak.
_PLACE = np.dtype([(name, np.int64) for name in ("outline", "first", "count", "peak")])
_WIDEST_OVERVIEW = 3 * OVERVIEW_BINS  # A chunk that fills more columns than this is replayed, unless that is slow.
_TOO_COARSE = 12 * OVERVIEW_BINS
_CROWDED = CHUNK_EVENTS * 5 // 4


class Columns(NamedTuple):
    """For each column of pixels, the state at the moment when its allocated bytes were highest."""

    time: Times
    allocated: Sizes
    reserved: Sizes
    groups: Numbers  # The largest groups, largest first.
    stacked: Sizes  # Bytes by column and group. The rest of `allocated` belongs to smaller groups.


class Singles(NamedTuple):
    """Allocations that begin or end on the screen, and the columns in which each is live."""

    blocks: Blocks
    live: Mask


def _with_room(rows: NDArray[Scalar], length: int) -> NDArray[Scalar]:
    if length <= len(rows):
        return rows
    larger = np.zeros((max(length, len(rows) * 3 // 2), *rows.shape[1:]), rows.dtype)
    larger[: len(rows)] = rows
    return larger


class _Overviews:
    """The overviews of one device's finished chunks, joined in one table so that drawing need not visit each chunk.

    Each chunk has two rows that come from its totals: its peak and its end. Its own levels are added on first use.
    """

    def __init__(self) -> None:
        self.levels: Integers = np.zeros((0, _LEVEL_FIELDS), np.int64)
        self._chunk_of: Indexes = np.zeros(0, np.int64)
        self._rows = 0
        self._overviews: list[Overview] = []
        self._places: Records = np.zeros(0, _PLACE)
        self._stacks: dict[Grouping, tuple[int, dict[int, tuple[Numbers, Sizes]]]] = {}

    def __len__(self) -> int:
        return len(self._overviews)

    def _add(self, levels: Integers, chunks: Indexes | int) -> int:
        at, self._rows = self._rows, self._rows + len(levels)
        self.levels, self._chunk_of = (_with_room(each, self._rows) for each in (self.levels, self._chunk_of))
        self.levels[at : self._rows], self._chunk_of[at : self._rows] = levels, chunks
        return at

    def extend(self, chunks: list[Chunk], device: int) -> None:
        if not (new := [chunk.overviews[device] for chunk in chunks[len(self) :] if chunk.overviews is not None]):
            return
        rows = [
            (max(t.peak_at, o.start), t.peak_allocated, t.peak_reserved, o.end, t.allocated, t.reserved)
            for o in new
            for t in [o.totals]
        ]
        at = self._add(np.array(rows, np.int64).reshape(-1, _LEVEL_FIELDS), len(self) + np.arange(len(new)).repeat(2))
        self._places = _with_room(self._places, len(self) + len(new))
        self._places["outline"][len(self) :][: len(new)] = at + 2 * np.arange(len(new))
        self._overviews += new

    def _load(self, chunks: Indexes) -> None:
        for index in np.unique(chunks[self._places["count"][chunks] == 0]).tolist():
            levels = self._overviews[index].levels
            at = self._add(levels.view(np.int64).reshape(-1, _LEVEL_FIELDS), index)
            self._places[index] = self._places["outline"][index], at, len(levels), levels["allocated"].argmax()

    def rows_of(self, chunks: Indexes, in_detail: Mask) -> Indexes:
        """The rows of these chunks in `levels`: all of them where `in_detail`, and otherwise just the two."""
        self._load(chunks[in_detail])
        places = self._places[chunks]
        firsts, counts = (
            np.where(in_detail, places["first"], places["outline"]),
            np.where(in_detail, places["count"], 2),
        )
        return np.repeat(firsts - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())

    def stacked(self, grouping: Grouping, rows: Indexes) -> tuple[Numbers, Sizes]:
        """The groups and their bytes at those rows. A chunk is split into groups on first use."""
        version, known = self._stacks.get(grouping, (None, {}))
        if version != grouping.version:
            _, known = self._stacks[grouping] = grouping.version, {}
        chunks = self._chunk_of[rows]
        self._load(chunks)
        places = self._places[chunks]
        own = np.select(
            [rows == places["outline"], rows == places["outline"] + 1],
            [places["peak"], places["count"] - 1],
            rows - places["first"],
        )
        for index in set(chunks.tolist()) - known.keys():
            changes, count = self._overviews[index].changes(), int(self._places["count"][index])
            known[index] = core.stack(changes, grouping.of_owner, count, GROUPS_PER_CHUNK)
        found = [known[index] for index in chunks.tolist()]
        return np.array([names for names, _ in found]), np.array(
            [sizes[row] for (_, sizes), row in zip(found, own.tolist(), strict=True)]
        )


def _highest_in_each(column: Indexes, levels: Levels, count: int) -> tuple[Indexes, Sizes]:
    """For each column, the index of its highest level, and its highest reserved bytes.

    A column with no level of its own gets the last one before it.
    """
    entering = np.searchsorted(column, np.arange(count)) - 1
    chosen, reserved = entering.copy(), np.where(entering >= 0, levels["reserved"][entering], 0)
    firsts = np.flatnonzero(np.diff(column, prepend=-2))
    highest = np.repeat(np.maximum.reduceat(levels["allocated"], firsts), np.diff(firsts, append=len(column)))
    tops = np.flatnonzero((levels["allocated"] == highest) & (column >= 0))[::-1]
    chosen[column[tops]] = tops
    shown = column[firsts] >= 0
    reserved[column[firsts][shown]] = np.maximum.reduceat(levels["reserved"], firsts)[shown]
    return chosen, reserved


def _is_crowded(chunk: Chunk, device: int) -> bool:
    """Whether a finished chunk is longer than usual, as it is when very many blocks are live."""
    return chunk.overviews is not None and chunk.overviews[device].totals.events > _CROWDED


def _needs_replay(chunk: Chunk, device: int, shown: float, whole: float) -> bool:
    """Whether its overview is too coarse for a chunk that is `whole` columns wide, of which some are `shown`."""
    return whole > _TOO_COARSE or (shown > _WIDEST_OVERVIEW and not _is_crowded(chunk, device))


def _sample(replay: Replay, pieces: list[tuple[int, int, int]], until: int) -> Levels:
    """`until` is where the next chunk begins. Sampling past it would show this chunk's last level, which is stale."""
    if len(pieces) == 1:
        return replay.sample(*pieces[0])
    # A piece's bins do not line up with the columns. With twice as many, each column still holds a whole one.
    return np.concatenate([replay.sample(start, end, 2 * count) for start, end, count in pieces if start < until])


def columns(
    trace: Trace,
    device: int,
    grouping: Grouping,
    start: int,
    end: int,
    count: int,
    bands: int,
    scale: TimeScale | None = None,
) -> Columns:
    """Sample the span into `count` columns of equal width on `scale`, each split among the `bands` largest groups."""
    (starts, chunks), scale = trace.chunks(device), scale or TimeScale(start)
    first, last = max(bisect_right(starts, start) - 1, 0), bisect_right(starts, end)
    left, density = scale.position(start), count / (scale.position(end) - scale.position(start) + 1)
    bounds = scale.position(np.array([*starts, trace.end][first : last + 1], np.int64))
    whole, widths = (np.diff(each) * density for each in (bounds, bounds.clip(left, scale.position(end))))
    widest = (first + i for i in np.argsort(-widths)[: LOADED_CHUNKS - 1].tolist() if widths[i] > 0)
    wide = {i for i in widest if _needs_replay(chunks[i], device, widths[i - first], whole[i - first])}
    if len(chunks) == last - first == 1:  # A recording's only chunk is replayed for the cursor anyway.
        wide = {0}

    overviews = trace.cache.keep((_Overviews, device), _Overviews)
    parts: list[Integers] = []
    # For each part: its rows among the overviews or, if it was replayed, its groups and their bytes.
    sources: list[Indexes | tuple[Numbers, Sizes]] = []
    # Where several chunks share each column, only their peaks can be seen. The two at the edges may be cut, though.
    in_detail = (widths >= 1) | (last - first <= count)
    in_detail[:1] = in_detail[-1:] = True
    with trace.decoding():
        overviews.extend(chunks, device)
        finished, begin = len(overviews), first
        for index in [*sorted(wide | set(range(max(finished, first), last))), last]:
            replay = trace.replay(chunks[index], device) if index < last else None
            if replay or index == last:
                passed = np.arange(begin, min(index, finished))
                sources.append(outlined := overviews.rows_of(passed, in_detail[passed - first]))
                parts.append(overviews.levels[outlined].ravel())
                begin = index + 1
            if replay:
                until = starts[index + 1] if index + 1 < len(starts) else NEVER
                samples = _sample(replay, scale.pieces(start, end, count), until)
                parts.append(samples.view(np.int64))
                sources.append(grouping.stack(replay, samples, GROUPS_PER_CHUNK))
        levels = np.concatenate(parts).view(LEVEL)
        levels = levels[: np.searchsorted(levels["time"], end, "right")]
        if not len(levels):
            time, allocated, held = np.zeros((3, count), np.int64)
            return Columns(time, allocated, held, np.zeros(0, np.int64), np.zeros((count, 0), np.int64))
        column = np.floor(np.maximum(scale.position(levels["time"]) - left, -1) * density).astype(np.int64)
        chosen, reserved = _highest_in_each(column, levels, count)

        names, values = np.full((count, GROUPS_PER_CHUNK), -1), np.zeros((count, GROUPS_PER_CHUNK), np.int64)
        offsets = np.cumsum([0, *map(len, parts)]) // _LEVEL_FIELDS
        cuts = np.searchsorted(chosen, offsets)
        for part in np.flatnonzero(np.diff(cuts)).tolist():
            source, shown = sources[part], slice(cuts[part], cuts[part + 1])
            rows = chosen[shown] - offsets[part]
            if isinstance(source, tuple):
                source_groups, sizes = source
                names[shown], values[shown] = source_groups, sizes[rows]
            else:
                names[shown], values[shown] = overviews.stacked(grouping, source[rows])

    # Sizes are squared so that a group with a brief, tall spike still gets a colour.
    weight = np.bincount(names.ravel() + 1, np.square(values.ravel(), dtype=float))[1:]
    groups = np.argsort(-weight, kind="stable")[: min(bands, np.count_nonzero(weight))]
    stacked = np.zeros((count, len(groups)), np.int64)
    for band, group in enumerate(groups):
        stacked[:, band] = np.where(names == group, values, 0).sum(axis=1)
    picked, known = levels.take(chosen), chosen >= 0
    return Columns(picked["time"] * known, picked["allocated"] * known, reserved, groups, stacked)


def held_at(trace: Trace, device: int, grouping: Grouping, time: int) -> dict[int, int] | None:
    """Each group's live bytes at `time`. None if the events of that moment were trimmed or lost."""
    if (replay := trace.replay_at(device, time)) is None:
        return None
    moment = np.array([(max(time, trace.chunks(device).starts[0]), 0, 0)], LEVEL)
    groups, (sizes,) = grouping.stack(replay, moment, len(grouping.names))
    return dict(zip(groups[sizes > 0].tolist(), sizes[sizes > 0].tolist(), strict=True))


def first_activity(trace: Trace) -> int:
    """Where the time axis starts. Importing torch and starting CUDA are left out, since they can dwarf the rest."""
    starts = [start for device in (*trace.devices, PINNED) for start in trace.chunks(device).starts[:1]]
    starts += [group.created_at for group in trace.notes.groups.values()]
    pinned = trace.notes.pinned.rows
    starts += pinned["time"][pinned["peak_held"] > 0][:1].tolist()
    return max(min(starts, default=trace.end), trace.start)


def last_activity(trace: Trace) -> int:
    """Where the time axis ends. An idle kernel keeps recording, which would squeeze its work into a corner."""
    notes = trace.notes
    if any(span.end is None for span in notes.ranges.values()) or trace.collectives.any_in_flight:
        return trace.end
    times = [span.end or 0 for span in notes.ranges.values()] + notes.pinned.rows["time"][-1:].tolist()
    times += notes.steps.rows["time"][-1:].tolist() + notes.host_errors.rows["time"][-1:].tolist()
    if not notes.info.get("kernel"):  # A script can fill the host's memory with no tensor.
        times += notes.host.rows["time"][notes.host.rows["resident"] > notes.host.rows["free"]][-1:].tolist()
    return max([trace.last_event, *times, *(gap.end for gap in notes.gaps[-1:])])


def totals_until(trace: Trace, device: int, time: int | None) -> Totals:
    """The totals as they stood at `time`, or at the end for None. Events are counted in whole chunks."""
    if time is None or time >= trace.last_event + SECOND:
        return trace.totals(device)
    (starts, chunks), totals = trace.chunks(device), Totals(0, 0, 0, trace.start, 0, 0)
    if not (begun := bisect_right(starts, time)):
        return totals
    for chunk in chunks[: begun - 1]:
        totals = totals.then((chunk.overviews or {})[device].totals)
    chunk, replay = chunks[begun - 1], trace.replay(chunks[begun - 1], device)
    levels = replay.sample(starts[begun - 1], time, 1) if replay else (chunk.overviews or {})[device].levels
    if not len(levels := levels[levels["time"] <= time]):
        return totals
    allocated, reserved = levels[["allocated", "reserved"]][-1].tolist()
    peak_at, peak = levels[["time", "allocated"]][levels["allocated"].argmax()].tolist()
    return totals.then(Totals(0, allocated, reserved, peak_at, peak, int(levels["reserved"].max())))


def chunks_spanned(trace: Trace, device: int, start: int, end: int) -> int:
    starts, _ = trace.chunks(device)
    return bisect_right(starts, end) - max(bisect_left(starts, start) - 1, 0)


def singles(trace: Trace, device: int, start: int, end: int, shown: Columns) -> Singles | None:
    """The allocations to draw as separate shapes. None if the span holds too many to tell apart."""
    is_busy = len(np.unique(shown.time)) > len(shown.time) * SINGLES_BUSY_SHARE
    if is_busy or chunks_spanned(trace, device, start, end) > SINGLES_CHUNKS:
        return None
    starts, chunks = trace.chunks(device)
    for chunk in chunks[max(bisect_right(starts, start) - 1, 0) : bisect_right(starts, end)]:
        times = (chunk.overviews or {})[device].levels["time"] if _is_crowded(chunk, device) else np.zeros(0)
        if np.count_nonzero((start < times) & (times < end)) > OVERVIEW_BINS // 8:
            return None  # So much of the chunk is on the screen that a replay would be wasted.
    blocks = blocks_between(trace, device, start, end, to_their_ends=False, changing=True)
    if len(blocks) > SINGLES_BLOCKS:
        return None
    blocks = core.select(blocks, blocks["size"] * SINGLES_THINNEST >= shown.allocated.max())
    blocks = blocks.take(np.argsort(-blocks["size"], kind="stable")[:MOST_SINGLES])
    # The longest-lived are drawn lowest, so that few shapes have to move down when a block is freed.
    blocks = blocks.take(np.lexsort((-blocks["free_requested_at"], np.maximum(blocks["allocated_at"], start))))
    live = (blocks["allocated_at"][:, None] <= shown.time) & (shown.time < blocks["free_requested_at"][:, None])
    return Singles(blocks, live & (shown.time > 0))
