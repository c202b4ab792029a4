"""Tables with a row for each rank: how late it was in each step, and its memory over time."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from typing import NamedTuple

import numpy as np

from gpuviz.analysis.ranks.calls.matching import CALL_TABLES, UNTIL_THE_NEXT_CALL
from gpuviz.core.array_types import Floats, Indexes, Numbers, Times
from gpuviz.session.trace import Trace
from gpuviz.units import SECOND

from .calls.clocks import offsets
from .calls.matching import MatchedCalls
from .hangs.findings import DEFAULT_HANG_AFTER
from .stragglers.findings import straggler_sets
from .stragglers.lateness import Arrivals, lateness_of
from .stragglers.outliers import NOTICEABLE


class LatenessGrid(NamedTuple):
    ranks: list[int]
    unit: str  # "step", or "collective" for a job with no optimizer
    numbers: Numbers  # Each column's step, as in `session.steps()`, or its sequence number.
    ends: Times  # When each column ends, on the run's clock.
    # By rank and column, how long the rank kept the others waiting, in nanoseconds. A straggler's row adds up to the
    # figure in its finding.
    late: Floats


def lateness_grid(matched: MatchedCalls, patience: int = DEFAULT_HANG_AFTER * SECOND) -> LatenessGrid | None:
    return matched.cache.get(
        LatenessGrid,
        lambda: _lateness_grid(matched, patience),
        reads=CALL_TABLES,
        given=patience,
        lag=UNTIL_THE_NEXT_CALL,
    )


def _columns(matched: MatchedCalls, arrivals: Arrivals) -> tuple[str, Numbers, Times]:
    """The unit, and each column's number and end, from the busiest group."""
    rank, times = arrivals.group.ranks[0], np.maximum.accumulate(arrivals.last)
    notes, issued = matched.members[rank].trace.notes, np.maximum.accumulate(arrivals.issued(rank))
    numbers, ends = notes.step_numbers(), notes.steps.rows["time"]
    if (kept := ends >= issued[0]).sum() < 2:
        return "collective", arrivals.sequences, times
    # A GPU runs behind its host, so a step lasts until the collectives that were issued in it have started.
    last_call = times[np.searchsorted(issued, ends[kept], "right") - 1]
    return "step", numbers[kept], np.maximum(ends[kept] - offsets(matched.run)[rank], last_call)


def _lateness_grid(matched: MatchedCalls, patience: int) -> LatenessGrid | None:
    lateness = lateness_of(matched)
    met = [arrivals for arrivals in lateness.arrivals.values() if len(arrivals.last)]
    if not met:
        return None
    ranks = sorted({rank for arrivals in met for rank in arrivals.group.ranks})
    unit, numbers, ends = _columns(matched, max(met, key=lambda arrivals: len(arrivals.last)))
    late = np.zeros((len(ranks), len(ends)))

    def column_of(times: Times) -> Indexes:
        return np.minimum(np.searchsorted(ends, times), len(ends) - 1)

    # One delay makes a rank late in several calls in a row, so a cell holds the longest and not the sum.
    for group, starts in lateness.own.items():
        column = column_of(np.maximum.accumulate(lateness.arrivals[group].last[starts.columns]))
        firsts = np.flatnonzero(np.diff(column, prepend=-1))
        cells = np.ix_(np.searchsorted(ranks, group.ranks), column[firsts])
        late[cells] = np.maximum(late[cells], np.maximum.reduceat(starts.late, firsts, axis=1))
    for found in straggler_sets(matched, patience):
        for rank, delays, charges, _ in found.ranks:
            row = late[bisect_left(ranks, rank)]
            row *= row >= patience  # Stalls are not among a straggler's charges.
            row += np.bincount(column_of(delays["end"]), charges if found.ranks[1:] else found.charges, len(ends))
    return LatenessGrid(ranks, unit, numbers, ends, late)


def colour_limit(late: Floats) -> float:
    """The lateness to draw in the strongest colour. It follows the usual delay, so a stall cannot wash out the rest."""
    longest = late.max(axis=0, initial=0)
    if not len(longest := np.sort(longest[longest >= NOTICEABLE])):
        return NOTICEABLE
    return float(longest[longest <= 3 * longest[(len(longest) - 1) // 2]][-1])


def pooled(grid: Floats, rows: int, columns: int) -> tuple[Floats, Indexes, Indexes]:
    """Max-pool a grid down to that shape. Also returns the first row and the first column that each cell covers."""
    tops, lefts = (np.arange(0, size, -(-size // most)) for size, most in zip(grid.shape, (rows, columns), strict=True))
    return np.maximum.reduceat(np.maximum.reduceat(grid, lefts, axis=1), tops, axis=0), tops, lefts


def highest_allocated(trace: Trace, device: int, start: int, end: int, count: int, *, exact: bool) -> Floats:
    """The highest allocated bytes in each of `count` columns. Unless `exact`, finished chunks are not replayed."""
    starts, chunks = trace.chunks(device)
    shown, highest = chunks[max(bisect_right(starts, start) - 1, 0) : bisect_right(starts, end)], np.zeros(count)
    parts = []
    with trace.decoding():
        for chunk in shown:
            replay = trace.replay(chunk, device) if chunk.overviews is None or (exact and len(shown) < 3) else None
            parts.append(replay.sample(start, end, count) if replay else (chunk.overviews or {})[device].levels)
    if parts and len(levels := np.concatenate(parts)):
        edges = start + np.linspace(0, end - start, count + 1).astype(np.int64)
        highest[:] = np.append(0, levels["allocated"])[np.searchsorted(levels["time"], edges[:-1], "right")]
        inside = (levels["time"] >= start) & (levels["time"] < end)
        np.maximum.at(highest, np.searchsorted(edges, levels["time"][inside], "right") - 1, levels["allocated"][inside])
        highest[edges[:-1] > trace.end] = 0
    return highest
