"""Predicts the peak under a change to the job: another batch, checkpointing or another optimizer."""

from __future__ import annotations

import contextlib
import re
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gpuviz.analysis import fatal_errors
from gpuviz.analysis.attribution import roles
from gpuviz.analysis.prediction.allocator.limits import Limit
from gpuviz.analysis.prediction.allocator.replay import replay
from gpuviz.analysis.prediction.allocator.settings import Settings
from gpuviz.analysis.prediction.allocator.tuning import Prediction, limit_under
from gpuviz.analysis.prediction.changes import batch, checkpointing, optimizers
from gpuviz.analysis.prediction.recorded.parameters import module_classes
from gpuviz.analysis.prediction.recorded.workload import Workload, load
from gpuviz.analysis.prediction.step.whole_step import WholeStep, whole_step
from gpuviz.core import select
from gpuviz.errors import GpuvizError
from gpuviz.session.tables.versions import NOTES, Table
from gpuviz.session.trace import Trace
from gpuviz.units import MIB, format_size, listed

# How far off a prediction may be, beyond what its doubtful blocks explain. These are shares of the peak.
_BASE_ERROR, _CHECKPOINT_ERROR, _OPTIMIZER_ERROR = 0.005, 0.05, 0.025
# These are shares of the bytes that the change adds or removes.
_MEASURED_GROWTH_ERROR, _GUESSED_GROWTH_ERROR, _FIRST_STEP_ERROR = 0.015, 0.035, 0.03
_CONVOLUTION_ERROR = 0.065  # A share of the peak. At another batch, cuDNN may choose kernels with other workspaces.
_UNLIKE_LAYER_ERROR = 0.5  # A share of the bytes in layers that are unlike any that finished.
_OPTIMIZER_WORDS = {
    "sgd": "SGD with no momentum",
    "adamw": "AdamW",
    "fused": "a fused optimizer",
    "adamw8bit": "8-bit AdamW",
    "adafactor": "Adafactor",
}


def _batch_in_words(scale: float, recorded: int | None) -> str:
    if recorded:
        return f"a batch of {round(recorded * scale):,}"
    shares = {1 / 2: "half", 1 / 4: "a quarter of", 1 / 8: "an eighth of", 1 / 16: "a sixteenth of"}
    return f"{shares.get(scale, f'{scale:g} times')} the batch"


class Change(NamedTuple):
    scale: float = 1  # Of the batch.
    checkpoint: tuple[str, ...] = ()
    optimizer: str | None = None
    accumulate: bool = False  # Whether gradients are accumulated over several passes.
    no_grad: bool = False

    def in_words(self, recorded_batch: int | None) -> str:
        parts = [
            "torch.no_grad()" if self.no_grad else "",
            _batch_in_words(self.scale, recorded_batch) if self.scale != 1 else "",
            f"checkpointing {', '.join(self.checkpoint)}" if self.checkpoint else "",
            _OPTIMIZER_WORDS[self.optimizer] if self.optimizer else "",
        ]
        return listed(list(filter(None, parts)))


@dataclass(frozen=True)
class Baseline:
    """What predictions start from: the recorded requests, with a failed step completed."""

    workload: Workload
    step: WholeStep | None = None
    is_measured: bool = False  # Whether growth with the batch was read from two recordings.

    def recent(self) -> Baseline:
        """Only the failed step and what is live in it, which is quicker to change."""
        if not (step := self.step):
            return self

        def cut(workload: Workload) -> Workload:
            return workload.with_blocks(select(workload.blocks, workload.blocks["done"] >= step.first))

        recent = step._replace(
            floor=cut(step.floor), expected=cut(step.expected), highest=step.highest and cut(step.highest)
        )
        return replace(self, workload=recent.expected, step=recent)


def unfinished_step(trace: Trace, device: int) -> WholeStep | None:
    """The step that the job could not finish, unless it has been mended since."""
    fatal = fatal_errors.fatal_ooms(trace, device) if trace.has_segments(device) else []
    return whole_step(trace, fatal[0]) if fatal and not fatal_errors.mended_in(trace, fatal[0]) else None


def baseline_of(trace: Trace, device: int) -> Baseline:
    if step := unfinished_step(trace, device):
        return Baseline(step.expected, step)
    reads = Table.EVENTS | NOTES
    return Baseline(
        trace.cache.get(Baseline, lambda: batch.with_growth(load(trace, device)), reads=reads, given=device)
    )


def _applied(workload: Workload, change: Change, first: float) -> Workload:
    """Every part of the change but the batch."""
    if change.no_grad:
        owners = workload.blocks["owner"]  # The same loop's last pass may have left its graph, too.
        workload = checkpointing.without_graphs(workload, np.isin(owners, owners[workload.blocks["start"] >= first]))
    if change.checkpoint:
        workload = checkpointing.checkpointed(workload, change.checkpoint)
    if change.optimizer is not None:
        workload = optimizers.with_optimizer(workload, change.optimizer)
    return optimizers.accumulating(workload) if change.accumulate else workload


