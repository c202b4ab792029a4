"""Works out what the whole step needs when a request in it was refused."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuviz.analysis import roles
from gpuviz.analysis.timing.loops import call_site
from gpuviz.core import Rows
from gpuviz.session.rows import Oom
from gpuviz.session.trace import Trace
from gpuviz.units import KIB, listed

from . import batch, earlier_step
from .checkpointing import KEPT_WITHOUT_AUTOGRAD, recomputes, saves_activations
from .first_step import Draft
from .optimizers import optimizer_steps
from .parameters import layer_in
from .workload import FOREVER, FORWARD, NO_PHASE, OPTIMIZER, Workload, load

_STEPS_COMPARED = 8
_MOST_KEPT_BY_A_LINE = 16  # In one call of one module.
_BLOCKS_OF_A_LAYER = 4  # Fewer may all be freed even in training.
_SLOWEST_GROWTH = 64 * KIB


class Growth(NamedTuple):
    per_step: int  # Of what is kept from step to step.
    peak_per_step: int
    is_kv_cache: bool


class WholeStep(NamedTuple):
    floor: Workload  # With only what must still come.
    expected: Workload  # With what probably will, too.
    basis: str
    first: float  # The position at which the step began.
    is_floor: bool = True
    is_known: bool = True  # False if nothing can be said about the rest of the step.
    trains: bool = False
    keeps_graph: bool = False  # Whether it saves activations although no backward pass follows.
    growth: Growth | None = None
    highest: Workload | None = None  # With what only may come, too.
    guessed_share: float = 0  # Of the expected peak, in layers that are unlike any that finished.

    @property
    def is_one_request(self) -> bool:
        """Whether the request was no part of any step, so that nothing is known to follow it."""
        return self.is_known and self.is_floor and self.floor is self.expected


def _growth(workload: Workload, starts: Rows) -> Growth | None:
    """How fast memory rose over the last steps, if it rose in each. The first step always does."""
    blocks = workload.blocks
    edges = blocks["start"][starts[1:][-_STEPS_COMPARED:]]
    kept = [workload.live_at(position - 0.01) for position in edges.tolist()]
    levels = np.array([blocks["requested"][mask].sum() for mask in kept])
    if len(edges) < 3 or np.diff(levels).min() < _SLOWEST_GROWTH:
        return None
    rate, peaks = int(np.median(np.diff(levels))), [workload.peak(*edges[:2])[0], workload.peak(*edges[-2:])[0]]
    cached = [blocks["requested"][mask & (blocks["role"] == roles.KV_CACHE)].sum() for mask in (kept[0], kept[-1])]
    is_kv_cache = bool(cached[1] - cached[0] > (levels[-1] - levels[0]) / 2)
    rate = int(cached[1] - cached[0]) // (len(edges) - 1) if is_kv_cache else rate
    return Growth(rate, max((peaks[1] - peaks[0]) // (len(edges) - 2), rate), is_kv_cache)


def _first_of_cell(workload: Workload, oom: Oom) -> int:
    spans = workload.trace.notes.ranges.values()
    began = max((span.start for span in spans if span.kind == "cell" and span.start < oom.time), default=0)
    return int(np.searchsorted(workload.blocks["start"], workload.position(began)))


def _first_of_last_call(workload: Workload, oom: Oom) -> int:
    """The index of the first forward block of the model's latest call."""
    blocks, first = workload.blocks, max(_first_of_cell(workload, oom), *workload.passes()[-1:], 0)
    forward = first + np.flatnonzero(blocks["phase"][first:] == FORWARD)
    layers = [
        (index, layer) for index in forward.tolist() if (layer := layer_in(workload.modules[blocks["module"][index]]))
    ]
    restarts = [
        before for (before, old), (_, new) in zip(layers, layers[1:], strict=False) if new == layers[0][1] != old
    ]
    return int(forward[forward > max(restarts, default=-1)][0]) if len(forward) else first


