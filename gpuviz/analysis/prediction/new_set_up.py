"""Sets aside the steps of an earlier model or optimizer, such as those of a notebook cell that was run again.

The step that failed is then a first step, and its optimizer's state is still to come.
"""

from __future__ import annotations

import numpy as np

from gpuviz.analysis import roles
from gpuviz.session.rows import Oom
from gpuviz.session.trace import Trace

from . import batch, optimizers
from .parameters import trainable
from .workload import FOREVER, Workload, load

_LEAST_NEW = 1 / 3  # Of the bytes that train. Less is a new head on the same model.


def _has_new_model(workload: Workload, since: int) -> bool:
    training = [each for each in workload.parameters if each.trains]
    new = sum(each.bytes for each in training if each.allocated_at > since)
    return new > _LEAST_NEW * sum(each.bytes for each in training)


def _has_new_optimizer(workload: Workload, last_step: float) -> bool:
    blocks = workload.blocks
    state = blocks[(blocks["role"] == roles.STATE) & (blocks["start"] < last_step)]
    if len(state):
        return FOREVER not in state["end"]
    # The earlier steps kept no state, as SGD's do not. Only torch's own optimizers are sure to keep theirs in sight.
    row = workload.trace.notes.optimizers.get(optimizers.recorded_class(workload) or "")
    needs = optimizers.recorded_needs(workload, trainable(workload.parameters))
    return bool(row and row.package == "torch" and needs and needs.state)


def _without_the_old_model(workload: Workload, since: int) -> Workload:
    """If it is still held, its weights and state only take up room."""
    blocks = workload.blocks.copy()
    blocks["role"][(blocks["role"] == roles.STATE) & (blocks["start"] == 0)] = roles.OTHER
    parameters = [each if each.allocated_at > since else each._replace(trains=False) for each in workload.parameters]
    return workload.with_blocks(blocks, parameters=parameters)


def workload_until(trace: Trace, oom: Oom) -> Workload:
    """The blocks up to the refused request, with their growth with the batch."""
    whole = load(trace, oom.device, oom=oom)
    step_ends, passes = optimizers.optimizer_steps(whole)[:, 1], whole.blocks["start"][whole.passes()]
    if not len(step_ends := step_ends[step_ends < passes.max(initial=0)]):
        return batch.with_growth(whole)
    since = int(whole.times[int(step_ends[-1])])
    has_new_model = _has_new_model(whole, since)
    if not has_new_model and not _has_new_optimizer(whole, step_ends[-1]):
        return batch.with_growth(whole)
    began = int(whole.times[int(passes[np.searchsorted(passes, step_ends[-1])])]) - 1
    workload = batch.with_growth(load(trace, oom.device, span=(began, oom.time), oom=oom))
    return _without_the_old_model(workload, since) if has_new_model else workload
