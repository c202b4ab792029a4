"""Searches for the changes under which a step that is too large fits, least invasive first."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from gpuviz.analysis.attribution import roles
from gpuviz.analysis.prediction import predicting
from gpuviz.analysis.prediction.allocator import settings, tuning
from gpuviz.analysis.prediction.allocator.limits import Limit
from gpuviz.analysis.prediction.allocator.settings import Settings
from gpuviz.analysis.prediction.allocator.tuning import Verdict
from gpuviz.analysis.prediction.changes import checkpointing, optimizers, smaller
from gpuviz.analysis.prediction.predicting import Change
from gpuviz.analysis.prediction.recorded import batches
from gpuviz.analysis.prediction.recorded.workload import OPTIMIZER
from gpuviz.analysis.prediction.step.baseline import Baseline, Basis
from gpuviz.core import NEVER
from gpuviz.errors import GpuvizError
from gpuviz.session.tables.rows import Oom
from gpuviz.session.trace import Trace

from .fix import Fix

MOST_FIXES = 4
_SAME_REQUEST_NS = 1000
_CLOSE_FIT = 0.85  # Above this share of the capacity, holes that are hard to foresee could matter.
_SAME_PEAK = 0.99


def settings_that_serve(trace: Trace, oom: Oom, limit: Limit) -> list[Settings]:
    """The settings under which the refused request itself is served, best first."""
    tried = tuning.candidates(settings.recorded(trace, oom.time), limit)
    control, *others = tuning.predict(trace, oom.device, tried, limit, around=oom.time)
    if oom.time - control.outcome.last_oom_at >= _SAME_REQUEST_NS:  # The model does not reproduce this OOM.
        return []
    serving = [each for each in others if oom.time - each.outcome.last_oom_at >= _SAME_REQUEST_NS]
    serving = [each for each in serving if each.outcome.ooms < control.outcome.ooms]
    return [
        each.settings for each in sorted(serving, key=lambda each: (each.outcome.ooms, not each.settings.expandable))
    ]


def smaller_batches(baseline: Baseline) -> list[float]:
    """The scales worth trying, largest first. Divisors let gradient accumulation keep the same effective batch."""
    if not baseline.batch:
        return [1 / parts for parts in batches.possible_parts(baseline.likely, baseline.call)]
    size = baseline.batch.size
    divisors = {each for low in range(1, math.isqrt(size) + 1) if size % low == 0 for each in (low, size // low)}
    halves = {size >> n for n in range(1, size.bit_length())}
    return [each / size for each in sorted((divisors | halves) - {size}, reverse=True)]


class Search:
    def __init__(self, baseline: Baseline, limit: Limit, oom: Oom | None = None) -> None:
        """There is no `oom` if the step was measured."""
        self._whole, self._baseline, self._limit, self._oom = baseline, baseline.recent(), limit, oom
        self._trace, self._device = baseline.likely.trace, baseline.likely.device
        self._recorded = settings.recorded(self._trace, oom.time if oom else NEVER)
        self.too_little: list[Fix] = []  # Common changes that were tried alone, and do not fit.

    def _tried(self, baseline: Baseline, change: Change, wanted: Settings) -> Fix:
        return Fix(baseline, *predicting.keeping_the_effective_batch(baseline, change, wanted, self._limit))

    def _setting(self) -> Fix | None:
        if self._device < 0:
            return None
        if not self._oom:
            others = tuning.candidates(self._recorded, self._limit)[1:]
            serving = sorted(others, key=lambda each: not each.expandable)
        elif (serving := settings_that_serve(self._trace, self._oom, self._limit)) and self._is_served_at_most:
            (served,) = tuning.predict(self._trace, self._device, serving[:1], self._limit, around=self._oom.time)
            return Fix(self._whole, Change(), replace(served, verdict=Verdict.UNKNOWN))
        return next((fix for wanted in serving if (fix := self._tried(self._whole, Change(), wanted)).fits), None)

    @property
    def _is_served_at_most(self) -> bool:
        return self._whole.is_one_request and not self._whole.explanation

    def _change(self, change: Change) -> Fix | None:
        """The change with the recorded settings, or with expandable segments if it is too tight without them."""
        try:
            fix = self._tried(self._baseline, change, self._recorded)
        except GpuvizError:  # It does not apply to this job.
            return None
        peak, room = fix.prediction.outcome.peak_allocated, self._limit.bytes
        is_settled = fix.fits and fix.change.accumulate == (fix.is_smaller_training_batch) and peak < _CLOSE_FIT * room
        if self._recorded.expandable or self._device < 0 or peak > room or is_settled:
            return fix
        return self._tried(self._baseline, change, self._recorded.changed(expandable_segments="True"))

    def _smaller_batch(self, besides: Change) -> Fix | None:
        """The largest that fits and keeps the effective batch, or else the largest that fits.

        Accumulating keeps the gradients during the forward pass, which may not fit at any batch.
        """
        largest, scales = None, smaller_batches(self._baseline)
        least = self._change(besides._replace(scale=scales[-1])) if scales else None
        if not least or least.prediction.verdict is Verdict.OUT_OF_MEMORY:
            return None
        for scale in scales:
            fix = self._change(besides._replace(scale=scale))
            if fix and fix.prediction.verdict is Verdict.TOO_CLOSE and besides == Change():
                self.too_little = [fix]
            if fix and fix.fits and (fix.change.accumulate or not self._baseline.trains):
                return fix
            largest = largest or (fix if fix and fix.fits else None)
        return largest

    def _for_an_evaluation(self) -> Iterator[Fix | None]:
        workload = self._baseline.likely
        gathered = smaller.gathered_predictions(workload) & workload.live_at(workload.peak().position)
        base = Change(no_grad=self._baseline.keeps_graph, offload=bool(gathered.any()))
        yield (alone := self._change(base) if base != Change() else None)
        if not (alone and alone.fits):
            yield (batch := self._smaller_batch(base))
            if not batch and not workload.trace.notes.optimizers:
                yield self._change(base._replace(bfloat16=True))

    def _for_training(self) -> Iterator[Fix | None]:
        workload, blocks = self._baseline.likely, self._baseline.likely.blocks
        layers = () if checkpointing.recomputed(workload).any() else tuple(checkpointing.usual_patterns(workload))
        copies = blocks["requested"][(blocks["phase"] == OPTIMIZER) & (blocks["role"] != roles.STATE)].sum()
        makes_copies = 2 * copies > sum(each.bytes for each in workload.models.weights if each.trains)
        base, batch = Change(), self._smaller_batch(Change())
        if makes_copies and all(row.name in ("Adam", "AdamW") for row in optimizers.recorded(workload)):
            yield (alone := self._change(Change(optimizer="fused")))
            if not batch and not (alone and alone.fits):  # The optimizer's copies fit at no batch.
                base = Change(optimizer="fused")
                batch = self._smaller_batch(base)
        yield batch
        has_fix = bool(batch)
        if layers:
            yield (alone := self._change(Change(checkpoint=layers)))
            self.too_little += [alone] if alone and not alone.fits else []
            both = None if alone and alone.fits else self._smaller_batch(base._replace(checkpoint=layers))
            yield both if both and (not batch or both.change.scale > batch.change.scale) else None
            has_fix |= bool(both or (alone and alone.fits))
        if optimizers.has_8_bit_twin(workload):
            yield (alone := self._change(base := Change(optimizer="adamw8bit")))
            if not has_fix and not (alone and alone.fits):
                yield self._smaller_batch(base) or self._change(base := base._replace(checkpoint=layers))
                yield self._smaller_batch(base) if base.checkpoint else None

    def fixes(self) -> list[Fix]:
        """A floor promises nothing, so it has none, unless a setting serves a request that was no part of a step."""
        if self._whole.basis is Basis.FLOOR:
            return list(filter(None, [self._setting()])) if self._is_served_at_most else []
        changes = self._for_training() if self._baseline.trains else self._for_an_evaluation()
        found = [fix for fix in changes if fix and fix.fits]
        if any(fix.change.stops_growth for fix in found):  # A setting would only put the next OOM off.
            return found
        if setting := self._setting():  # A change that saves nothing would fit only through the same setting.
            alone = setting.prediction.outcome.peak_allocated
            found = [setting, *(fix for fix in found if fix.prediction.outcome.peak_allocated < _SAME_PEAK * alone)]
        return found[:MOST_FIXES]