def _builds_a_graph(workload: Workload, first: int) -> bool:
    """Whether autograd records the forward pass that failed. Early in a pass, its live blocks alone would mislead."""
    blocks = workload.blocks[first:]
    layer_of = np.array([layer_in(path) for path in workload.modules], object)[blocks["module"]]
    in_finished = (layer_of != "") & (layer_of != layer_of[-1]) & (blocks["phase"] == FORWARD)
    kept = in_finished & (blocks["end"] == FOREVER) & ~np.isin(blocks["role"], KEPT_WITHOUT_AUTOGRAD)
    # torch.no_grad() and torch.inference_mode() have this frame when they decorate a function.
    if any(line.function == "decorate_context" for line in call_site(workload.owner(blocks["owner"][-1])) or ()):
        return False
    if in_finished.sum() >= _BLOCKS_OF_A_LAYER and kept.sum() <= 1:  # Only the last layer's result is left.
        return False
    return saves_activations(blocks, blocks["start"][-1])


def _trains(workload: Workload, first: int) -> bool:
    blocks, notes = workload.blocks, workload.trace.notes
    if (blocks["phase"][first:] > FORWARD).any():
        return True
    if not (_builds_a_graph(workload, first) or recomputes(workload, np.arange(len(blocks)) >= first)):
        return False
    has_trained = (blocks["phase"] > FORWARD).any() or len(workload.steps) > 0
    if notes.models:  # A pretrained model is loaded in eval mode, and many jobs train it so.
        return any(model.training for model in notes.models.values()) or (bool(notes.optimizers) and not has_trained)
    return not has_trained  # After training, another call of the model is an evaluation.


def _has_idle_model(workload: Workload) -> bool:
    """Whether a model of some size was built and has not run. Only those that ran have their parameters labelled."""
    blocks, labelled = workload.blocks, sum(each.bytes for each in workload.parameters)
    return bool(
        blocks["requested"][(blocks["role"] == roles.PARAMETER) & (blocks["end"] == FOREVER)].sum() > 1.1 * labelled
    )


def _unknown_part(workload: Workload, first: int, *, trains: bool) -> str | None:
    """Why the rest of a first step cannot be drafted, if its forward pass failed and there is such a reason."""
    blocks = workload.blocks[first:]
    if blocks["phase"].max() != FORWARD:
        return None
    kept = (blocks["owner"] == blocks["owner"][-1]) & (blocks["end"] == FOREVER)
    if trains and kept.sum() > _MOST_KEPT_BY_A_LINE:
        return "the same module is called in a loop whose length is unknown"
    # Under no_grad, this may be a teacher's pass in a training step.
    return (
        "another model has not run yet"
        if (trains or workload.trace.notes.optimizers) and _has_idle_model(workload)
        else None
    )


def _first_of_unfinished_graph(workload: Workload, oom: Oom) -> int | None:
    """Where the first training step began, if it has had no backward pass. It may have called the model many times.

    An evaluation without no_grad looks the same, but for its mode, its lack of an optimizer or a graph that it dropped.
    """
    blocks, notes = workload.blocks, workload.trace.notes
    in_training = notes.optimizers and (not notes.models or any(model.training for model in notes.models.values()))
    forward = np.flatnonzero((blocks["phase"] == FORWARD) & (np.arange(len(blocks)) >= _first_of_cell(workload, oom)))
    if not in_training or not len(forward) or len(workload.steps) or (blocks["phase"] > FORWARD).any():
        return None
    return int(forward[0]) if _builds_a_graph(workload, int(forward[0])) else None


def _drafted(workload: Workload, first: int, last_call: int, *, trains: bool, as_floor: bool) -> Draft:
    draft, phases = Draft(workload, last_call, as_floor=as_floor), workload.blocks["phase"][last_call:]
    if phases.max() == FORWARD:
        draft.add_remaining_layers()
    if not trains:
        draft.add_logits_for_inference()
    elif phases.max() < OPTIMIZER:
        draft.add_logits_and_loss()
    draft.begin_at(first)
    if trains and phases.max() < OPTIMIZER:
        draft.add_backward()
    if trains:
        draft.add_optimizer_and_next_step()
    return draft


