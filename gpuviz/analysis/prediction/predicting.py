"""Predicts the peak under a change to the job. What if and an OOM's fixes both come from here."""

from __future__ import annotations

import contextlib

from gpuviz.analysis import frameworks
from gpuviz.analysis.attribution import roles
from gpuviz.errors import GpuvizError
from gpuviz.units import MIB, format_size

from .allocator.limits import Limit
from .allocator.replay import replay
from .allocator.settings import Settings
from .allocator.tuning import Prediction, Verdict, limit_under
from .change import Change, changed
from .changes import batch, optimizers
from .recorded import coarse
from .recorded.workload import Workload
from .step.baseline import Baseline, Basis

# The margins for what the changes' models leave out. These are shares of the peak.
_BASE_MARGIN, _MOVING_MARGIN, _RESIZING_MARGIN = 0.005, 0.05, 0.025
_CONVOLUTION_MARGIN = 0.065  # At another batch, cuDNN may choose kernels with other workspaces.
# These are shares of the bytes that another batch adds or removes.
_MEASURED_GROWTH_MARGIN, _GUESSED_GROWTH_MARGIN = 0.015, 0.035
_UNSPLIT = 4 * MIB  # The allocator may hand out up to 1 MiB more than a large request asks for.


def _applied(workload: Workload, change: Change, baseline: Baseline) -> Workload:
    """Apply and cache every part of the change except the batch size, since a search tries many sizes."""
    if (key := (id(workload), change._replace(scale=1, accumulate=False))) not in baseline.changed:
        baseline.changed[key] = changed(workload, change)
    workload = baseline.changed[key]
    accumulates_already = baseline.basis is Basis.MEASURED and (baseline.passes_seen or 1) > 1
    return optimizers.accumulating(workload) if change.accumulate and not accumulates_already else workload


def _basis(baseline: Baseline, change: Change) -> str:
    how = "measured in two recordings" if baseline.is_paired else "judged from its role and shape"
    known = baseline.batch and f"the recorded batch is {baseline.batch.size:,}, from {baseline.batch.source}"
    parts = {
        "The recorded allocations are replayed through a model of the allocator": True,
        baseline.explanation: baseline.explanation,
        known or "the job's own batch size is not known": change.scale != 1,
        f"each block's growth with the batch is {how}": change.scale != 1,
        "gradients are accumulated to keep the effective batch": change.accumulate,
        "each checkpointed call keeps only its result, and runs again before its backward pass": change.checkpoint,
        "FSDP2 splits the parameters, gradients and optimizer state, and gathers a layer or two at a time": change.gpus,
        "the optimizer's memory is recomputed from the sizes of the trainable parameters": change.optimizer,
    }
    return "; ".join(words for words, applies in parts.items() if applies) + "."


def _margin(baseline: Baseline, change: Change, peak: int, unscaled: int) -> int:
    workload, is_on_gpu = baseline.likely, baseline.likely.device >= 0
    moves_blocks = any((change.checkpoint, change.no_grad, change.chunks, change.lora, change.gpus))
    resizes_blocks = any((change.optimizer, change.bfloat16, change.attention, baseline.basis is Basis.ESTIMATE))
    share = _BASE_MARGIN + _MOVING_MARGIN * moves_blocks + _RESIZING_MARGIN * resizes_blocks
    share += _CONVOLUTION_MARGIN * (change.scale != 1 and is_on_gpu and workload.models.has(frameworks.CONVOLUTIONS))
    is_surer = baseline.is_paired or peak < unscaled  # A smaller batch cannot magnify an error.
    margin = peak * share + abs(peak - unscaled) * (_MEASURED_GROWTH_MARGIN if is_surer else _GUESSED_GROWTH_MARGIN)
    if change.optimizer == "adafactor" and is_on_gpu and roles.WORKSPACE not in workload.blocks["role"]:
        # Its matrix products will allocate cuBLAS workspaces.
        margin += roles.workspace_sizes(workload.trace, workload.device)[0]
    return round(margin) + _UNSPLIT * (is_on_gpu and change != Change())


def _notes(baseline: Baseline, limit: Limit | None) -> list[str]:
    growth = baseline.growth and format_size(baseline.growth.per_step)
    notes = {
        (limit and limit.caveat) or "": limit and limit.caveat,
        "The file does not record the memory's size, so no limit applies. Give a capacity to set one.": not limit,
        "The rest of the failed step is unknown, so this is only a lower bound.": baseline.basis is Basis.LOWER_BOUND,
        f"Memory was still growing by {growth} a step, so the job will still run out of memory later.": growth,
        "The job's inputs vary in size, so a later input may need more memory.": baseline.variation,
        coarse.NOTE: baseline.likely.models.is_coarse,
    }
    return [note for note, applies in notes.items() if applies]