def _basis(baseline: Baseline, change: Change) -> str:
    workload, parts = baseline.workload, ["The recorded requests are replayed through a model of the allocator"]
    parts += [baseline.step.basis] if baseline.step else []
    if change.scale != 1:
        guessed = (
            "read from its shape" if workload.batch else "guessed from its phase and size, since there are no shapes"
        )
        parts.append(
            f"each block's growth with the batch is {'measured in two recordings' if baseline.is_measured else guessed}"
        )
    if change.checkpoint:
        parts.append("each checkpointed call keeps only its result, and runs again before its backward pass")
    if change.optimizer:
        parts.append("the optimizer's blocks are replaced, by the sizes of the parameters that train")
    return "; ".join(parts) + "."


def _error(baseline: Baseline, change: Change, peak: int, unscaled: int) -> float:
    error = peak * (_BASE_ERROR + _CHECKPOINT_ERROR * bool(change.checkpoint or change.no_grad))
    error += peak * _OPTIMIZER_ERROR * bool(change.optimizer)
    if change.scale != 1 and baseline.workload.device >= 0:
        classes = module_classes(baseline.workload.trace).values()
        error += peak * _CONVOLUTION_ERROR * any(re.fullmatch(r"Conv(Transpose)?\dd", kind) for kind in classes)
    if (
        change.optimizer == "adafactor" and baseline.workload.device >= 0
    ):  # Its products may need cuBLAS's first workspace.
        error += roles.WORKSPACE_SIZES[0] * (roles.WORKSPACE not in baseline.workload.blocks["role"])
    is_surer = baseline.is_measured or peak < unscaled  # A smaller batch multiplies no mistake.
    error += abs(peak - unscaled) * (_MEASURED_GROWTH_ERROR if is_surer else _GUESSED_GROWTH_ERROR)
    if baseline.step and baseline.step.is_floor:
        error += peak * (_FIRST_STEP_ERROR + _UNLIKE_LAYER_ERROR * baseline.step.guessed_share)
    # The allocator may hand out up to 1 MiB more than a large request asks for.
    return error + (4 * MIB if baseline.workload.device >= 0 and change != Change() else 0)


def _notes(baseline: Baseline, limit: Limit | None) -> list[str]:
    notes = [limit.caveat] if limit and limit.caveat else []
    if limit is None:
        notes.append("The file does not hold the memory's size, so nothing is refused. Give a capacity to set one.")
    if baseline.step and not baseline.step.is_known:
        notes.append("The rest of the failed step is unknown, so this is only a floor.")
    if baseline.step and baseline.step.growth:
        notes.append(
            f"Memory was still growing by {format_size(baseline.step.growth.per_step)} a step, so it runs out later."
        )
    return notes


def predict(
    baseline: Baseline, change: Change, settings: Settings, limit: Limit | None, *, with_margin: bool = False
) -> Prediction:
    """With `with_margin`, the job counts as fitting only if it would at the top of its range."""
    trace, device, first = (
        baseline.workload.trace,
        baseline.workload.device,
        baseline.step.first if baseline.step else 0,
    )
    limit, unscaled = limit_under(trace, device, settings, limit), _applied(baseline.workload, change, first)
    changed = batch.scaled(unscaled, change.scale)
    requested, free_run = changed.peak().bytes, replay(changed, settings, None)
    highest = baseline.step and baseline.step.highest and _applied(baseline.step.highest, change, first)
    bounds = [unscaled, highest] if highest else [unscaled]
    if baseline.step and baseline.step.is_floor:
        with contextlib.suppress(GpuvizError):  # A floor may lack the backward pass or optimizer that a change acts on.
            bounds.append(_applied(baseline.step.floor, change, first))
    ends = [batch.scaled(each, change.scale, share).peak().bytes for each in bounds for share in ("least", "most")]
    peak, error = free_run.peak_allocated, _error(baseline, change, requested, unscaled.peak().bytes)
    low, high = (
        round(peak + min(*ends, requested) - requested - error),
        round(peak + max(*ends, requested) - requested + error),
    )
    room = limit and with_margin and limit._replace(bytes=max(limit.bytes - (high - peak), 1)) or limit
    outcome = replay(changed, settings, room) if room else free_run
    if with_margin and limit and not outcome.ooms and highest:  # It also leaves other holes.
        room = limit._replace(bytes=max(limit.bytes - round(error), 1))
        outcome = outcome._replace(ooms=replay(batch.scaled(highest, change.scale), settings, room).ooms)
    if outcome.ooms:  # Then the peaks say what the job would need.
        outcome = free_run._replace(ooms=outcome.ooms, retries=outcome.retries)
    elif baseline.step and baseline.step.growth and limit:
        outcome = outcome._replace(ooms=1)
    words = change.in_words(baseline.workload.batch)
    span = min(max(low, 0), outcome.peak_allocated), max(high, outcome.peak_allocated)
    notes, covers = _notes(baseline, limit), (int(changed.times[0]), int(changed.times[-1]))
    return Prediction(trace, device, settings, limit, outcome, notes, span, _basis(baseline, change), words, covers)