def _from_earlier_step(workload: Workload) -> WholeStep | None:
    starts = earlier_step.step_starts(workload)
    if not len(starts) or not (done := earlier_step.continued(workload, *starts[-2:].tolist())):
        return None
    previous, current = starts[-2:].tolist()
    began, step = float(workload.blocks["start"][current]), workload.blocks[previous:current]
    trains, growth = bool((step["phase"] > FORWARD).any()), _growth(workload, starts)
    basis = "the step is finished as the one before it went"
    if (
        trains
        and not len(optimizer_steps(workload))
        and (workload.trace.notes.optimizers or not workload.trace.notes.models)
    ):
        drafts = [Draft(done, current, as_floor=as_floor) for as_floor in (True, False)]
        for draft in drafts:
            draft.add_optimizer_and_next_step()
        basis = ", with ".join([basis, *drafts[1].assumptions])
        return WholeStep(drafts[0].finished(), drafts[1].finished(), basis, began, trains=True, growth=growth)
    peak_at = workload.peak(step["start"][0], began)[1]
    keeps_graph = not trains and saves_activations(step[step["start"] <= peak_at], peak_at)
    return WholeStep(done, done, basis, began, is_floor=False, trains=trains, keeps_graph=keeps_graph, growth=growth)


def complete(workload: Workload, oom: Oom) -> WholeStep:
    """`workload` ends with the refused request."""
    graph_began = _first_of_unfinished_graph(workload, oom)
    if graph_began is None and (known := _from_earlier_step(workload)):
        return known
    blocks, last_call = workload.blocks, _first_of_last_call(workload, oom)
    first = last_call if graph_began is None else graph_began
    unfinished = (blocks["phase"][first:] == FORWARD) & (blocks["end"][first:] == FOREVER)
    began, has_backward = float(blocks["start"][min(first, len(blocks) - 1)]), (blocks["phase"][first:] > FORWARD).any()
    if (
        blocks["phase"][-1] == NO_PHASE
        and (has_backward or not unfinished.any())
        and not call_site(workload.owner(oom.owner))
    ):
        return WholeStep(workload, workload, "the request is no part of a step that the recording shows", began)
    trains = graph_began is not None or _trains(workload, first)
    floor, expected = (
        _drafted(workload, first, last_call, trains=trains, as_floor=as_floor) for as_floor in (True, False)
    )
    is_known = any(parameter.module for parameter in workload.parameters) or blocks["phase"][-1] == OPTIMIZER
    is_known |= not trains and bool(floor.assumptions)
    basis = f"no step had finished, so it is completed with {listed(expected.assumptions)}"
    if not expected.assumptions:
        basis = "no step had finished, and the recording does not show what was still to come"
    if is_known and (reason := _unknown_part(workload, last_call, trains=trains)):
        basis, is_known = f"{basis}; the rest is unknown, since {reason}", False
    keeps_graph = not trains and _builds_a_graph(workload, first)
    step = WholeStep(floor.finished(), expected.finished(), basis, began, is_known=is_known, trains=trains)
    guessed_share = expected.guessed / max(step.expected.peak()[0], 1)
    return step._replace(keeps_graph=keeps_graph, highest=expected.finished_at_most(), guessed_share=guessed_share)


def whole_step(trace: Trace, oom: Oom) -> WholeStep:
    def compute() -> WholeStep:
        return complete(batch.with_growth(load(trace, oom.device, oom=oom)), oom)

    notes = trace.notes
    known = oom, len(notes.tensors), len(notes.shapes), len(notes.optimizers), notes.renames
    return trace.cache.get(WholeStep, compute, inputs=known)
