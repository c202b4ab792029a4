"""Finds the largest batch or other size that fits, from two small runs that predict it and one that checks it."""

from __future__ import annotations

import math
import numbers
from bisect import bisect_left
from collections.abc import Callable
from typing import Any, NamedTuple

from gpuviz.analysis.prediction.allocator import limits, settings
from gpuviz.analysis.prediction.allocator.limits import Limit
from gpuviz.analysis.prediction.allocator.replay import replay
from gpuviz.analysis.prediction.changes import batch, sizes
from gpuviz.analysis.prediction.recorded.batches import input_headroom
from gpuviz.analysis.prediction.recorded.workload import Workload
from gpuviz.core import NEVER
from gpuviz.core.simulation import Outcome
from gpuviz.errors import GpuvizError
from gpuviz.trials.progress import Plan
from gpuviz.trials.setbacks import Setback
from gpuviz.units import format_size, format_sizes

from .batch_held import Extents, batch_held, input_extents
from .varied import Varied

_SHRINKING = 4  # While nothing has fitted, each run is this much smaller.
_PAST_PADDING = 64  # A job may pad smaller batches to one size.
MOST_RUNS = 10
LARGEST_BATCH = 1 << 30
_LINEAR_WITHIN, _CLOSE_ENOUGH = 0.03, 0.02

_HOST_SAFE_BATCH = 256  # Host memory is not predicted, so above this size the batch grows in shorter strides.
_GROWTH_TO_IT, _GROWTH_PAST_IT, _GROWTH_IF_NOT_LINEAR = 64, 16, 4

# It runs the job at a batch size, and gives each rank's and device's workload.
Measure = Callable[[int, Plan], list[Workload] | Setback]
_AS_IT_IS, _WITH_NO_SEARCH, _SPILLING = Plan(), Plan(searches=False), Plan(spills=True, searches=False)
_STEPS_BACK = (1, 0.96, 0.85)


class _Run(NamedTuple):
    batch: int
    workloads: list[Workload]  # Empty if it did not take its steps.
    fits: bool = False
    peak_allocated: int = 0
    peak_reserved: int = 0
    setback: Setback | None = None

    @property
    def requested(self) -> int:
        """The total bytes of the run's allocations. They show a larger batch even where the optimizer sets the peak."""
        return sum(int(workload.blocks["requested"].sum()) for workload in self.workloads)

    @property
    def extents(self) -> Extents:
        return input_extents(self.workloads[0])

    @property
    def headroom(self) -> float:
        """How much larger a later step's inputs may be than any of this run's."""
        return max(map(input_headroom, self.workloads), default=1)


def parse_most(most: Any) -> int:
    if most is not None and (isinstance(most, bool) or not isinstance(most, numbers.Integral) or int(most) < 1):
        raise GpuvizError(f"most must be a whole number above 0, not {most!r}")
    return min(int(most or LARGEST_BATCH), LARGEST_BATCH)


def _scaling(workload: Workload, other: Workload, ratio: float) -> sizes.Scaling:
    """Growth is measured against the other run if their lines match. torch.compile writes new ones for each batch."""
    guessed = batch.with_growth(workload)
    try:
        return sizes.measured(guessed, other, ratio)
    except GpuvizError:
        return sizes.guessed(guessed)


