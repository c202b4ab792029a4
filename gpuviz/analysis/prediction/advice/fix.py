"""One fix for a step that is too large: its sentence, its lines and its entry in the report."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from gpuviz.analysis import frameworks
from gpuviz.analysis.prediction.allocator import settings
from gpuviz.analysis.prediction.allocator.tuning import Prediction, Verdict
from gpuviz.analysis.prediction.predicting import Change
from gpuviz.analysis.prediction.step.baseline import Baseline
from gpuviz.units import counted, format_size

from .fix_lines import lines_for


class Fix(NamedTuple):
    baseline: Baseline
    change: Change
    prediction: Prediction

    @property
    def fits(self) -> bool:
        return not self.prediction.outcome.ooms

    @property
    def is_smaller_training_batch(self) -> bool:
        return self.baseline.trains and self.change.scale != 1

    @property
    def kind(self) -> str:
        """That of its main change."""
        change = self.change
        kinds = {
            "no_grad": change.no_grad,
            "eval_accumulation": change.offload,
            "precision": change.bfloat16,
            "batch": change.scale != 1,
            "checkpoint": change.checkpoint,
            "optimizer": change.optimizer,
        }
        return next((kind for kind, applies in kinds.items() if applies), "setting")

    @property
    def words(self) -> str:
        setting = "" if self.prediction.is_current or not self.fits else self.prediction.settings.name
        return " with ".join(filter(None, [self.prediction.change, setting]))

    @property
    def passes(self) -> int | None:
        """How many batches to accumulate in all. If the job's own number is unknown, it is the factor for that."""
        return round(1 / self.change.scale) * (self.baseline.passes_seen or 1) if self.change.accumulate else None

    @property
    def _effects(self) -> Iterator[str]:
        """What it changes besides memory, and what keeps the rest the same."""
        own, batch = self.baseline.passes_seen, self.baseline.batch
        if self.is_smaller_training_batch:
            if not self.passes:
                yield "this makes the effective batch smaller, which changes the training"
            elif not own:
                yield f"accumulate {self.passes} times as many batches for each step, to keep the effective batch"
            else:
                kept = f" of {batch.size * own:,}" if batch else ""
                yield f"accumulate {counted(self.passes, 'step')} to keep the effective batch{kept}"
            if self.baseline.likely.models.has(frameworks.BATCH_NORMS):
                yield "BatchNorm then takes its statistics from fewer samples"
        if self.change.optimizer == "adamw8bit":
            yield "the optimizer's state is rounded, so the loss differs slightly"
        if self.change.bfloat16:
            yield "the weights are rounded, so the results differ slightly"

    @property
    def sentence(self) -> str:
        peak, words, verdict = format_size(self.prediction.outcome.peak_allocated), self.words, self.prediction.verdict
        # A setting's name and a function's keep their case.
        opening = words if not self.prediction.change or self.change.no_grad else words[0].upper() + words[1:]
        if verdict is Verdict.UNKNOWN:
            return f"With {words} it is served; what the job asks for next is unknown."
        if not self.fits:
            outcome = "might just fit, but is too close to count on" if verdict is Verdict.TOO_CLOSE else "does not fit"
            return f"{opening} alone {outcome} ({peak})."
        return "; ".join([f"{opening} {verdict} ({peak})", *self._effects]) + "."

    @property
    def lines(self) -> list[str]:
        """What to paste into the job, or into its shell."""
        baseline, trace = self.baseline, self.prediction.trace
        methods = (root.checkpoint_method for root in baseline.likely.models.roots)
        lines = lines_for(
            self.change,
            trace.notes,
            baseline.batch and baseline.batch.size,
            trains=baseline.trains,
            passes_per_step=baseline.passes_seen,
            checkpoint_method=next(filter(None, methods), None),
        )
        return lines + ([] if self.prediction.is_current else [settings.line_to_paste(trace, self.prediction.settings)])

    def as_data(self) -> dict[str, Any]:
        """A `what_if()` result, with the arguments that give it."""
        change, batch = self.change, self.baseline.batch
        return self.prediction.as_data() | {
            "kind": self.kind,
            "change": self.words,
            "batch": round(batch.size * change.scale) if batch and change.scale != 1 else None,
            "batch_scale": change.scale if change.scale != 1 else None,
            "accumulate": self.passes,
            "checkpoint": ",".join(change.checkpoint) or None,
            "optimizer": change.optimizer,
            "lines": self.lines,
        }
