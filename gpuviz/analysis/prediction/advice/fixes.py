"""Searches for the changes under which a step that ran out of memory fits, least invasive first."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from gpuviz.analysis.prediction import predicting
from gpuviz.analysis.prediction.advice.fix_lines import lines_for
from gpuviz.analysis.prediction.allocator import settings, tuning
from gpuviz.analysis.prediction.allocator.limits import Limit
from gpuviz.analysis.prediction.allocator.settings import Settings
from gpuviz.analysis.prediction.allocator.tuning import Prediction
from gpuviz.analysis.prediction.predicting import Baseline, Change, batch, checkpointing, optimizers
from gpuviz.analysis.prediction.recorded.parameters import module_classes
from gpuviz.analysis.prediction.step.whole_step import WholeStep
from gpuviz.errors import GpuvizError
from gpuviz.session.tables.rows import Oom
from gpuviz.units import counted, format_size

MOST_FIXES = 4
_SAME_REQUEST_NS = 1000
_BATCH_NORMS = ("BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "SyncBatchNorm")


class Fix(NamedTuple):
    change: Change
    prediction: Prediction
    batch: int | None  # The recorded one.
    trains: bool = True
    passes_per_step: int | None = None  # How many batches the job accumulates already, if that is known.

    @property
    def fits(self) -> bool:
        return not self.prediction.outcome.ooms

    @property
    def is_close(self) -> bool:
        """Whether its likely peak is within the limit, although it cannot be said to fit."""
        limit = self.prediction.limit
        return not self.fits and not (limit and self.prediction.outcome.peak_allocated > limit.bytes)

    @property
    def words(self) -> str:
        setting = "" if self.prediction.is_current or not self.fits else self.prediction.settings.name
        return " with ".join(filter(None, [self.prediction.change, setting]))

    @property
    def passes(self) -> int | None:
        """How many batches to accumulate in all, so that the effective batch stays the same."""
        return round(1 / self.change.scale) * (self.passes_per_step or 1) if self.change.accumulate else None

    @property
    def _batch_effect(self) -> str:
        if self.change.scale == 1 or not self.trains:
            return ""
        if not self.passes:
            return "this makes the effective batch smaller, which changes the training"
        if not self.passes_per_step:
            return f"accumulate {self.passes} times as many batches for each step, to keep the effective batch"
        kept = f" of {self.batch * self.passes_per_step:,}" if self.batch else ""
        return f"accumulate {counted(self.passes, 'step')} to keep the effective batch{kept}"

    @property
    def _other_effects(self) -> Iterator[str]:
        """What it changes besides memory."""
        classes = module_classes(self.prediction.trace).values()
        if self.trains and self.change.scale != 1 and any(kind in _BATCH_NORMS for kind in classes):
            yield "BatchNorm then takes its statistics from fewer samples"
        if self.change.optimizer == "adamw8bit":
            yield "the optimizer's state is rounded, so the loss differs slightly"

    @property
    def sentence(self) -> str:
        peak, words = format_size(self.prediction.outcome.peak_allocated), self.words
        # A setting's name and a function's keep their case.
        opening = words if not self.prediction.change or self.change.no_grad else words[0].upper() + words[1:]
        if not self.fits:
            verdict = "might just fit, but is too close to count on" if self.is_close else "does not fit"
            return f"{opening} alone {verdict} ({peak})."
        return "; ".join(filter(None, [f"{opening} fits ({peak})", self._batch_effect, *self._other_effects])) + "."

    @property
    def lines(self) -> list[str]:
        """What to paste into the job, or into its shell."""
        trace = self.prediction.trace
        lines = lines_for(
            self.change, trace.notes, self.batch, trains=self.trains, passes_per_step=self.passes_per_step
        )
        return (
            lines if self.prediction.is_current else [*lines, settings.line_to_paste(trace, self.prediction.settings)]
        )

    def as_data(self) -> dict[str, Any]:
        """A `what_if()` result, with the arguments that give it."""
        change = self.change
        return self.prediction.as_data() | {
            "change": self.words,
            "batch": round(self.batch * change.scale) if self.batch and change.scale != 1 else None,
            "batch_scale": change.scale if change.scale != 1 else None,
            "accumulate": self.passes,
            "checkpoint": ",".join(change.checkpoint) or None,
            "optimizer": change.optimizer,
            "lines": self.lines,
        }


def settings_that_serve(step: WholeStep, oom: Oom, limit: Limit) -> list[Settings]:
    """The settings under which the refused request itself is served, best first."""
    trace = step.floor.trace
    tried = tuning.candidates(settings.recorded(trace, oom.time), limit)
    control, *others = tuning.predict(trace, oom.device, tried, limit, around=oom.time)
    if oom.time - control.outcome.last_oom_at >= _SAME_REQUEST_NS:  # The model does not reproduce this OOM.
        return []
    serving = [each for each in others if oom.time - each.outcome.last_oom_at >= _SAME_REQUEST_NS]
    serving = [each for each in serving if each.outcome.ooms < control.outcome.ooms]
    return [
        each.settings for each in sorted(serving, key=lambda each: (each.outcome.ooms, not each.settings.expandable))
    ]


class Search:
    def __init__(self, step: WholeStep, oom: Oom, limit: Limit) -> None:
        self._step, self._oom, self._limit = step, oom, limit
        facts = step.floor.trace.notes.info.get("trainer", {})
        self._whole = Baseline(step.expected, step)
        self._baseline = self._whole.recent()
        if step.trains and (known := facts.get("batch")):
            self._baseline = replace(self._baseline, workload=replace(self._baseline.workload, batch=known))
        self._passes_seen = None if step.is_floor else optimizers.passes_per_step(step.expected, step.first)
        self._passes_per_step = facts.get("accumulation", self._passes_seen)
        self._recorded = settings.recorded(step.floor.trace, oom.time)
        self.too_little: list[Fix] = []  # Common changes that were tried alone, and do not fit.

    def _tried(self, baseline: Baseline, change: Change, wanted: Settings) -> Fix:
        prediction = predicting.predict(baseline, change, wanted, self._limit, with_margin=True)
        return Fix(change, prediction, baseline.workload.batch, self._step.trains, self._passes_per_step)

    def setting(self) -> Fix | None:
        serving = settings_that_serve(self._step, self._oom, self._limit)
        if self._step.is_one_request and serving:
            trace, device = self._step.floor.trace, self._oom.device
            return Fix(
                Change(), tuning.predict(trace, device, serving[:1], self._limit, around=self._oom.time)[0], None
            )
        return next((fix for wanted in serving if (fix := self._tried(self._whole, Change(), wanted)).fits), None)

    def _change(self, change: Change) -> Fix | None:
        """The change with the recorded settings, or with expandable segments if it is too tight without them."""
        try:
            fix = self._tried(self._baseline, change, self._recorded)
        except GpuvizError:  # It does not apply to this job.
            return None
        peak, room = fix.prediction.outcome.peak_allocated, self._limit.bytes
        # Holes are hard to foresee in a step that never ran, so a close fit gets the setting that leaves fewest.
        if self._recorded.expandable or peak > room or (fix.fits and peak < 0.85 * room):
            return fix
        return self._tried(self._baseline, change, self._recorded.changed(expandable_segments="True"))

    def _smaller_batch(self, besides: Change) -> Fix | None:
        """The largest that fits and keeps the effective batch, or else the largest that fits.

        Accumulating keeps the gradients during the forward pass, which may not fit at any batch.
        """
        largest = None
        for scale in batch.smaller_batches(self._baseline.workload.batch):
            fix = self._change(besides._replace(scale=scale))
            if fix and fix.is_close and besides == Change():
                self.too_little = [fix]
            if fix and fix.fits and (kept := self._accumulating(fix) if self._step.trains else fix):
                return kept
            largest = largest or (fix if fix and fix.fits else None)
        return largest

    def _accumulating(self, fix: Fix) -> Fix | None:
        change = fix.change._replace(accumulate=True)
        if abs(1 / change.scale - round(1 / change.scale)) > 1e-6:
            return None
        if self._passes_seen and self._passes_seen > 1:  # The recorded step keeps its gradients already.
            return fix._replace(change=change)
        return kept if (kept := self._change(change)) and kept.fits else None

    def _changes(self) -> Iterator[Fix | None]:
        step, workload = self._step, self._baseline.workload
        if step.keeps_graph:
            yield self._change(Change(no_grad=True))
        if not step.trains:
            yield self._smaller_batch(Change(no_grad=step.keeps_graph))
            return
        layers = () if checkpointing.recomputes(workload) else tuple(checkpointing.usual_patterns(workload))
        is_adam = optimizers.recorded_class(workload) in ("Adam", "AdamW")
        base, smaller = Change(), self._smaller_batch(Change())
        if is_adam and optimizers.makes_copies(workload):
            yield (alone := self._change(Change(optimizer="fused")))
            if not smaller and not (alone and alone.fits):  # The optimizer's copies fit at no batch.
                base = Change(optimizer="fused")
                smaller = self._smaller_batch(base)
        yield smaller
        if layers:
            yield (alone := self._change(Change(checkpoint=layers)))
            self.too_little += [alone] if alone and not alone.fits else []
            larger = None if alone and alone.fits else self._smaller_batch(base._replace(checkpoint=layers))
            yield larger if larger and (not smaller or larger.change.scale > smaller.change.scale) else None
        if optimizers.has_8_bit_twin(workload):
            yield (alone := self._change(Change(optimizer="adamw8bit")))
            if not smaller and not (alone and alone.fits):
                yield self._smaller_batch(Change(checkpoint=layers, optimizer="adamw8bit"))

    def fixes(self) -> list[Fix]:
        """There are none if the rest of the step is unknown, or if memory was still growing."""
        if not self._step.is_known or self._step.growth:
            return []
        setting = self.setting()
        changed = [] if self._step.is_one_request else [fix for fix in self._changes() if fix and fix.fits]
        if setting:  # A change that saves nothing would fit only through the same setting.
            alone = setting.prediction.outcome.peak_allocated
            changed = [setting, *(fix for fix in changed if fix.prediction.outcome.peak_allocated < 0.99 * alone)]
        return changed[:MOST_FIXES]
