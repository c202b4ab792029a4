"""Searches for the changes under which a step that is too large fits, least harmful first."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from gpuviz.analysis.prediction import predicting
from gpuviz.analysis.prediction.allocator import settings, tuning
from gpuviz.analysis.prediction.allocator.limits import Limit
from gpuviz.analysis.prediction.allocator.settings import Settings
from gpuviz.analysis.prediction.allocator.tuning import Verdict
from gpuviz.analysis.prediction.change import Change
from gpuviz.analysis.prediction.recorded import batches
from gpuviz.analysis.prediction.step.baseline import Baseline, Basis
from gpuviz.core import NEVER
from gpuviz.errors import GpuvizError
from gpuviz.session.tables.rows import Oom
from gpuviz.session.trace import Trace

from . import stack
from .fix import Fix
from .options import HARM, HARMLESS, LAST_RESORT, options

MOST_FIXES = 4
_SAME_REQUEST_NS = 1000
_CLOSE_FIT = 0.85  # Above this share of the capacity, unpredictable fragmentation could cause an OOM.
_WORTH_A_LARGER_BATCH = 1.25
_TOO_HARMFUL = 15  # If every ordinary fix is this harmful, the last resorts are tried too.
_NUMBERS_OF_GPUS = (*range(2, 9), 12, 16, 24, 32, 48, 64, 128, 256, 512)
Kinds = frozenset[str]


def _usable(trace: Trace, current: Settings, limit: Limit) -> list[Settings]:
    is_refused = stack.refuses_expandable_segments(trace.notes) and not current.expandable
    return [each for each in tuning.candidates(current, limit) if not (each.expandable and is_refused)]


def settings_that_avoid(trace: Trace, oom: Oom, limit: Limit) -> list[Settings]:
    """The allocator settings under which the failed allocation would succeed, best first."""
    tried = _usable(trace, settings.recorded(trace, oom.time), limit)
    control, *others = tuning.predict(trace, oom.device, tried, limit, around=oom.time)
    if oom.time - control.outcome.last_oom_at >= _SAME_REQUEST_NS:  # The model does not reproduce this OOM.
        return []
    avoiding = [each for each in others if oom.time - each.outcome.last_oom_at >= _SAME_REQUEST_NS]
    avoiding = [each for each in avoiding if each.outcome.ooms < control.outcome.ooms]
    avoiding.sort(key=lambda each: (each.outcome.ooms, not each.settings.expandable))
    return [each.settings for each in avoiding]


def _even_scales(baseline: Baseline) -> list[float]:
    """Batch scales that divide the batch evenly, largest first, so that accumulation keeps the effective batch."""
    if baseline.basis is Basis.LOWER_BOUND:  # No step had begun.
        return []
    if not baseline.batch:
        return [1 / parts for parts in batches.possible_parts(baseline.likely, baseline.call)]
    size = baseline.batch.size
    divisors = {each for low in range(1, math.isqrt(size) + 1) if size % low == 0 for each in (low, size // low)}
    return [each / size for each in sorted(divisors - {size}, reverse=True)]


def _first(values: Sequence[float], fix_at: Callable[[float], Fix | None]) -> Fix | None:
    """Find the first value that gives a fix, assuming that every later value gives one too."""
    if not values or not fix_at(values[-1]):
        return None
    return fix_at(values[bisect.bisect_left(values, True, hi=len(values) - 1, key=lambda each: bool(fix_at(each)))])


class Search:
    def __init__(self, baseline: Baseline, limit: Limit, oom: Oom | None = None) -> None:
        """There is no `oom` if the step was measured."""
        self._whole, self._baseline, self._limit, self._oom = baseline, baseline.recent(), limit, oom
        self._trace, self._device = baseline.likely.trace, baseline.likely.device
        self._recorded = settings.recorded(self._trace, oom.time if oom else NEVER)
        self._options, self._tried = options(baseline), functools.cache(self._try)

    def _predicted(self, baseline: Baseline, kinds: Kinds, change: Change, wanted: Settings) -> Fix:
        return Fix(baseline, kinds, *predicting.keeping_the_effective_batch(baseline, change, wanted, self._limit))

    def _setting(self) -> Fix | None:
        if self._device < 0:
            return None
        if not self._oom:
            avoiding = sorted(
                _usable(self._trace, self._recorded, self._limit)[1:], key=lambda each: not each.expandable
            )
        elif (avoiding := settings_that_avoid(self._trace, self._oom, self._limit)) and self._is_lone_allocation:
            (prediction,) = tuning.predict(self._trace, self._device, avoiding[:1], self._limit, around=self._oom.time)
            return Fix(self._whole, Kinds(), Change(), replace(prediction, verdict=Verdict.UNKNOWN))
        tried = (self._predicted(self._whole, Kinds(), Change(), wanted) for wanted in avoiding)
        return next((fix for fix in tried if fix.fits), None)

    @property
    def _is_lone_allocation(self) -> bool:
        return self._whole.is_one_request and not self._whole.explanation

    def _try(self, kinds: Kinds, scale: float = 1, gpus: int | None = None) -> Fix | None:
        """Try the change with the recorded settings, or with expandable segments if the fit is too tight."""
        if not kinds and scale == 1 and not gpus:
            return None
        parts = (self._options[kind] for kind in self._options if kind in kinds)
        change = functools.reduce(Change.plus, parts, Change(scale=scale, gpus=gpus))
        baseline = self._whole.before_the_step() if change.length else self._baseline
        if only_frees := change == Change(free=True):  # A `del` is offered whenever it is likely to be enough.
            baseline = replace(baseline, highest=baseline.likely)
        try:
            if predicting.cannot_fit(baseline, change, self._limit):
                return None
            fix = self._predicted(baseline, kinds, change, self._recorded)
        except GpuvizError:  # The change does not apply to this job.
            return None
        peak, capacity = fix.prediction.outcome.peak_allocated, self._limit.bytes
        is_close = peak >= _CLOSE_FIT * capacity and not only_frees
        is_settled = fix.fits and fix.change.accumulate == fix.can_accumulate and not is_close
        can_expand = self._device >= 0 and not stack.refuses_expandable_segments(self._trace.notes)
        if self._recorded.expandable or not can_expand or peak > capacity or is_settled:
            return fix
        return self._predicted(baseline, kinds, change, self._recorded.changed(expandable_segments="True"))

    def _fitting(
        self, kinds: Kinds, scale: float = 1, gpus: int | None = None, *, accumulating: bool = False
    ) -> Fix | None:
        fix = self._tried(kinds, scale, gpus)
        return fix if fix and fix.fits and not (accumulating and fix.can_accumulate > fix.change.accumulate) else None

    def _at_the_largest_batch(self, kinds: Kinds) -> Fix | None:
        """Accumulating keeps the gradients during the forward pass, which may not fit at any batch."""
        if whole := self._fitting(kinds):
            return whole
        scales = _even_scales(self._baseline)
        kept = _first(scales, lambda scale: self._fitting(kinds, scale, accumulating=True))
        return kept or _first(scales, lambda scale: self._fitting(kinds, scale))

    def _between_divisors(self, fix: Fix) -> Fix | None:
        """Look for a batch that is much larger than the fix's, although it does not divide the job's batch."""
        is_headroom_a_guess = self._baseline.variation and not self._baseline.variation.is_seen
        if not (batch := self._baseline.batch) or fix.change.scale == 1 or is_headroom_a_guess:
            return None
        least = math.ceil(batch.size * fix.change.scale * (_WORTH_A_LARGER_BATCH if self._baseline.trains else 1))
        sizes = range(batch.size - 1, least - 1, -1)
        return _first(sizes, lambda size: self._fitting(fix.kinds, size / batch.size, accumulating=True))

    def _on_the_fewest_gpus(self, kinds: Kinds, scale: float) -> Fix | None:
        numbers = [each for each in _NUMBERS_OF_GPUS if each >= self._trace.world_size]
        return _first(numbers, lambda gpus: self._fitting(kinds - {"8 bits"}, scale, int(gpus)))

    def _pruned(self, fix: Fix) -> Fix:
        """Drop each change that the others make unnecessary, starting with the most harmful."""
        for kind in sorted(fix.kinds, key=HARM.__getitem__, reverse=True):
            fewer = self._fitting(fix.kinds - {kind}, fix.change.scale, fix.change.gpus)
            fix = fewer if fewer and fewer.harm < fix.harm else fix
        return fix

    def _kinds(self, least: float, most: float) -> Kinds:
        return Kinds(kind for kind in self._options if least <= HARM[kind] < most)

    def _ordinary(self) -> Iterator[Fix | None]:
        harmless = self._kinds(0, HARMLESS)
        yield from (self._fitting(Kinds({kind})) for kind in harmless)
        yield (first := self._at_the_largest_batch(harmless))
        if first and first.change.scale == 1:  # A smaller batch is the alternative that needs no change to the code.
            yield (first := self._at_the_largest_batch(harmless & {"free"}) or first)
        yield first and self._between_divisors(first)
        for kind in self._kinds(HARMLESS, LAST_RESORT):
            fix = self._fitting(Kinds({kind})) or self._at_the_largest_batch(harmless | {kind})
            yield fix if fix and (not first or fix.change.scale >= first.change.scale) else None

    def _last_resorts(self) -> Iterator[Fix | None]:
        ordinary = self._kinds(0, LAST_RESORT) - {"length"}
        yield (together := self._at_the_largest_batch(ordinary))
        if together and together.harm < HARM["lora"]:
            return
        plain = self._kinds(0, HARMLESS) | (ordinary & {"checkpoint"})
        others = [self._at_the_largest_batch(plain | {kind}) for kind in self._kinds(LAST_RESORT, math.inf)]
        yield from others
        if self._device >= 0 and (self._baseline.trains or not any(others)):
            sharded = (self._on_the_fewest_gpus(plain, scale) for scale in (1, *_even_scales(self._baseline)[-1:]))
            yield next(filter(None, sharded), None)

    def _ranked(self, fixes: Iterable[Fix | None]) -> list[Fix]:
        """Rank the fixes, and drop any for which another needs only a subset of its changes, at no smaller a batch."""
        kept: list[Fix] = []
        for fix in sorted(map(self._pruned, filter(None, fixes)), key=lambda fix: (fix.harm, sorted(fix.kinds))):
            if not any(each.makes_needless(fix) for each in kept):
                kept.append(fix)
        return kept

    def fixes(self) -> list[Fix]:
        if self._whole.basis is Basis.LOWER_BOUND and not self._whole.is_one_request:
            return []  # A lower bound cannot show that a fix fits.
        found = self._ranked(self._ordinary())
        # Any other fix would only delay the next OOM.
        if stopping := [fix for fix in found if fix.change.stops_growth]:
            return stopping[:MOST_FIXES]
        if self._whole.left_over and self._fitting(Kinds({"free"})):  # Any other fix would begin with this one.
            return found[:1]
        setting = self._setting() if self._whole.basis is not Basis.LOWER_BOUND or self._is_lone_allocation else None
        if not setting and not self._is_lone_allocation and not any(fix.harm < _TOO_HARMFUL for fix in found):
            found += self._ranked(self._last_resorts())
        return self._ranked([setting, *found])[:MOST_FIXES]
