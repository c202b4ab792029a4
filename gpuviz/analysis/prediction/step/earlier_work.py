"""Leaves out earlier work that would mislead a prediction for the step that ran out of memory.

That is any pass that an error cut short, and every step of an earlier model or optimizer. Both are common in notebooks.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuviz.analysis import fatal_errors
from gpuviz.analysis.attribution import roles
from gpuviz.analysis.prediction.changes import batch, optimizers
from gpuviz.analysis.prediction.changes.checkpointing import saves_activations
from gpuviz.analysis.prediction.recorded.parameters import trainable
from gpuviz.analysis.prediction.recorded.workload import FOREVER, NO_PHASE, Workload, load
from gpuviz.core import select
from gpuviz.core.array_types import Mask
from gpuviz.session.tables.rows import Oom, Range
from gpuviz.session.trace import Trace

_LEAST_NEW = 1 / 3  # Of the bytes that train. Less is a new head on the same model.


class LeftOver(NamedTuple):
    """What the passes that were cut short still hold."""

    bytes: int
    cell: Range  # The one that left the most.


def _cut_short_in(workload: Workload, cell: Range) -> Mask:
    """A mask of the blocks of the pass that was under way when that cell failed."""
    blocks, began, ended = workload.blocks, workload.position(cell.start), workload.position(cell.end or 0)
    earlier = np.append(blocks["start"][workload.passes()] - 0.5, workload.steps["end"])
    inside = (blocks["start"] > earlier[earlier < ended].max(initial=began)) & (blocks["start"] < ended)
    if not saves_activations(select(blocks, inside), ended):  # The job may have meant to keep earlier calls' results.
        inside &= blocks["start"] >= workload.forward_starts(inside).max(initial=0)
    return inside & (blocks["phase"] != NO_PHASE)


def _without_passes_cut_short(workload: Workload, cells: list[Range]) -> tuple[Workload, LeftOver | None]:
    """Drop the passes that failed in those cells. The weights' gradients stay, since no traceback holds them."""
    blocks, dropped, held = workload.blocks.copy(), np.zeros(len(workload.blocks), bool), {}
    is_live = blocks["end"] == FOREVER
    is_passing = (blocks["linear"] > 0) | np.isin(blocks["role"], (roles.CAST, roles.TEMPORARY))
    for cell in cells:
        inside = _cut_short_in(workload, cell)
        dropped |= inside & (is_passing | ~is_live)
        blocks["phase"][inside] = NO_PHASE
        held[cell] = int(blocks["requested"][inside & is_passing & is_live].sum())
    left_over = LeftOver(sum(held.values()), max(held, key=held.__getitem__)) if any(held.values()) else None
    return workload.with_blocks(select(blocks, ~dropped)), left_over


def _has_new_model(workload: Workload, since: int) -> bool:
    training = [each for each in workload.parameters if each.trains]
    new = sum(each.bytes for each in training if each.allocated_at > since)
    return new > _LEAST_NEW * sum(each.bytes for each in training)


def _has_new_optimizer(workload: Workload, last_step: float) -> bool:
    blocks = workload.blocks
    state = select(blocks, (blocks["role"] == roles.STATE) & (blocks["start"] < last_step))
    if len(state):
        return FOREVER not in state["end"]
    # The earlier steps kept no state, as SGD's do not. Only torch's own optimizers are sure to keep theirs in sight.
    row = workload.trace.notes.optimizers.get(optimizers.recorded_class(workload) or "")
    needs = optimizers.recorded_needs(workload, trainable(workload.parameters))
    return bool(row and row.package == "torch" and needs and needs.state)


def _after(workload: Workload, position: float) -> Workload:
    """The workload as if the recording had begun at that position."""
    blocks = select(workload.blocks, workload.blocks["done"] > position)
    blocks["phase"][blocks["start"] < position] = NO_PHASE
    return workload.with_blocks(blocks, steps=workload.steps[workload.steps["start"] > position])


def _with_only_the_new_model(workload: Workload, since: int) -> Workload:
    """An earlier model may still be held. Its weights and optimizer state then take up room, but do not train."""
    blocks = workload.blocks.copy()
    blocks["role"][(blocks["role"] == roles.STATE) & (blocks["start"] < workload.position(since))] = roles.OTHER
    parameters = [each if each.allocated_at > since else each._replace(trains=False) for each in workload.parameters]
    return workload.with_blocks(blocks, parameters=parameters)


def _since_the_last_set_up(workload: Workload, cells: list[Range]) -> Workload:
    step_ends, passes = optimizers.optimizer_steps(workload)["end"], workload.blocks["start"][workload.passes()]
    last_step = step_ends[step_ends < passes.max(initial=0)].max(initial=0)
    stepped_at = [int(workload.times[int(last_step)])] if last_step else []
    for since in sorted([*stepped_at, *(cell.end or 0 for cell in cells)], reverse=True):
        if since >= max(stepped_at, default=0) and _has_new_model(workload, since):
            return _after(_with_only_the_new_model(workload, since), last_step)
    return _after(workload, last_step) if last_step and _has_new_optimizer(workload, last_step) else workload


def workload_until(trace: Trace, oom: Oom) -> tuple[Workload, LeftOver | None]:
    """The blocks up to the refused request, with their growth with the batch."""
    workload, cells = load(trace, oom.device, oom=oom), fatal_errors.failed_cells(trace, before=oom.time)
    workload, left_over = _without_passes_cut_short(batch.with_growth(workload, at=FOREVER), cells)
    if left_over:  # Those blocks may have had another batch size.
        workload = batch.with_growth(workload, at=FOREVER)
    return _since_the_last_set_up(workload, cells), left_over
