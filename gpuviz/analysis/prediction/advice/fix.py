"""One fix for a step that is too large: its sentence, its lines and its entry in the report."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from gpuviz.analysis import frameworks
from gpuviz.analysis.prediction.allocator import settings
from gpuviz.analysis.prediction.allocator.tuning import Prediction, Verdict
from gpuviz.analysis.prediction.change import Change
from gpuviz.analysis.prediction.recorded import batches
from gpuviz.analysis.prediction.step.baseline import Baseline
from gpuviz.units import counted, format_size

from . import stack
from .fix_lines import batch_lines, lines_for
from .options import HARM, harm_of_batch


class Fix(NamedTuple):
    baseline: Baseline
    kinds: frozenset[str]  # The options that the fix combines.
    change: Change
    prediction: Prediction

    @property
    def fits(self) -> bool:
        return not self.prediction.outcome.ooms

    @property
    def can_accumulate(self) -> bool:
        return self.baseline.trains and round(1 / self.change.scale) > 1

    @property
    def _harms(self) -> dict[str, float]:
        others = {"shard": self.change.gpus, "setting": not self.prediction.is_current}
        harms = {kind: HARM[kind] for kind in (*self.kinds, *filter(others.get, others))}
        return harms | {"batch": harm_of_batch(self.change, trains=self.baseline.trains)}

    @property
    def harm(self) -> float:
        return sum(self._harms.values())

    @property
    def kind(self) -> str:
        """The kind of the fix's most harmful change."""
        harms = {"setting": 0} | self._harms
        main = max(harms, key=harms.__getitem__)
        return "optimizer" if main in ("fused", "8 bits") else main

    def makes_needless(self, other: Fix) -> bool:
        has_less = self.kinds <= other.kinds and self.change.gpus == other.change.gpus
        # A fix that only changes a setting is always kept.
        has_less &= bool(self.prediction.change or not other.prediction.is_current)
        is_as_even = self.change.keeps_the_effective_batch >= other.change.keeps_the_effective_batch
        is_as_good = self.change.scale >= other.change.scale and (is_as_even or not self.baseline.trains)
        return has_less and is_as_good

    @property
    def words(self) -> str:
        setting = "" if self.prediction.is_current else self.prediction.settings.name
        return " with ".join(filter(None, [self.prediction.change, setting]))

    @property
    def passes(self) -> int | None:
        """The batches to accumulate for each optimizer step, or a factor if the job's own number is unknown."""
        return round((self.baseline.passes_seen or 1) / self.change.scale) if self.change.accumulate else None

    @property
    def _effects_of_the_batch(self) -> Iterator[str]:
        own, batch, workload = self.baseline.passes_seen, self.baseline.batch, self.baseline.likely
        if not self.passes:
            yield "this makes the effective batch smaller, which changes the training"
            return
        size = batch and round(batch.size * self.change.scale) * self.passes
        action = f"accumulate {counted(self.passes, 'step')}" if own else f"multiply accumulation by {self.passes}"
        if batch and size and size != batch.size * (own or 1):
            yield f"{action} for an effective batch of {size:,} in place of {batch.size * (own or 1):,}"
        else:
            yield f"{action} to keep the effective batch" + (f" of {size:,}" if size and own else "")
        if batches.may_compare_samples(workload, self.baseline.call):
            yield "if the loss compares samples within a batch, accumulation may change it"

    @property
    def _effects(self) -> Iterator[str]:
        """Clauses on what the fix changes besides memory, and on how to keep the training the same."""
        change, is_smaller = self.change, self.baseline.trains and self.change.scale != 1
        yield from self._effects_of_the_batch if is_smaller else ()
        has_norms = self.baseline.likely.models.has(frameworks.BATCH_NORMS)
        effects = {
            "BatchNorm then takes its statistics from fewer samples": has_norms and is_smaller,
            "BatchNorm then updates its running statistics twice a step": has_norms and change.checkpoint,
            "checkpointing is on, but does nothing in eval mode; dropout will be on too": change.train_mode,
            "longer inputs are truncated": change.length,
            "the optimizer's state is quantized, so the loss differs slightly": change.optimizer == "adamw8bit",
            "the weights are rounded, so the results differ slightly": change.bfloat16,
            "only the adapters train, which suits a pretrained model": change.lora,
            "each GPU takes this batch, so the effective batch grows with the number of GPUs": change.gpus,
        }
        yield from filter(effects.get, effects)

    @property
    def sentence(self) -> str:
        peak, words, verdict = format_size(self.prediction.outcome.peak_allocated), self.words, self.prediction.verdict
        # Code keeps its case at the start of a sentence.
        is_code = not self.prediction.change or words.startswith(("torch.", "model.", "del "))
        outcome = f"{words if is_code else words[0].upper() + words[1:]} {verdict} ({peak})"
        if verdict is Verdict.UNKNOWN:
            outcome = f"With {words} this allocation succeeds ({peak}); what the job allocates next is unknown"
        return "; ".join([outcome, *self._effects]) + "."

    @property
    def caveats(self) -> list[str]:
        notes, expands = self.prediction.trace.notes, self.prediction.settings.expandable
        fused = stack.fused_caveat(notes) if self.change.optimizer == "fused" else None
        expandable = stack.expandable_segments_caveat(notes) if expands and not self.prediction.is_current else None
        return list(filter(None, [fused, expandable]))

    @property
    def _lines_for_the_other_batch(self) -> list[str]:
        """The prediction for a measured job shrinks both its training and its evaluation batch, so give both lines."""
        baseline, notes, peak = self.baseline, self.prediction.trace.notes, self.prediction.outcome.peak_allocated
        if self.change.scale == 1 or not (other := baseline.other_batch(peak)):
            return []
        change = self.change._replace(accumulate=not baseline.trains)
        lines = batch_lines(change, notes, other.size, baseline.passes_seen, trains=not baseline.trains)
        heading = f"# And for the {'evaluation' if baseline.trains else 'training'}:"
        return [] if other == baseline.batch and not frameworks.trainer_of(notes) else [heading, *lines]

    @property
    def lines(self) -> list[str]:
        """What to paste into the job, or into its shell."""
        setting = settings.lines_to_paste(self.prediction.trace, self.prediction.settings)
        lines = [*lines_for(self.change, self.baseline), *self._lines_for_the_other_batch]
        return lines + ([] if self.prediction.is_current else setting)

    def as_data(self) -> dict[str, Any]:
        """A `what_if()` result, with the arguments that give it."""
        change, batch = self.change, self.baseline.batch
        return self.prediction.as_data() | {
            "kind": self.kind,
            "change": self.words,
            "sentence": self.sentence,
            "batch": round(batch.size * change.scale) if batch and change.scale != 1 else None,
            "batch_scale": change.scale if change.scale != 1 else None,
            "accumulate": self.passes,
            "checkpoint": ",".join(change.checkpoint) or None,
            "optimizer": change.optimizer,
            "gpus": change.gpus,
            "lines": self.lines,
        }