class _Search:
    def __init__(
        self, measure: Measure, capacity: int | None, most: int, tell: Callable[[str], None], varied: Varied
    ) -> None:
        self._measure, self._capacity, self._tell, self._varied = measure, capacity, tell, varied
        self.most = most
        self._is_linear = True
        self.runs: list[_Run] = []
        self.capacity: int | None = capacity
        self.notes: list[str] = []

    def _limit(self, workload: Workload) -> Limit:
        own = limits.of_run(workload.trace, workload.device) if workload.device >= 0 else None
        if self._capacity:
            return Limit(self._capacity, bool(own and own.of_process))
        if own is None:
            raise GpuvizError("the job uses no GPU whose size is known; give a capacity, such as 8GiB")
        self.capacity = min(self.capacity or own.bytes, own.bytes)
        return own

    def _replayed(self, workload: Workload, *, limited: bool = True, expandable: bool = False) -> Outcome:
        recorded = settings.recorded(workload.trace, NEVER)
        wanted = recorded.changed(expandable_segments="True") if expandable else recorded
        return replay(workload, wanted, self._limit(workload) if limited else None)

    def _is_proved(self, workload: Workload) -> bool:
        """A run that finished within the capacity fits, whatever the allocator model predicts."""
        reserved = workload.trace.totals(workload.device).peak_reserved
        return not self._capacity or (workload.device >= 0 and reserved <= self._capacity)

    def _judged(self, size: int, workloads: list[Workload]) -> _Run:
        outcomes = [self._replayed(each) for each in workloads]
        fits = all(self._is_proved(w) or not o.ooms for w, o in zip(workloads, outcomes, strict=True))
        outcomes = [self._replayed(w, limited=False) if o.ooms else o for w, o in zip(workloads, outcomes, strict=True)]
        allocated, reserved = max(o.peak_allocated for o in outcomes), max(o.peak_reserved for o in outcomes)
        return _Run(size, workloads, fits, allocated, reserved)

    def _without_unused_batch(self, run: _Run, predicted: int) -> _Run:
        """A run that took far less than was predicted may not have used its batch, and then proves nothing of it."""
        if not (best := self.best) or not run.fits or run.peak_allocated >= predicted * (1 - _LINEAR_WITHIN):
            return run
        earlier = {each.batch: each.extents for each in self.runs if each.fits}
        if best.batch <= (held := batch_held(run.extents, earlier) or run.batch) < run.batch:
            self.most, what = held, "batches" if self._varied.is_batch else "inputs"
            self.notes.append(f"The job's {what} held only {held:,} when it was given {run.batch:,}.")
        elif run.peak_allocated > best.peak_allocated or run.requested > best.requested or run.batch <= _PAST_PADDING:
            return run
        return _Run(run.batch, [], setback=Setback.NO_GROWTH)

    def _spilled(self, size: int) -> _Run:
        """Measure a batch that ran out of memory.

        It stays a setback unless the model explains both it and the best run.
        """
        self._tell("  out of memory; running it again with the excess in host memory")
        failure, workloads = _Run(size, [], setback=Setback.OUT_OF_MEMORY), self._measure(size, _SPILLING)
        if isinstance(workloads, Setback) or not any(self._replayed(each).ooms for each in workloads):
            return failure
        run = self._judged(size, workloads)._replace(fits=False)
        if best := self.best:
            far = [each for each in self.runs if each.workloads][-1]
            if any(self._replayed(each.at(best.batch / size)).ooms for each in self._models(run, far)):
                return failure
        return run

    def run(self, size: int, predicted: int = 0) -> _Run:
        self._tell(f"run {len(self.runs) + 1}: {self._varied.of(size)}")
        if (measured := self._measure(size, _WITH_NO_SEARCH)) is Setback.OUT_OF_MEMORY and (self.best or size == 1):
            run = self._spilled(size)
        elif isinstance(measured, Setback):
            run = _Run(size, [], setback=measured)
        else:
            run = self._without_unused_batch(self._judged(size, measured), predicted)
        self.runs.append(run)
        if run.setback is Setback.ERROR:
            self._varied.avoid(size)
        if run.setback:
            self._tell(
                f"  it did not use that {self._varied.noun}" if size > self.most else f"  it {run.setback.value}"
            )
        else:
            self._tell(f"  a peak of {format_size(run.peak_allocated)}" + ("" if run.fits else ", which does not fit"))
        return run

    @property
    def smallest_failure(self) -> _Run | None:
        failed = (run for run in self.runs if not run.fits and run.batch <= self.most)
        failed = (
            run for run in failed if run.setback is not Setback.ERROR or run.batch == self._varied.rounded(run.batch)
        )
        return min(failed, key=lambda run: run.batch, default=None)

    @property
    def best(self) -> _Run | None:
        return max((run for run in self.runs if run.fits), key=lambda run: run.batch, default=None)

    def _models(self, near: _Run, far: _Run) -> list[sizes.Scaling]:
        if len(near.workloads) != len(far.workloads):
            raise GpuvizError("the runs used different numbers of processes or GPUs, so they cannot be compared")
        pairs = zip(near.workloads, far.workloads, strict=True)
        return [_scaling(a, b, far.batch / near.batch) for a, b in pairs]

    def predict(self, low: int, high: int) -> tuple[int, int]:
        """The largest batch from `low` up to, but not including, `high` that should fit, and its peak."""
        *_, far, near = (run for run in self.runs if run.workloads)
        models, headroom = self._models(near, far), near.headroom

        def at(size: float) -> list[Outcome]:
            return [self._replayed(model.at(size / near.batch)) for model in models]

        did_not_grow = near.batch > far.batch and near.peak_allocated <= far.peak_allocated
        if did_not_grow and not self.smallest_failure and not any(o.ooms for o in at(LARGEST_BATCH)):
            if near.batch < _PAST_PADDING:
                return min(4 * near.batch, high - 1), near.peak_allocated
            raise GpuvizError(
                f"the job's memory did not grow with the {self._varied.noun}; check that it uses the size it is given"
            )
        while high - low > 1:
            middle = max(math.isqrt(low * high), low + 1) if high > 4 * low else (low + high) // 2
            low, high = (low, middle) if any(outcome.ooms for outcome in at(middle * headroom)) else (middle, high)
        low = self._varied.rounded(low)
        return low, max(outcome.peak_allocated for outcome in at(low))

    def warning_for_a_new_process(self, best: _Run) -> str | None:
        """A new process makes the optimizer's state between a large batch's activations, which leaves more holes.

        Here only the first run made that state, so that run is scaled up to stand for a new process.
        """
        if best.batch <= (first := self.runs[0]).batch:
            return None
        models = [model for model in self._models(first, best) if model.workload.device >= 0]

        def runs_out(size: int, *, expandable: bool = False) -> bool:
            scaled = (model.at(size / first.batch) for model in models)
            return any(self._replayed(each, expandable=expandable).ooms for each in scaled)

        if not runs_out(best.batch):
            return None
        safe = first.batch + bisect_left(range(first.batch + 1, best.batch), True, key=runs_out)
        setting = "" if runs_out(best.batch, expandable=True) else "set expandable_segments:True, or "
        return f"In a new process this batch will run out through fragmentation, so {setting}use a batch of {safe:,}."

    def _largest_to_try(self, best: _Run) -> int:
        growth = _GROWTH_TO_IT if best.batch * _GROWTH_TO_IT <= _HOST_SAFE_BATCH else _GROWTH_PAST_IT
        largest = min(best.batch * (growth if self._is_linear else _GROWTH_IF_NOT_LINEAR), self.most)
        if not (failure := self.smallest_failure):
            return largest
        if failure.workloads:  # The host held that larger batch, and the model has seen it.
            return failure.batch - 1
        if failure.setback not in (None, Setback.OUT_OF_MEMORY):  # The model knows nothing of this cause, so bisect.
            return min(largest, math.isqrt(best.batch * failure.batch))
        # The prediction was too optimistic, so step back further each time.
        if self.runs[-1].setback is Setback.OUT_OF_MEMORY:
            crashes = sum(run.setback is Setback.OUT_OF_MEMORY for run in self.runs)
            largest = min(largest, int(failure.batch * 0.96 ** (4 ** (crashes - 1))))
        return min(largest, failure.batch - 1)

    def _next_size(self, best: _Run) -> tuple[int, int]:
        """The batch to run next, and its predicted peak, which is 0 if there is no prediction."""
        largest = max(self._largest_to_try(best), best.batch)
        size, peak = (
            self.predict(best.batch, largest + 1) if sum(not r.setback for r in self.runs) > 1 else (largest, 0)
        )
        if sum(run.setback is Setback.OUT_OF_MEMORY for run in self.runs) > 2 and (failure := self.smallest_failure):
            return (best.batch + failure.batch) // 2, 0  # The model has failed too often to be asked again.
        return size, peak

    def narrow(self) -> None:
        """Each run checks a prediction, and the next prediction starts from that run."""
        while (best := self.best) and len(self.runs) < MOST_RUNS:
            size, peak = self._next_size(best)
            size = self._varied.rounded(size)
            is_close_enough = len(self.runs) > 2 and size <= best.batch * (1 + _CLOSE_ENOUGH) and size != self.most
            if size <= best.batch or is_close_enough:
                return
            failure, run = self.smallest_failure, self.run(size, peak)
            is_as_predicted = run.setback or not peak or math.isclose(run.peak_allocated, peak, rel_tol=_LINEAR_WITHIN)
            if not is_as_predicted and self._is_linear:
                self._is_linear = False
                law = "linear in the batch" if self._varied.is_batch else "a power of the size"
                self.notes.append(
                    f"Memory is not {law}: {size:,} took {format_size(run.peak_allocated)}, "
                    f"where {format_size(peak)} was predicted."
                )
                self._tell(f"{self.notes[-1]} Measuring more.")
            elif run.fits and failure and failure.batch * 0.95 <= size:
                return

    def leave_headroom(self, best: _Run) -> _Run:
        """Leave headroom where inputs vary, since a batch that only just fitted would run out at a longer input."""
        if best.headroom == 1 or not (others := [run for run in self.runs if run.workloads and run is not best]):
            return best
        models = self._models(best, others[-1])

        def runs_out(size: int) -> bool:
            return any(self._replayed(each.at(size * best.headroom / best.batch)).ooms for each in models)

        safe = max(bisect_left(range(1, best.batch + 1), True, key=runs_out), 1)
        return self._largest_up_to(safe) or best

    def _largest_up_to(self, size: int) -> _Run | None:
        size = self._varied.rounded(size)
        if not any(run.fits and size / (1 + _CLOSE_ENOUGH) <= run.batch <= size for run in self.runs):
            self.run(size)
        return max((run for run in self.runs if run.fits and run.batch <= size), key=lambda r: r.batch, default=None)

    def check_with_the_search(self, best: _Run) -> _Run:
        """Run the answer with cudnn.benchmark on.

        Its search takes whatever is free, so only success or failure counts.
        """
        for size in dict.fromkeys(self._varied.rounded(max(int(best.batch * share), 1)) for share in _STEPS_BACK):
            self._tell(f"checking {self._varied.of(size)} with cudnn.benchmark on")
            if not isinstance(self._measure(size, _AS_IT_IS), Setback):
                return self._largest_up_to(size) or best
        self.notes.append(f"This {self._varied.noun} ran only with cudnn.benchmark off, so turn that off.")
        return best


