"""Finds pinned host memory that is lost to rounding, or that stays cached with no use."""

from __future__ import annotations

from gpuviz.analysis.attribution.by_owner import by_owner, by_site
from gpuviz.analysis.attribution.owners import owners_of
from gpuviz.analysis.blocks import timeline
from gpuviz.analysis.blocks.lifetimes import live_at
from gpuviz.analysis.finding import Finding, at_place
from gpuviz.core import PINNED, select
from gpuviz.session.trace import Trace
from gpuviz.units import GIB, MIB, SECOND, format_size

from .pinned_leaks import is_a_loaders

_LEAST_PINNED, _LEAST_ROUNDING = 64 * MIB, 0.25  # Rounding to powers of two costs a quarter on average.
_LARGE_LOSS, _FEWEST_SIZES = 16 * MIB, 3  # With fewer such sizes, as for one staging batch, the loss must be 1 GiB.
_LEAST_IDLE, _MOST = 256 * MIB, 0.5  # In bytes, and as a share of what is pinned.
_IDLE_FOR = 60 * SECOND  # Longer than the pause between two epochs.


def _rounding(trace: Trace) -> Finding | None:
    """A DataLoader's batches are left out: nearly all are rounded, and the cost is bounded by its queue."""
    time = trace.totals(PINNED).peak_at
    if (blocks := live_at(trace, PINNED, time)) is None:
        return None
    blocks = select(blocks, ~owners_of(trace).mask(blocks["owner"], is_a_loaders))
    held, asked = int(blocks["size"].sum()), int(blocks["requested"].sum())
    if held - asked < max(_LEAST_PINNED, _LEAST_ROUNDING * held):
        return None
    blocks["size"] -= blocks["requested"]
    if held - asked < GIB and len(set(blocks["requested"][blocks["size"] >= _LARGE_LOSS].tolist())) < _FEWEST_SIZES:
        return None
    owner = by_site(by_owner(owners_of(trace), blocks))[0].owner
    message = (
        f"{format_size(held)} of host memory is pinned for {format_size(asked)} of tensors, mostly{at_place(owner)}: "
        "each block is rounded up to a power of two. Choose sizes just under one, or slice one large buffer."
    )
    notes = ["From torch 2.13, the setting pinned_max_round_threshold_mb stops the rounding above a size."]
    return Finding("pinned_waste", message, [trace.rank], time, "rounding", held - asked, owner, notes=notes)


def _idle(trace: Trace) -> Finding | None:
    start = max(trace.end - _IDLE_FOR, trace.start)
    rows = trace.notes.pinned.between(start, trace.end)
    if not len(rows) or (rows["in_use"] < 0).any():
        return None
    held, needed = int(rows["held"][-1]), int(rows["in_use"].max())
    if held - needed >= _LEAST_IDLE and trace.has(PINNED):  # Sampled counters miss short-lived blocks.
        grouping = owners_of(trace).grouping("line")
        needed = max(needed, int(timeline.columns(trace, PINNED, grouping, start, trace.end, 1, 0).allocated.max()))
    if held - needed < max(_LEAST_IDLE, _MOST * held):
        return None
    message = (
        f"{format_size(held)} of host memory stays pinned, and at most {format_size(needed)} was in use "
        "in the last minute. "
        "Release the cached blocks with torch._C._host_emptyCache(), and pin fewer different sizes."
    )
    return Finding("pinned_waste", message, [trace.rank], int(rows["time"][-1]), "idle", held - needed)


def pinned_waste(trace: Trace) -> list[Finding]:
    return list(filter(None, [_rounding(trace) if trace.has(PINNED) else None, _idle(trace)]))
