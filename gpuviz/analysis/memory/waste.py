"""Finds memory and time that a job wastes without failing: unused reserved memory and cache churn."""

from __future__ import annotations

import numpy as np

from gpuviz.analysis import frameworks
from gpuviz.analysis.attribution.by_owner import by_owner
from gpuviz.analysis.attribution.owners import owners_of
from gpuviz.analysis.blocks.lifetimes import FREE, PENDING_FREE, layout_at
from gpuviz.analysis.finding import Details, Finding, at_place
from gpuviz.analysis.prediction.allocator import limits, settings, tuning
from gpuviz.core import NEVER, Action, select
from gpuviz.core.array_types import Events
from gpuviz.session.cache import Lag
from gpuviz.session.file.chunk import Checkpoint
from gpuviz.session.tables.versions import EVERYTHING, Table
from gpuviz.session.trace import Trace
from gpuviz.units import MIB, SECOND, format_duration, format_size

from .unused_reserved import cure_for, unused_reserved

_LEAST_BYTES, _LEAST_SHARE = 256 * MIB, 0.2  # A healthy allocator keeps less than this in its cache.
_MOST = 0.5  # A cause is named, or a setting advised, if it accounts for this share of the waste.
_FEWEST_FLUSHES = 8  # Fewer are usual between the stages of a job.


def _when_reserved_peaked(trace: Trace, device: int) -> int | None:
    peak = trace.totals(device).peak_reserved
    for chunk in trace.chunks(device).chunks:
        if chunk.overviews is None or chunk.overviews[device].totals.peak_reserved == peak:
            replay = trace.replay(chunk, device)
            levels = replay.levels() if replay else None
            return None if levels is None else int(levels["time"][levels["reserved"].argmax()])
    return None


def _stranded(trace: Trace, device: int, time: int, wasted: int) -> Finding | None:
    """Explain why the allocator reserved more at `time`, from the cached memory that it could not use then."""
    layout, replay = layout_at(trace, device, time - 1), trace.replay_at(device, time)
    if layout is None or replay is None:
        return None
    later = select(blocks := replay.blocks(time, time + SECOND), blocks["allocated_at"] > time)
    request = later[0] if len(later) else np.zeros(1, blocks.dtype)[0]
    unused, totals = unused_reserved(trace.notes, layout, int(request["origin"])), trace.totals(device)
    cause, owner, notes, conf = unused.main_cause, owners_of(trace)[int(request["owner"])], [], None
    opening = f"{format_size(totals.peak_reserved)} is reserved for a peak of {format_size(totals.peak_allocated)}"
    size = format_size(unused.by_cause[cause])
    if cause == "fragmentation":
        limit = limits.of_run(trace, device)
        tried = tuning.candidates(settings.recorded(trace, time), limit)
        control, *others = tuning.predict(trace, device, tried, limit, around=max(time, totals.peak_at) + SECOND)
        best = tuning.ranked(others)[0]
        reserved = max(best.outcome.peak_reserved, totals.peak_allocated)
        if best.outcome.ooms > control.outcome.ooms or totals.peak_reserved - reserved < _MOST * wasted:
            return None  # No setting helps, so there is nothing to advise.
        conf, notes = str(best.settings), settings.lines_to_paste(trace, best.settings)
        text = f"the cached blocks are fragmented. {best.settings.name} would reserve {format_size(reserved)}."
    elif unused.by_cause[cause] < _MOST * wasted or not (cure := cure_for(cause, trace)):
        return None
    elif cause == "pending_free":
        owner = by_owner(owners_of(trace), select(layout.blocks, layout.state == PENDING_FREE))[0].owner
        text = f"{size} allocated{at_place(owner)} is freed, but waits for another stream. {cure}"
    else:
        where = "cached for another stream" if cause == "other_stream" else "free inside private pools"
        text = f"{size} is {where}, where the allocation{at_place(owner)} cannot use it. {cure}"
    kind = "pending_free" if cause == "pending_free" else "fragmentation"
    size_lost = wasted if cause == "fragmentation" else unused.by_cause[cause]
    details = Details(conf=conf, free=layout.total(FREE))
    return Finding(kind, f"{opening}: {text}", [trace.rank], time - 1, cause, size_lost, owner, device, details, notes)