def cannot_fit(baseline: Baseline, change: Change, limit: Limit) -> bool:
    """A quick check, with no replay."""
    workload = _applied(baseline.likely, change, baseline)
    return batch.scaled(workload, change.scale).peak(baseline.first).bytes > limit.bytes


def predict(baseline: Baseline, change: Change, settings: Settings, limit: Limit | None) -> Prediction:
    """A change fits only if the top of its range does, with headroom for a larger input where inputs vary."""
    if change != Change():  # Fragmentation under a setting depends on the whole history.
        baseline = baseline.recent()
    trace, device = baseline.likely.trace, baseline.likely.device
    limit, unscaled = limit_under(trace, device, settings, limit), _applied(baseline.likely, change, baseline)
    lower_bound = highest = unscaled
    if baseline.basis is Basis.ESTIMATE:
        highest = _applied(baseline.highest, change, baseline)
        with contextlib.suppress(GpuvizError):  # A lower bound may lack the backward pass or optimizer to change.
            lower_bound = _applied(baseline.lower_bound, change, baseline)
    likely, (less, more) = batch.scaled(unscaled, change.scale), ("least", "most")[:: 1 if change.scale >= 1 else -1]
    lowest, highest = batch.scaled(lower_bound, change.scale, less), batch.scaled(highest, change.scale, more)
    free_run, requested = replay(likely, settings, None), likely.peak().bytes
    margin, rounding = _margin(baseline, change, requested, unscaled.peak().bytes), free_run.peak_allocated - requested
    low = max(min(lowest.peak().bytes, requested) + rounding - margin, 0)
    highest = batch.scaled(highest, baseline.headroom)
    high = max(highest.peak().bytes, requested) + rounding + margin
    outcome, verdict = free_run, None
    if limit:
        outcome = replay(likely, settings, limit)
        tighter = limit._replace(bytes=max(limit.bytes - margin, 1))
        is_close = highest.peak().bytes > tighter.bytes or replay(highest, settings, tighter).ooms
        verdict = _verdict(baseline, change, is_refused=bool(outcome.ooms), is_close=bool(is_close))
        if outcome.ooms:  # Replay without the limit, so that the peaks show the need.
            outcome = free_run._replace(ooms=outcome.ooms, retries=outcome.retries)
        elif verdict is Verdict.OUT_OF_MEMORY or (verdict is Verdict.TOO_CLOSE and baseline.is_too_large):
            outcome = outcome._replace(ooms=1)
    if baseline.trained_peak > outcome.peak_allocated:  # The training goes on as before.
        peak = baseline.trained_peak + rounding
        outcome = outcome._replace(peak_allocated=peak, peak_reserved=max(outcome.peak_reserved, peak))
        high = max(high, peak + margin)
    words, times = change.in_words(baseline), likely.blocks["time"][[0, -1]].tolist()
    span = min(low, outcome.peak_allocated), max(high, outcome.peak_allocated)
    notes, basis = _notes(baseline, limit), _basis(baseline, change)
    return Prediction(trace, device, settings, limit, outcome, notes, span, basis, words, tuple(times), verdict)


def _verdict(baseline: Baseline, change: Change, *, is_refused: bool, is_close: bool) -> Verdict:
    if is_refused or (baseline.growth and not change.stops_growth):
        return Verdict.OUT_OF_MEMORY
    if baseline.basis is Basis.LOWER_BOUND:
        return Verdict.UNKNOWN
    if is_close and (change != Change() or baseline.basis is not Basis.MEASURED or baseline.is_too_large):
        return Verdict.TOO_CLOSE
    is_certain = baseline.basis is not Basis.ESTIMATE and not baseline.variation and not baseline.growth
    is_certain &= not (change.chunks or change.lora or change.gpus)  # No such step was seen.
    return Verdict.FITS if is_certain else Verdict.SHOULD_FIT


def keeping_the_effective_batch(
    baseline: Baseline, change: Change, settings: Settings, limit: Limit | None
) -> tuple[Change, Prediction]:
    """Pair a smaller batch with gradient accumulation, unless the job fits only without accumulation."""
    if not (baseline.is_too_large and baseline.trains and round(1 / change.scale) > 1):
        return change, predict(baseline, change, settings, limit)
    kept = predict(baseline, accumulated := change._replace(accumulate=True), settings, limit)
    if not kept.outcome.ooms:
        return accumulated, kept
    plain = predict(baseline, change, settings, limit)
    is_better = list(Verdict).index(plain.verdict or Verdict.FITS) < list(Verdict).index(kept.verdict or Verdict.FITS)
    return (change, plain) if is_better else (accumulated, kept)
