"""Finds pinned blocks that a loop keeps.

A DataLoader pins batches some steps before they are used, and one line pins both what is kept and what is freed. So a
block counts as kept once it has outlived every block of its owner's that was freed.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpuviz.analysis import frameworks
from gpuviz.analysis.attribution.loops import Loop
from gpuviz.analysis.attribution.owners import Owner, owners_of
from gpuviz.analysis.blocks.lifetimes import blocks_between, live_at
from gpuviz.analysis.blocks.trimmed import known_live_at
from gpuviz.analysis.finding import Details, Finding, at_place
from gpuviz.core import PINNED, select
from gpuviz.core.array_types import Blocks
from gpuviz.session.cache import Lag
from gpuviz.session.tables.versions import NOTES, Table
from gpuviz.session.trace import Trace
from gpuviz.units import MIB, counted, format_size

from .leaks import held_by, host_loops, outlook, steps_left

_SMALLEST = 16 * MIB
_FEWEST_GROWING, _GRACE = 4, 2  # In steps.
_LONGEST_PAUSE = 0.15  # As a share of the growth's steps. After a longer one, a cache has filled.
_CHUNKS_READ = 2
_NEARLY_WHOLE = 0.2  # A queue that fills or drains shifts the blocks a step by up to this share.
_MOSTLY = 0.5
_MOST_LEAKS = 3


class _Kept(NamedTuple):
    owner: int
    per_step: int
    held: int
    steps: int
    since: int
    time: int
    is_over: bool


def is_a_loaders(owner: Owner) -> bool:
    return frameworks.DATA_LOADER.is_among(owner.stack)


def _was_freed(trace: Trace, owner: int, end: int, held: int) -> bool:
    """Whether a later cell has freed most of it. What a process frees as it exits does not count."""
    ends = [span.end for span in trace.notes.ranges.values() if span.kind == "cell" and span.end and span.start > end]
    if not ends or (left := live_at(trace, PINNED, max(ends))) is None:
        return False
    return bool(left["size"][(left["owner"] == owner) & (left["allocated_at"] <= end)].sum() < _MOSTLY * held)


def _has_pinned_more(trace: Trace, start: int, end: int, size: int) -> bool:
    """A list that is emptied in each epoch fills again from the allocator's cache."""
    before, after = trace.notes.pinned.at(start), trace.notes.pinned.at(end)
    return bool(before and after and after.held - before.held > _MOSTLY * size)


def _of_owner(trace: Trace, loop: Loop, live: Blocks, freed: Blocks, frees_since: int) -> _Kept | None:
    lives = loop.step_at(freed["free_requested_at"]) - loop.step_at(freed["allocated_at"])
    due, born = loop.last - int(lives.max(initial=0)) - _GRACE, loop.step_at(live["allocated_at"])
    is_kept = (born > 0) & (born <= due)
    if len(steps := np.unique(born[is_kept])) < _FEWEST_GROWING:
        return None
    span, pause = int(steps[-1] - steps[0]), int(np.diff(steps).max())
    if due - steps[-1] > max(pause, _LONGEST_PAUSE * span):
        return None
    sizes = live["size"][is_kept & (born > steps[0])]
    count, since, end = len(sizes) / span, int(live["allocated_at"][is_kept].min()), int(loop.moments[-1])
    count = round(count) if abs(count - round(count)) < _NEARLY_WHOLE * count else count
    rate, held = max(round(float(sizes.mean()) * count), 1), int(live["size"].sum())
    if rate * span < _SMALLEST or (since < frees_since and not _has_pinned_more(trace, since, end, rate * span)):
        return None
    owner, age = int(live["owner"][0]), loop.last + 1 - int(born.min())
    return _Kept(owner, rate, held, age, since, end, _was_freed(trace, owner, end, held))


def _in_loop(trace: Trace, loop: Loop) -> Iterator[_Kept]:
    end, starts = int(loop.moments[-1]), trace.chunks(PINNED).starts
    if (live := known_live_at(trace, PINNED, end)) is None or live["size"].sum() < _SMALLEST:
        return
    since = max(starts[max(bisect_right(starts, end) - _CHUNKS_READ, 0)], trace.untrimmed_around(PINNED, end)[0])
    recent = blocks_between(trace, PINNED, min(max(since, int(loop.moments[0])), end), end, to_their_ends=False)
    freed = select(recent, recent["free_requested_at"] <= end)
    for owner in np.unique(live["owner"]).tolist():
        # Inference is meant to collect its results, and a copy with non_blocking=True pins them.
        if loop.trains or is_a_loaders(owners_of(trace)[owner]):
            own = (select(blocks, blocks["owner"] == owner) for blocks in (live, freed))
            yield from filter(None, [_of_owner(trace, loop, next(own), next(own), since)])


def _kept(trace: Trace) -> list[_Kept]:
    latest = {owners_of(trace)[each.owner].row: each for loop in host_loops(trace) for each in _in_loop(trace, loop)}
    return sorted(latest.values(), key=lambda each: -each.per_step)[:_MOST_LEAKS]


def _finding(trace: Trace, kept: _Kept, *, ran_out: bool) -> Finding:
    owner = owners_of(trace)[kept.owner]
    if is_a_loaders(owner):
        # Where the loader's start was not seen, only the stack of its pinning thread is known.
        owner = owner if owner.outside_torch else Owner()
        loader = f"the DataLoader{at_place(owner)}" if owner.site else "a DataLoader with pin_memory=True"
        cause = f"The loop keeps batches, or views of batches, from {loader}."
    else:
        cause = f"The tensors that are pinned{at_place(owner) or ' by an unknown line'} are never freed."
    left = 0 if ran_out else None if kept.is_over else steps_left(trace, kept.time, kept.per_step, kept.since)
    holders = None if kept.is_over else owners_of(trace).held_by(kept.owner, kept.time)
    sentences = [
        f"Pinned host memory leaks {format_size(kept.per_step)} a step, {format_size(kept.held)} "
        f"after {counted(kept.steps, 'step')}.",
        cause,
        "That memory has been freed since." if kept.is_over else outlook(left),
        held_by(holders, "Keep only the part that you need, as a .clone(), which is not pinned."),
    ]
    details = Details(bytes_per_step=kept.per_step, held=kept.held, steps=kept.steps, steps_left=left)
    return Finding(
        "leak", " ".join(filter(None, sentences)), [trace.rank], kept.time, "pinned", kept.per_step, owner,
        details=details | Details(process="main", pid=trace.header.get("pid")), culprit=kept.owner,
        is_over=kept.is_over,
    )  # fmt: skip


def pinned_leaks(trace: Trace, *, ran_out: bool = False) -> list[Finding]:
    if not trace.has(PINNED) or trace.notes.info.get("measured"):
        return []
    # Other devices' events change nothing.
    lag = Lag(Table.EVENTS | Table.CLOCK, renew_on=trace.totals(PINNED).events)
    with trace.decoding():
        found = trace.cache.get(_kept, lambda: _kept(trace), reads=NOTES, lag=lag)
    return [_finding(trace, each, ran_out=ran_out) for each in found]
