"""The starting point of every prediction: the job's complete current step, and how that step is known."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property

from gpuviz.analysis import fatal_errors
from gpuviz.analysis.prediction.changes.checkpointing import unused_graphs
from gpuviz.analysis.prediction.recorded import batches
from gpuviz.analysis.prediction.recorded.batches import Batch, Variation
from gpuviz.analysis.prediction.recorded.workload import BACKWARD, FORWARD, OPTIMIZER, Workload
from gpuviz.session.cache import Lag
from gpuviz.session.tables.rows import Oom
from gpuviz.session.tables.versions import EVERYTHING, NOTES, Table
from gpuviz.session.trace import Trace
from gpuviz.units import listed

from . import backward, earlier_step, first_step
from .draft import Draft, Level
from .earlier_work import LeftOver, current_workload, workload_until
from .growth import Growth, kept_growth

LEARNT_AFTER_AN_OOM = Table.NAMES | Table.SHAPES | Table.TENSORS | Table.MODELS | Table.HOLDERS


class Basis(StrEnum):
    MEASURED = "measured"  # The complete step was recorded.
    EARLIER_STEP = "earlier_step"
    ESTIMATE = "estimate"
    LOWER_BOUND = "floor"  # Nothing can be said about the rest of the step.


@dataclass(frozen=True)
class Baseline:
    basis: Basis
    likely: Workload
    lower_bound: Workload  # Only what is certain to come. It equals `likely` unless the step is an estimate.
    highest: Workload
    first: int = 0  # The position at which the step begins.
    explanation: str = ""
    call: int = 0  # The model call that represents the step.
    trains: bool = False
    passes_seen: int | None = None  # The batches that the job accumulates for each optimizer step.
    variation: Variation | None = None
    growth: Growth | None = None
    left_over: LeftOver | None = None  # The workloads leave this out.
    is_one_request: bool = False  # Whether the failed allocation was outside any step.
    is_too_large: bool = True  # False for a job that ran within its capacity.
    trained_peak: int = 0  # The peak of the training before an evaluation, once `recent` has cut the training off.
    is_paired: bool = False  # Whether growth with the batch was read from two recordings.

    @cached_property
    def batch(self) -> Batch | None:
        return batches.batch_of(self.likely, self.call, trains=self.trains)

    def other_batch(self, above: float) -> Batch | None:
        """A measured job's evaluation batch if this step trains, or else its training batch.

        None unless that part of the job needs more than `above`.
        """
        workload = self.likely
        if self.basis is not Basis.MEASURED or not self.batch:
            return None
        is_other = (batches.in_training(workload) != self.trains)[workload.blocks["call"]]
        levels = workload.levels() * (is_other & (workload.blocks["phase"] == FORWARD))
        call = int(workload.blocks["call"][levels.argmax()])
        return batches.batch_of(workload, call, trains=not self.trains) if levels.max() > above else None

    @cached_property
    def keeps_graph(self) -> bool:
        """Whether the step saves activations although no backward pass follows."""
        at_peak = self.likely.live_at(self.likely.peak(self.first).position)
        return not self.trains and bool((unused_graphs(self.likely) & at_peak).any())

    @cached_property
    def changed(self) -> dict[object, Workload]:
        """A cache of the workloads under the changes that have been tried."""
        return {}

    @property
    def unused(self) -> int:
        return int(self.likely.blocks["requested"][self.likely.blocks["is_unused"]].sum())

    @property
    def headroom(self) -> float:
        """The factor by which a fix allows a later input to be larger."""
        return self.variation.headroom if self.variation and self.is_too_large else 1

    def recent(self) -> Baseline:
        """Only the step and what is live in it, which is quicker to change."""
        if not self.first:
            return self
        cut = {id(each): each.since(self.first) for each in (self.likely, self.lower_bound, self.highest)}
        lower_bound, likely, highest = (cut[id(each)] for each in (self.lower_bound, self.likely, self.highest))
        ends = self.likely.step_ends()
        trained = 0 if self.trains else self.likely.peak(0, int(ends[ends <= self.first].max(initial=0))).bytes
        return replace(self, likely=likely, lower_bound=lower_bound, highest=highest, first=0, trained_peak=trained)

    def before_the_step(self) -> Baseline:
        """A baseline of the steps that succeeded, as if no larger input ever came."""
        earlier = self.likely.with_blocks(self.likely.blocks[: self.first])
        return replace(self, likely=earlier, lower_bound=earlier, highest=earlier, first=0, variation=None)


def _whole(basis: Basis, workload: Workload, first: int = 0, explanation: str = "") -> Baseline:
    return Baseline(basis, workload, workload, workload, first, explanation)


def _estimate(drafts: list[Draft], explanation: str) -> Baseline:
    lower_bound, likely, highest = (draft.finished() for draft in drafts)
    added = list(dict.fromkeys(drafts[Level.LIKELY].assumptions))
    explanation += f", with {listed(added)}" if added else ""
    return Baseline(Basis.ESTIMATE, likely, lower_bound, highest, drafts[0].first, explanation)


def _from_earlier_step(workload: Workload, *, inputs_vary: bool) -> Baseline | None:
    starts = earlier_step.step_starts(workload)
    if not len(starts) or not (done := earlier_step.continued(workload, *starts[-2:].tolist())):
        return None
    previous, current = starts[-2:].tolist()
    trains = bool((done.blocks["phase"][previous:] > FORWARD).any())
    baseline = _whole(Basis.EARLIER_STEP, done, current, "the rest of the step is estimated from the previous step")
    has_optimizer = done.trace.notes.optimizers or (done.models.is_coarse and not done.trace.notes.models)
    if trains and has_optimizer and not len(done.step_ends()):  # It was still accumulating for its first update.
        drafts = [Draft(done, current, level) for level in Level]
        for draft in drafts:
            backward.add_update_and_next_step(draft, first_step.trained_models(done, previous))
        baseline = _estimate(drafts, "the rest of the pass is estimated from the previous pass")
    return replace(baseline, trains=trains, growth=kept_growth(workload, starts, inputs_vary=inputs_vary))


def _as_a_first_step(workload: Workload) -> Baseline:
    last = len(workload.blocks) - 1
    if (first := first_step.first_position(workload)) is None:
        loaded, explanation = first_step.with_unmoved_weights(workload) or (workload, "")
        return replace(_whole(Basis.LOWER_BOUND, loaded, last, explanation), is_one_request=True)
    trained = first_step.trained_models(workload, first)
    drafts = [first_step.drafted(workload, first, trained, level) for level in Level]
    baseline = _estimate(drafts, "no step had finished, so the rest is estimated")
    has_structure = any(
        module.weights for root in workload.models.roots for module in root.tree[workload.models.is_coarse :]
    )
    if not has_structure and workload.blocks["phase"][last] != OPTIMIZER:
        explanation = "no step had finished, and the recording does not show what was still to come"
        baseline = _whole(Basis.LOWER_BOUND, baseline.lower_bound, first, explanation)
    return replace(baseline, trains=bool(trained))


def complete(workload: Workload) -> Baseline:
    """Complete a workload that ends with the failed allocation."""
    blocks, call = workload.blocks, batches.main_call(workload, len(workload.blocks))
    variation, calls = batches.variation(workload, call), workload.calls[1:]
    # A first training step may call its model many times. Those are not steps, though they look like them.
    is_first_graph = not (blocks["phase"] > FORWARD).any() and ((calls["grad"] == 1) & (calls["training"] == 1)).any()
    is_first_graph &= bool(workload.trace.notes.optimizers) and not len(workload.step_ends())
    known = None if is_first_graph else _from_earlier_step(workload, inputs_vary=bool(variation))
    passes = batches.passes_per_step(workload)
    return replace(known or _as_a_first_step(workload), call=call, variation=variation, passes_seen=passes)


def failed_step(trace: Trace, oom: Oom) -> Baseline:
    def compute() -> Baseline:
        workload, left_over = workload_until(trace, oom)
        return replace(complete(workload), left_over=left_over)

    # Of the other tables, only what came before the OOM is read.
    return trace.cache.get(failed_step, compute, reads=LEARNT_AFTER_AN_OOM, given=oom, lag=Lag(EVERYTHING))


def unfinished_step(trace: Trace, device: int) -> Baseline | None:
    """The step that the job could not finish, unless it has been fixed since."""
    fatal = fatal_errors.fatal_ooms(trace, device) if trace.has_segments(device) else []
    return failed_step(trace, fatal[0]) if fatal and not fatal_errors.fixed_in(trace, fatal[0]) else None


def _as_it_ran(trace: Trace, device: int) -> Baseline:
    workload = current_workload(trace, device)
    call = batches.main_call(workload, workload.peak().position)
    trains = not call or batches.in_training(workload)[call]
    return replace(
        _whole(Basis.MEASURED, workload),
        call=call,
        trains=bool(trains and BACKWARD in workload.blocks["phase"]),
        passes_seen=batches.passes_per_step(workload),
        variation=batches.variation(workload, call),
        is_too_large="measured" in trace.notes.info,
    )


def baseline_of(trace: Trace, device: int) -> Baseline:
    reads = Table.EVENTS | NOTES
    return unfinished_step(trace, device) or trace.cache.get(
        Baseline, lambda: _as_it_ran(trace, device), reads=reads, given=device
    )
