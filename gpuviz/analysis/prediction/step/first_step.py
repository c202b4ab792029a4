"""Estimates the rest of a step that ran out of memory when there is no earlier step to go by."""

from __future__ import annotations

import numpy as np

from gpuviz.analysis.attribution import roles
from gpuviz.analysis.prediction.changes import optimizers
from gpuviz.analysis.prediction.recorded.models import Module
from gpuviz.analysis.prediction.recorded.workload import FOREVER, FORWARD, NO_PHASE, OPTIMIZER, Workload
from gpuviz.units import format_size

from . import backward
from .draft import Draft, Level
from .forward import RestOfForward


def first_position(workload: Workload) -> int | None:
    """Where the step began: with the oldest call whose graph is still held, or else with the last pass or call.

    None if the failed allocation is outside any step.
    """
    blocks, time = workload.blocks, workload.blocks["time"][-1]
    cells = (span.start for span in workload.trace.notes.ranges.values() if span.kind == "cell" and span.start < time)
    earliest = max(workload.position(max(cells, default=0) - 1), workload.step_ends().max(initial=-1) + 1)
    is_forward = (blocks["phase"] == FORWARD) & (blocks["start"] >= earliest)
    is_held, calls = is_forward & (blocks["end"] == FOREVER), workload.call_starts()
    is_unfinished = is_held.any() and not (blocks["phase"][np.flatnonzero(is_forward)[-1] :] > FORWARD).any()
    if blocks["phase"][-1] == NO_PHASE and not workload.owner(blocks["owner"][-1]).call_site and not is_unfinished:
        return None
    saved = np.flatnonzero(
        is_held & (workload.calls["grad"][blocks["call"]] != 0) & (blocks["role"] == roles.ACTIVATION)
    )
    calls, passes = calls[calls >= earliest], workload.passes()
    oldest = calls[calls <= saved[0]][-1:] if len(saved) else calls[:0]
    latest = passes[-1:] if blocks["phase"][-1] > FORWARD or not len(calls) else calls[-1:]
    return max(int(min([*oldest, *latest, len(blocks) - 1])), min(earliest, len(blocks) - 1))


def trained_models(workload: Workload, first: int) -> list[Module]:
    """The models that the step trains, starting with those that it has called. Empty for an evaluation."""
    blocks, rows = workload.blocks, optimizers.recorded(workload)
    calls = workload.calls[np.unique(blocks["call"][first:])]
    roots = {number: workload.models[number].lineage[0] for number in np.unique(workload.calls["module"]).tolist()}
    has_trained = (blocks["phase"][:first] > FORWARD).any() or len(workload.step_ends()) > 0
    # A pretrained model is loaded in eval mode, and many jobs train it so.
    is_set_up = bool(rows) and not has_trained
    with_graph = calls[(calls["grad"] != 0) & ((calls["training"] != 0) | is_set_up) & (calls["time"] > 0)]
    if (blocks["phase"][first:] > FORWARD).any():
        with_graph = calls[calls["grad"] != 0]
    called = list(dict.fromkeys(roots[number] for number in with_graph["module"].tolist()))
    idle = [root for root in workload.models.roots if root not in roots.values()] if is_set_up else []
    waiting = [root for root in idle if any(optimizers.updated_by(row, root.all_weights) for row in rows)]
    return [*called, *waiting] or (workload.models.roots if (blocks["phase"][first:] > FORWARD).any() else [])


def drafted(workload: Workload, first: int, trained: list[Module], level: Level) -> Draft:
    draft, reached = Draft(workload, first, level), workload.blocks["phase"][first:].max()
    if reached < OPTIMIZER:
        RestOfForward(draft, trained=trained).add()
    called = {workload.models[number].lineage[0] for number in np.unique(workload.blocks["module"][first:])}
    trained = [model for model in trained if level > Level.LOWER_BOUND or model in called or reached > FORWARD]
    if trained and reached < OPTIMIZER:
        backward.add_backward(draft, trained)
    if trained:
        backward.add_update_and_next_step(draft, trained)
    return draft


def with_unmoved_weights(workload: Workload) -> tuple[Workload, str] | None:
    """If the OOM came while a model was moving to the device, add the weights that had not moved yet."""
    if workload.blocks["role"][-1] != roles.PARAMETER:
        return None
    draft = Draft(workload, len(workload.blocks) - 1, Level.LOWER_BOUND)
    sizes = [each.bytes for each in workload.models.weights if not each.is_here]
    if (refused := int(workload.blocks["requested"][-1])) not in sizes:
        return None
    sizes.remove(refused)
    draft.add(sizes, roles.PARAMETER, NO_PHASE, grows=False)
    whole = format_size(sum(each.bytes for each in workload.models.weights))
    return draft.finished(), f"the weights alone take {whole}, and what the job does with them is unknown"
