"""Finds the largest batch that fits, from a few measured runs: two small ones to predict it, and one to check it."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpuviz.analysis import roles
from gpuviz.core import NEVER
from gpuviz.core.simulation import Outcome
from gpuviz.errors import GpuvizError
from gpuviz.units import format_size

from . import batch, limits, settings
from .limits import Limit
from .replay import replay
from .workload import FORWARD, Workload

FIRST_BATCHES = (2, 4)  # A batch of 1 takes other code paths, and BatchNorm refuses it.
_PAST_PADDING = 64  # A job may pad smaller batches to one size.
MOST_RUNS = 10
LARGEST_BATCH = 1 << 30
_LINEAR_WITHIN, _CLOSE_ENOUGH = 0.03, 0.02

# It runs the job at a batch size, and gives each rank's and device's workload, or None if the job ran out of memory.
Measure = Callable[[int], list[Workload] | None]


class _Run(NamedTuple):
    batch: int
    workloads: list[Workload]  # Empty if it ran out of memory.
    fits: bool
    peak_allocated: int
    peak_reserved: int


class _Search:
    def __init__(self, measure: Measure, capacity: int | None, tell: Callable[[str], None]) -> None:
        self._measure, self._capacity, self._tell = measure, capacity, tell
        self.runs: list[_Run] = []
        self.room: int | None = capacity
        self.notes: list[str] = []

    def _limit(self, workload: Workload) -> Limit:
        own = limits.of_run(workload.trace, workload.device) if workload.device >= 0 else None
        if self._capacity:
            return Limit(self._capacity, bool(own and own.of_process))
        if own is None:
            raise GpuvizError("the job uses no GPU whose size is known; give a capacity, such as 8GiB")
        self.room = min(self.room or own.bytes, own.bytes)
        return own

    def _replayed(self, workload: Workload, *, limited: bool = True, expandable: bool = False) -> Outcome:
        recorded = settings.recorded(workload.trace, NEVER)
        wanted = recorded.changed(expandable_segments="True") if expandable else recorded
        return replay(workload, wanted, self._limit(workload) if limited else None)

    def _is_proved(self, workload: Workload) -> bool:
        """A run that finished within the capacity fits, whatever the model says."""
        reserved = workload.trace.totals(workload.device).peak_reserved
        return not self._capacity or (workload.device >= 0 and reserved <= self._capacity)

    def run(self, size: int) -> _Run:
        self._tell(f"run {len(self.runs) + 1}: a batch of {size:,}")
        workloads = self._measure(size) or []
        outcomes = [self._replayed(each) for each in workloads]
        fits = bool(workloads) and all(
            self._is_proved(w) or not o.ooms for w, o in zip(workloads, outcomes, strict=True)
        )
        outcomes = [self._replayed(w, limited=False) if o.ooms else o for w, o in zip(workloads, outcomes, strict=True)]
        allocated = max((each.peak_allocated for each in outcomes), default=0)
        self.runs.append(
            _Run(size, workloads, fits, allocated, max((each.peak_reserved for each in outcomes), default=0))
        )
        found = f"a peak of {format_size(allocated)}" if workloads else "out of memory"
        self._tell(f"  {found}" + (", which does not fit" if workloads and not fits else ""))
        return self.runs[-1]

    @property
    def best(self) -> _Run | None:
        return max((run for run in self.runs if run.fits), key=lambda run: run.batch, default=None)

    def _models(self, near: _Run, far: _Run) -> list[Workload]:
        if len(near.workloads) != len(far.workloads):
            raise GpuvizError("the runs used different numbers of processes or GPUs, so they cannot be compared")
        pairs = zip(near.workloads, far.workloads, strict=True)
        return [batch.with_growth_from(batch.with_growth(a), b, far.batch / near.batch)[0] for a, b in pairs]

    def predict(self, low: int, high: int) -> tuple[int, int]:
        """The largest batch from `low` up to, but not including, `high` that should fit, and its peak."""
        *_, far, near = (run for run in self.runs if run.workloads)
        models = self._models(near, far)

        def at(size: int) -> list[Outcome]:
            return [self._replayed(batch.scaled(model, size / near.batch)) for model in models]

        if high == LARGEST_BATCH and near.peak_allocated == far.peak_allocated and not any(o.ooms for o in at(high)):
            if near.batch < _PAST_PADDING:
                return 4 * near.batch, near.peak_allocated
            raise GpuvizError("the job's memory did not change with the batch; check that it uses the size it is given")
        while high - low > 1:
            middle = max(math.isqrt(low * high), low + 1) if high > 4 * low else (low + high) // 2
            low, high = (low, middle) if any(outcome.ooms for outcome in at(middle)) else (middle, high)
        return low, max(outcome.peak_allocated for outcome in at(low))

    def warning_for_a_new_process(self, best: _Run) -> str | None:
        """A new process makes the optimizer's state between a large batch's activations, which leaves more holes.

        Here only the first run made that state, so that run is scaled up to stand for a new process.
        """
        if best.batch <= (first := self.runs[0]).batch:
            return None
        models = [model for model in self._models(first, best) if model.device >= 0]

        def refused(size: int, *, expandable: bool = False) -> bool:
            scaled = (batch.scaled(model, size / first.batch) for model in models)
            return any(self._replayed(each, expandable=expandable).ooms for each in scaled)

        if not refused(best.batch):
            return None
        safe = first.batch + bisect_left(range(first.batch + 1, best.batch), True, key=refused)
        setting = "" if refused(best.batch, expandable=True) else "set expandable_segments:True, or "
        return f"In a new process this batch will run out through fragmentation, so {setting}use a batch of {safe:,}."

    def narrow(self) -> None:
        """Each run checks a prediction, and the next prediction starts from that run."""
        while (best := self.best) and len(self.runs) < MOST_RUNS:
            failed = min((run.batch for run in self.runs if not run.fits), default=LARGEST_BATCH)
            size, peak = self.predict(best.batch, failed) if sum(bool(r.workloads) for r in self.runs) > 1 else (0, 0)
            if not self.runs[-1].workloads:  # The model was too hopeful, so step back further each time.
                crashes = sum(not run.workloads for run in self.runs)
                size = max(
                    min(size or failed, int(failed * 0.96 ** (4 ** (crashes - 1)))),
                    (best.batch + failed) // 2 * (crashes > 2),
                    best.batch,
                )
            if size <= best.batch * (1 + _CLOSE_ENOUGH * (len(self.runs) > 2)):
                return
            run = self.run(size)
            if run.workloads and not math.isclose(run.peak_allocated, peak, rel_tol=_LINEAR_WITHIN) and not self.notes:
                self.notes.append(
                    f"Memory is not linear in the batch: {size:,} took {format_size(run.peak_allocated)}, "
                    f"where {format_size(peak)} was predicted."
                )
                self._tell(f"{self.notes[0]} Measuring more.")
            elif run.fits and failed * 0.95 <= size:
                return


def _varies(workload: Workload) -> bool:
    """The first pass is left out, since it makes workspaces and tables. DDP makes its buckets again in the second."""
    blocks, starts = workload.blocks, workload.passes()[1:]
    counted = (blocks["phase"] == FORWARD) & (blocks["role"] != roles.COMMUNICATION)
    sizes = np.add.reduceat(blocks["requested"] * counted, starts) if len(starts) > 1 else [1]
    return bool(max(sizes) > min(sizes) * (1 + _LINEAR_WITHIN))


def largest_batch(
    measure: Measure, capacity: int | None, tell: Callable[[str], None], *, in_one_process: bool = False
) -> dict[str, Any]:
    """What `gpuviz.fit` returns. `tell` is given each line of progress."""
    search = _Search(measure, capacity, tell)
    if search.run(FIRST_BATCHES[0]).fits:
        search.run(FIRST_BATCHES[1])
        search.narrow()
    else:
        search.run(1)
    if (best := search.best) is None:
        needs = search.runs[-1].peak_allocated
        raise GpuvizError("even a batch of 1 does not fit" + (f": it takes {format_size(needs)}" if needs else ""))
    if in_one_process and (warning := search.warning_for_a_new_process(best)):
        search.notes.append(warning)
        tell(warning)
    if any(map(_varies, best.workloads)):
        search.notes.append(
            "The steps differ in size, so one with longer inputs than these may still run out of memory."
        )
    if len(search.runs) == MOST_RUNS:
        search.notes.append(f"The search stopped after {MOST_RUNS} runs, so a larger batch may fit too.")
    return {
        "batch": best.batch,
        "peak_allocated": best.peak_allocated,
        "peak_reserved": best.peak_reserved,
        "capacity": search.room,
        "runs": len(search.runs),
        "verified": best.fits,
        "notes": search.notes,
    }


def render(result: dict[str, Any]) -> str:
    peak, room = format_size(result["peak_allocated"]), format_size(result["capacity"])
    line = f"The largest batch is {result['batch']:,}. It ran, with a peak of {peak} in {room} ({result['runs']} runs)."
    return "\n".join([line, *result["notes"]])