def _why_none_fits(run: _Run, varied: Varied) -> str:
    if run.setback is Setback.NO_STEP:
        return (
            f"with {varied.of(run.batch)} the job took no step, so there is nothing to measure; a step ends with an "
            "optimizer's step, a call of a model, or gpuviz.step()"
        )
    found = run.setback.value if run.setback else f"takes {format_size(run.peak_allocated)}"
    return f"even {varied.of(run.batch)} does not fit: it {found}"


def largest_batch(
    measure: Measure,
    capacity: int | None,
    most: int,
    tell: Callable[[str], None],
    *,
    varied: Varied | None = None,
    in_one_process: bool = False,
    wants_search: Callable[[], bool] = lambda: False,
) -> dict[str, Any]:
    """What `gpuviz.fit` returns. `tell` is given each line of progress."""
    varied = varied or Varied()
    search = _Search(measure, capacity, most, tell, varied)
    run = search.run(min(varied.first, most))
    if run.fits and (second := varied.rounded(min(2 * run.batch, most))) > run.batch:
        search.run(second)
    while not run.fits and run.batch > 1 and run.setback is not Setback.NO_STEP:
        run = search.run(max(run.batch // _SHRINKING, 1))
    search.narrow()
    if (best := search.best) is None:
        raise GpuvizError(_why_none_fits(search.runs[-1], varied))
    best = search.leave_headroom(best)
    if wants_search():
        best = search.check_with_the_search(best)
    if best.batch in (most, varied.rounded(most)):
        search.notes.append(f"No {varied.noun} above {most:,} was tried.")
    elif varied.rounded(best.batch + 1) == best.batch:
        search.notes.append(f"Only multiples of {varied.multiple} were tried.")
    if (failure := search.smallest_failure) and failure.setback and failure.setback is not Setback.OUT_OF_MEMORY:
        search.notes.append(
            f"The device's memory was not the limit: {varied.of(failure.batch)} {failure.setback.value}."
        )
    if in_one_process and (warning := search.warning_for_a_new_process(best)):
        search.notes.append(warning)
        tell(warning)
    if best.headroom > 1:
        search.notes.append(
            f"The steps differ in size, so this allows for inputs {best.headroom - 1:.0%} larger than any that ran. "
            "Still larger ones may run out of memory."
        )
    if len(search.runs) >= MOST_RUNS:
        search.notes.append(f"The search stopped after {len(search.runs)} runs, so a larger {varied.noun} may fit too.")
    return {
        "batch": best.batch,
        "vary": varied.name,
        "peak_allocated": best.peak_allocated,
        "peak_reserved": best.peak_reserved,
        "capacity": search.capacity,
        "runs": len(search.runs),
        "verified": best.fits,
        "notes": search.notes,
    }


def render(result: dict[str, Any]) -> str:
    peak, capacity = format_sizes(result["peak_allocated"], result["capacity"])
    largest = f"The largest {result['vary']} is {result['batch']:,}"
    line = f"{largest}. It ran, with a peak of {peak} out of {capacity} ({result['runs']} runs)."
    return "\n".join([line, *result["notes"]])
