"""Leaves out earlier work that would mislead a prediction. It is common in notebooks.

That is any pass that an error cut short, and every step of an earlier model or optimizer.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuviz.analysis import fatal_errors
from gpuviz.analysis.attribution import roles
from gpuviz.analysis.prediction.changes import batch, optimizers
from gpuviz.analysis.prediction.recorded.loading import load, span_around
from gpuviz.analysis.prediction.recorded.workload import FOREVER, FORWARD, NO_PHASE, Workload
from gpuviz.core import select
from gpuviz.core.array_types import Mask
from gpuviz.session.tables.rows import Oom, Range
from gpuviz.session.trace import Trace

_NOTABLE = 0.02  # A share of the allocated bytes.
_LEAST_NEW = 1 / 3  # A share of the weights' bytes. Anything less is a new head on the same model.


class LeftOver(NamedTuple):
    """What the passes that were cut short still hold."""

    bytes: int
    cell: Range  # The cell that left the most.


def _cut_short_in(workload: Workload, cell: Range) -> Mask:
    """A mask of the blocks of the pass that was under way when that cell failed, and of its functions' variables."""
    blocks, began, ended = workload.blocks, workload.position(cell.start), workload.position(cell.end or 0)
    earlier, calls = np.append(workload.passes(), workload.step_ends()), workload.call_starts()
    first = earlier[earlier < ended].max(initial=began)
    if not workload.calls["grad"][blocks["call"][ended - 1]]:  # The job may have meant to keep earlier calls' results.
        first = calls[calls < ended].max(initial=first)
    inside = (blocks["start"] >= first) & (blocks["start"] < ended)
    errors = [workload.owner(oom.owner) for oom in workload.trace.notes.ooms if cell.start < oom.time < (cell.end or 0)]
    line = errors[-1].stack[:1] if errors else ()
    in_its_call = workload.made_by(lambda owner: len(owner.stack) > 1 and owner.stack[:1] == line)
    return inside & ((blocks["phase"] != NO_PHASE) | (in_its_call & (blocks["role"] == roles.OTHER)))


def _without_passes_cut_short(workload: Workload, cells: list[Range]) -> tuple[Workload, LeftOver | None]:
    """Drop the passes that failed in those cells. The weights' gradients stay, since no traceback holds them."""
    blocks, dropped, held = workload.blocks.copy(), np.zeros(len(workload.blocks), bool), {}
    is_live = blocks["end"] == FOREVER
    is_passing = (blocks["linear"] > 0) | np.isin(blocks["role"], (roles.CAST, roles.TEMPORARY, roles.OTHER))
    for cell in cells:
        inside = _cut_short_in(workload, cell)
        dropped |= inside & (is_passing | ~is_live)
        blocks["phase"][inside], blocks["call"][inside] = NO_PHASE, 0
        held[cell] = int(blocks["requested"][inside & is_passing & is_live].sum())
    is_notable = sum(held.values()) > blocks["requested"][is_live].sum() * _NOTABLE
    left_over = LeftOver(sum(held.values()), max(held, key=held.__getitem__)) if is_notable else None
    return workload.with_blocks(select(blocks, ~dropped)), left_over


def _has_new_optimizer(workload: Workload, last_step: int) -> bool:
    blocks = workload.blocks
    if len(state := select(blocks, (blocks["role"] == roles.STATE) & (blocks["start"] < last_step))):
        return FOREVER not in state["end"]
    # The earlier steps kept no state, as with SGD. Only torch's own optimizers are sure to keep theirs where gpuviz
    # looks.
    rows = [row for row in optimizers.recorded(workload)[-1:] if row.package == "torch"]
    return any(
        (needs := optimizers.first_needs(row, workload.models.weights, on_gpu=True)) and needs.state for row in rows
    )


def _since_the_last_set_up(workload: Workload) -> Workload:
    """Drop the steps of an earlier model or optimizer.

    Weights and state that are still held take memory, but do not train.
    """
    ends = workload.step_ends()
    if not (last_step := int(ends[ends < workload.passes().max(initial=0)].max(initial=0))):
        return workload
    blocks = workload.blocks.copy()
    weights = select(blocks, (blocks["role"] == roles.PARAMETER) & (blocks["end"] == FOREVER))
    if weights["requested"][weights["start"] > last_step].sum() > _LEAST_NEW * weights["requested"].sum():
        blocks["role"][(blocks["role"] == roles.STATE) & (blocks["start"] < last_step)] = roles.OTHER
    elif not _has_new_optimizer(workload, last_step):
        return workload
    return workload.with_blocks(blocks).since(last_step + 1)


def workload_until(trace: Trace, oom: Oom) -> tuple[Workload, LeftOver | None]:
    """The blocks up to the failed allocation, with their growth with the batch."""
    workload, cells = load(trace, oom.device, oom=oom), fatal_errors.failed_cells(trace, before=oom.time)
    workload, left_over = _without_passes_cut_short(batch.with_growth(workload), cells)
    return _since_the_last_set_up(workload), left_over


def _current_since(trace: Trace) -> int:
    """When the job's current work began: after its last OOM, and with the last cell that trained."""
    notes, stepped = trace.notes, trace.notes.steps.rows["time"]
    ran = np.append(stepped, notes.calls.rows["time"]).max(initial=0)
    cut_short = [oom.time for oom in notes.ooms if oom.time < ran]
    cells = [
        span.start for span in notes.ranges.values() if span.kind == "cell" and span.start < stepped.max(initial=0)
    ]
    return max([0, *cut_short, *cells])


def current_workload(trace: Trace, device: int) -> Workload:
    """The blocks around the peak of the job's current work."""
    since, peak_at = _current_since(trace), trace.totals(device).peak_at
    span = span_around(trace, device, peak_at if peak_at > since else trace.last_event)
    workload = batch.with_growth(load(trace, device, span=span, whole="measured" in trace.notes.info))
    position = workload.position(since)
    is_stale = (workload.blocks["phase"] == FORWARD) & (workload.blocks["start"] < position)
    if is_stale.any() and len(starts := workload.call_starts()[workload.call_starts() >= position]):
        workload = workload.since(int(starts[0]))
    return workload