def over_reserved(trace: Trace, device: int) -> list[Finding]:
    """A finding if peak reserved memory is far above peak allocated memory, and something can be done about it."""
    totals = trace.totals(device)
    wasted = totals.peak_reserved - totals.peak_allocated
    if wasted < max(_LEAST_BYTES, totals.peak_reserved * _LEAST_SHARE):
        return []

    def explain() -> list[Finding]:
        time = _when_reserved_peaked(trace, device)
        finding = _stranded(trace, device, time, wasted) if time else None
        return [finding] if finding else []

    # It replays the run under several settings, so it is done again only at a new peak.
    lag = Lag(EVERYTHING, renew_on=(totals.peak_reserved, totals.peak_allocated))
    return trace.cache.get((over_reserved, device), explain, reads=Table.NAMES, given=trace.rank, lag=lag)


def _segment_events(trace: Trace, device: int) -> Events | None:
    """The segment events of the last two chunks. None if few segments were freed in them."""
    chunks = trace.chunks(device).chunks[-2:]
    replays = filter(None, (trace.replay(chunk, device) for chunk in chunks))
    if sum(int((replay.spans()["end"] != NEVER).sum()) for replay in replays) < _FEWEST_FLUSHES:
        return None
    batches = (rows for chunk in chunks for rows in trace.contents(chunk) if not isinstance(rows, Checkpoint))
    actions = range(Action.SEGMENT_ALLOC, Action.SEGMENT_UNMAP + 1)
    parts = [select(rows, (rows["device"] == device) & np.isin(rows["action"], actions)) for rows in batches]
    return np.concatenate(parts) if parts else None


def churn(trace: Trace, device: int) -> list[Finding]:
    """A finding if segments are repeatedly returned to the driver and then allocated again."""
    if (events := _segment_events(trace, device)) is None:
        return []
    freeing = np.isin(events["action"], [Action.SEGMENT_FREE, Action.SEGMENT_UNMAP])
    flushes = np.flatnonzero(freeing[:-1] & ~freeing[1:])  # The last free before each allocation.
    if len(flushes) < _FEWEST_FLUSHES:
        return []
    owners, counts = np.unique(events["owner"][flushes], return_counts=True)
    owner, size = owners_of(trace)[int(owners[counts.argmax()])], int(events["requested"][freeing].sum())
    span = format_duration(events["time"][flushes[-1]] - events["time"][flushes[0]])
    effect = f"{len(flushes):,} times in {span}, releasing {format_size(size)} that then had to be allocated again"
    if frameworks.EMPTIES_THE_CACHE.is_among(owner.stack):
        cause, message = "empty_cache", f"The cache was emptied{at_place(owner)} {effect}. Remove that empty_cache()."
    elif (events["owner"][flushes] == events["owner"][flushes + 1]).mean() > _MOST:
        cause, message = "retries", f"Memory is so tight that the allocator flushed its cache {effect}. "
        limit = limits.of_run(trace, device)
        tried = tuning.candidates(settings.recorded(trace, NEVER), limit)
        control, *others = tuning.predict(trace, device, tried, limit, around=NEVER - 1)
        best = min(others, key=lambda each: (each.outcome.ooms, each.outcome.retries))
        helps = best.outcome.ooms <= control.outcome.ooms and best.outcome.retries < _MOST * control.outcome.retries
        cure = f"{best.settings.name} would reduce that to {best.outcome.retries:,} flushes."
        message += cure if helps else "A slightly smaller batch would run faster."
    else:
        cause, message = None, f"The cache was emptied {effect}. Look for empty_cache() in the loop."
    time, details = int(events["time"][flushes[-1]]), Details(count=len(flushes))
    notes = ["Each flush waits for the GPU to finish, and each cudaMalloc after it is slow."]
    return [Finding("churn", message, [trace.rank], time, cause, size, owner, device, details, notes)]
