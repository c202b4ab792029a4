"""Reads the pass in which a request was refused: where it began, and whether it is a part of training."""

from __future__ import annotations

import numpy as np

from gpuviz.analysis.attribution import roles
from gpuviz.analysis.attribution.loops import call_site
from gpuviz.analysis.attribution.owners import Owner
from gpuviz.analysis.prediction.changes.checkpointing import KEPT_WITHOUT_AUTOGRAD, recomputes, saves_activations
from gpuviz.analysis.prediction.recorded.parameters import layer_in
from gpuviz.analysis.prediction.recorded.workload import FOREVER, FORWARD, Workload
from gpuviz.session.tables.rows import Oom

_MOST_KEPT_BY_A_LINE = 16  # In one call of one module.
_BLOCKS_OF_A_LAYER = 4  # Fewer may all be freed even in training.
_MOST_UNLABELLED = 0.2  # A share of a model's bytes. A quantised one keeps its scales outside its parameters.


def _first_of_cell(workload: Workload, oom: Oom) -> int:
    spans = workload.trace.notes.ranges.values()
    began = max((span.start for span in spans if span.kind == "cell" and span.start < oom.time), default=0)
    return int(np.searchsorted(workload.blocks["start"], workload.position(began)))


def first_of_last_call(workload: Workload, oom: Oom) -> int:
    """The index of the first forward block of the model's latest call."""
    blocks, first = workload.blocks, max(_first_of_cell(workload, oom), *workload.passes()[-1:], 0)
    forward = first + np.flatnonzero(blocks["phase"][first:] == FORWARD)
    layers = [
        (index, layer) for index in forward.tolist() if (layer := layer_in(workload.modules[blocks["module"][index]]))
    ]
    _, first_layer = next(iter(layers), (0, None))
    restarts = [
        before for (before, old), (_, new) in zip(layers, layers[1:], strict=False) if new == first_layer != old
    ]
    return int(forward[forward > max(restarts, default=-1)][0]) if len(forward) else first


def _is_decorated_with_no_grad(owner: Owner) -> bool:
    """The frame is the same for inference_mode, and for the enable_grad that an optimizer's closure may have."""
    files = [line.file for line in call_site(owner) or ()]
    in_a_closure = any("/torch/optim/" in file for file in files)
    return not in_a_closure and any(file.endswith("/torch/utils/_contextlib.py") for file in files)


def builds_a_graph(workload: Workload, first: int) -> bool:
    """Whether autograd records the forward pass that failed. Early in a pass, its live blocks alone would mislead."""
    blocks = workload.blocks[first:]
    layer_of = workload.layers_of(blocks)
    in_finished = (layer_of != "") & (layer_of != layer_of[-1]) & (blocks["phase"] == FORWARD)
    kept = in_finished & (blocks["end"] == FOREVER) & ~np.isin(blocks["role"], KEPT_WITHOUT_AUTOGRAD)
    if in_finished.sum() >= _BLOCKS_OF_A_LAYER:
        if kept.sum() <= 1:  # Only the last layer's result is left.
            return False
    elif _is_decorated_with_no_grad(workload.owner(blocks["owner"][-1])):
        return False
    return saves_activations(blocks, blocks["start"][-1])


def is_training(workload: Workload, first: int) -> bool:
    blocks, notes = workload.blocks, workload.trace.notes
    if (blocks["phase"][first:] > FORWARD).any():
        return True
    if not (builds_a_graph(workload, first) or recomputes(workload, np.arange(len(blocks)) >= first)):
        return False
    has_trained = (blocks["phase"] > FORWARD).any() or len(workload.steps) > 0
    if notes.models:  # A pretrained model is loaded in eval mode, and many jobs train it so.
        return any(model.training for model in notes.models.values()) or (bool(notes.optimizers) and not has_trained)
    return not has_trained  # After training, another call of the model is an evaluation.


def _has_idle_model(workload: Workload) -> bool:
    """Whether a model of some size was built and has not run. Only those that ran have their parameters labelled."""
    blocks, labelled = workload.blocks, sum(each.bytes for each in workload.parameters)
    built = blocks["requested"][(blocks["role"] == roles.PARAMETER) & (blocks["end"] == FOREVER)].sum()
    return bool(built > labelled * (1 + _MOST_UNLABELLED))


def unknown_part(workload: Workload, first: int, *, trains: bool) -> str | None:
    """Why the rest of a first step cannot be drafted, if its forward pass failed and there is such a reason."""
    blocks = workload.blocks[first:]
    if blocks["phase"].max() != FORWARD:
        return None
    kept = (blocks["owner"] == blocks["owner"][-1]) & (blocks["end"] == FOREVER)
    if trains and kept.sum() > _MOST_KEPT_BY_A_LINE:
        return "the same module is called in a loop whose length is unknown"
    # Under no_grad, this may be a teacher's pass in a training step.
    may_train = trains or workload.trace.notes.optimizers
    return "another model has not run yet" if may_train and _has_idle_model(workload) else None


def first_of_unfinished_graph(workload: Workload, oom: Oom) -> int | None:
    """Where the first training step began, if it has had no backward pass. It may have called the model many times.

    An evaluation without no_grad looks the same, but for its mode, its lack of an optimizer or a graph that it dropped.
    """
    blocks, notes = workload.blocks, workload.trace.notes
    in_training = notes.optimizers and (not notes.models or any(model.training for model in notes.models.values()))
    forward = np.flatnonzero((blocks["phase"] == FORWARD) & (np.arange(len(blocks)) >= _first_of_cell(workload, oom)))
    if not in_training or not len(forward) or len(workload.steps) or (blocks["phase"] > FORWARD).any():
        return None
    return int(forward[0]) if builds_a_graph(workload, int(forward[0])) else None
