"""Works out what the whole step needs when a request in it was refused."""

from __future__ import annotations

from typing import NamedTuple

from gpuviz.analysis.attribution.loops import call_site
from gpuviz.analysis.prediction.changes.checkpointing import saves_activations
from gpuviz.analysis.prediction.changes.optimizers import optimizer_steps
from gpuviz.analysis.prediction.recorded.workload import FOREVER, FORWARD, NO_PHASE, OPTIMIZER, Workload
from gpuviz.analysis.prediction.step import earlier_step, earlier_work, failed_pass
from gpuviz.analysis.prediction.step.first_step import Draft
from gpuviz.analysis.prediction.step.growth import Growth, inputs_grow, kept_growth
from gpuviz.session.cache import Lag
from gpuviz.session.tables.rows import Oom
from gpuviz.session.tables.versions import EVERYTHING, Table
from gpuviz.session.trace import Trace
from gpuviz.units import listed

LEARNT_AFTER_AN_OOM = Table.NAMES | Table.SHAPES | Table.TENSORS | Table.MODELS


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
    inputs_grow: bool = False  # Whether each of the last steps had larger inputs than the one before.
    highest: Workload | None = None  # With what only may come, too.
    guessed_share: float = 0  # Of the expected peak, in layers that are unlike any that finished.
    left_over: earlier_work.LeftOver | None = None  # The workloads are without it.

    @property
    def is_one_request(self) -> bool:
        """Whether the request was no part of any step, so that nothing is known to follow it."""
        return self.is_known and self.is_floor and self.floor is self.expected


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
    trains, has_growing_inputs = bool((step["phase"] > FORWARD).any()), inputs_grow(workload, starts)
    growth = kept_growth(workload, starts, has_growing_inputs=has_growing_inputs)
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
    peak_at = workload.peak(step["start"][0], began).position
    keeps_graph = not trains and saves_activations(step[step["start"] <= peak_at], peak_at)
    whole = WholeStep(done, done, basis, began, is_floor=False, trains=trains, keeps_graph=keeps_graph, growth=growth)
    return whole._replace(inputs_grow=has_growing_inputs)


def complete(workload: Workload, oom: Oom) -> WholeStep:
    """`workload` ends with the refused request."""
    graph_began = failed_pass.first_of_unfinished_graph(workload, oom)
    if graph_began is None and (known := _from_earlier_step(workload)):
        return known
    blocks, last_call = workload.blocks, failed_pass.first_of_last_call(workload, oom)
    first = last_call if graph_began is None else graph_began
    unfinished = (blocks["phase"][first:] == FORWARD) & (blocks["end"][first:] == FOREVER)
    began, has_backward = float(blocks["start"][min(first, len(blocks) - 1)]), (blocks["phase"][first:] > FORWARD).any()
    if (
        blocks["phase"][-1] == NO_PHASE
        and (has_backward or not unfinished.any())
        and not call_site(workload.owner(oom.owner))
    ):
        return WholeStep(workload, workload, "the request is no part of a step that the recording shows", began)
    trains = graph_began is not None or failed_pass.is_training(workload, first)
    floor, expected = (
        _drafted(workload, first, last_call, trains=trains, as_floor=as_floor) for as_floor in (True, False)
    )
    is_known = any(parameter.module for parameter in workload.parameters) or blocks["phase"][-1] == OPTIMIZER
    is_known |= not trains and bool(floor.assumptions)
    basis = f"no step had finished, so it is completed with {listed(expected.assumptions)}"
    if not expected.assumptions:
        basis = "no step had finished, and the recording does not show what was still to come"
    if is_known and (reason := failed_pass.unknown_part(workload, last_call, trains=trains)):
        basis, is_known = f"{basis}; the rest is unknown, since {reason}", False
    keeps_graph = not trains and failed_pass.builds_a_graph(workload, first)
    step = WholeStep(floor.finished(), expected.finished(), basis, began, is_known=is_known, trains=trains)
    guessed_share = expected.guessed / max(step.expected.peak().bytes, 1)
    return step._replace(keeps_graph=keeps_graph, highest=expected.finished_at_most(), guessed_share=guessed_share)


def whole_step(trace: Trace, oom: Oom) -> WholeStep:
    def compute() -> WholeStep:
        workload, left_over = earlier_work.workload_until(trace, oom)
        return complete(workload, oom)._replace(left_over=left_over)

    # Of the other tables, only what came before the OOM is read.
    return trace.cache.get(WholeStep, compute, reads=LEARNT_AFTER_AN_OOM, given=oom, lag=Lag(EVERYTHING))
