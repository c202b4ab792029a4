"""Replays a device's requests through the allocator model, under other settings or on another GPU."""

from __future__ import annotations

import functools
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from gpuviz.analysis import fatal_errors
from gpuviz.analysis.blocks.ledger import driver_at
from gpuviz.analysis.prediction.allocator import settings
from gpuviz.analysis.prediction.allocator.limits import Limit
from gpuviz.analysis.prediction.allocator.settings import Settings
from gpuviz.core import NEVER
from gpuviz.core.simulation import UNLIMITED, Outcome, Rules, Simulation
from gpuviz.session.file.chunk import Checkpoint
from gpuviz.session.file.mirror import device_name
from gpuviz.session.trace import Trace
from gpuviz.units import counted

# A finding tests its advice on this many chunks, so that it costs the same however long the run is.
RECENT_CHUNKS = 4
_SAME_PEAK = 0.01


class Verdict(StrEnum):
    """Whether a prediction fits, in order from best to worst."""

    FITS = "fits"  # Only a complete step can get this.
    SHOULD_FIT = "should fit"
    TOO_CLOSE = "too close to call"
    OUT_OF_MEMORY = "out of memory"
    UNKNOWN = "unknown"  # What was recorded fits, but the step is incomplete.


@dataclass
class Prediction:
    trace: Trace
    device: int
    settings: Settings
    limit: Limit | None
    outcome: Outcome
    notes: list[str]  # What the prediction cannot know.
    span: tuple[int, int] | None = None  # The peak of allocated bytes will lie between these.
    basis: str = "The recorded allocations are replayed through a model of the allocator."
    change: str = ""  # The change in words. It is empty if only the settings or the capacity differ.
    covers: tuple[int, int] = (0, NEVER)  # The times of the first and the last request that were replayed.
    verdict: Verdict | None = None  # None if there is no limit.

    @property
    def is_current(self) -> bool:
        return dict(self.settings.options) == dict(settings.recorded(self.trace, NEVER).options)

    def as_data(self) -> dict[str, Any]:
        peak = self.outcome.peak_allocated
        low, high = self.span or (round(peak * (1 - _SAME_PEAK)), round(peak * (1 + _SAME_PEAK)))
        return {
            "conf": str(self.settings),
            "peak_reserved": self.outcome.peak_reserved,
            "peak_allocated": self.outcome.peak_allocated,
            "oom": bool(self.outcome.ooms),
            "verdict": self.verdict and self.verdict.value,
            "retries": self.outcome.retries,
            "capacity": self.limit and self.limit.bytes,
            "rank": self.trace.rank,
            "device": device_name(self.device),
            "export": settings.line_to_paste(self.trace, self.settings),
            "notes": self.notes,
            "low": low,
            "high": high,
            "basis": self.basis,
            "change": self.change,
        }


@functools.lru_cache
def candidates(current: Settings, limit: Limit | None) -> list[Settings]:
    """The settings worth trying, the current ones first. Options that do not shape segments are kept as they are."""
    plain = current.changed(max_split_size_mb=None, roundup_power2_divisions=None, expandable_segments=None)
    found = [current, plain, plain.changed(expandable_segments="True")]
    found += [plain.changed(max_split_size_mb=size) for size in ("128", "512")]
    found += [plain.changed(roundup_power2_divisions=count) for count in ("4", "16")]
    if limit and limit.of_process:
        found.append(plain.changed(garbage_collection_threshold="0.8"))
    distinct: dict[object, Settings] = {}
    for each in found:
        distinct.setdefault((each.layout, each.collect_above), each)
    return list(distinct.values())


def lanes_of(trace: Trace) -> list[int]:
    """Number each origin's stream and pool, with odd numbers for private pools. Blocks are reused only within one."""
    numbers = {(0, (0, 0)): 0}
    lanes = [0] * (len(trace.notes.origins) + 1)
    for number in range(len(lanes)):
        if origin := trace.notes.origins.get(number):
            lane = numbers.setdefault((origin.stream, origin.pool_id), len(numbers))
            lanes[number] = 2 * lane + origin.is_private_pool
    return lanes


def limit_under(trace: Trace, device: int, wanted: Settings, limit: Limit | None) -> Limit | None:
    total = driver_at(trace, device, trace.end).total
    if wanted.fraction and total and (limit is None or wanted.fraction * total < limit.bytes):
        return Limit(int(wanted.fraction * total), True)
    return limit


def rules_for(trace: Trace, device: int, wanted: Settings, limit: Limit | None, start: int) -> Rules:
    original = settings.recorded(trace, start)
    capacity = min(limit.bytes, UNLIMITED) if limit else UNLIMITED
    of_process = bool(limit and limit.of_process)
    return Rules(
        *(wanted.expandable, wanted.max_split or UNLIMITED, wanted.max_non_split_rounding, wanted.large_segment),
        *(settings.divisions_in(wanted, trace), wanted.collect_above),
        process_limit=capacity if of_process else UNLIMITED,
        device_limit=UNLIMITED if of_process else capacity,
        same_layout=wanted.layout == original.layout,
        ties=settings.ties_in(trace),
        pressure_above=int(trace.totals(device).peak_reserved * (original.collect_above or 1)),
    )


def _caveats(trace: Trace, device: int, wanted: Settings, limit: Limit | None, outcome: Outcome) -> list[str]:
    notes = [limit.caveat] if limit and limit.caveat else []
    if limit is None:
        notes.append("The file does not record the GPU's size, so no limit applies. Give a capacity to set one.")
    if not outcome.ooms and any(oom.device == device for oom in trace.notes.ooms):
        notes.append("The failed allocation now succeeds. What the job would have allocated next is unknown.")
    if outcome.ooms:
        notes.append("The replay skips an allocation that fails and continues; the job itself would stop there.")
    if wanted.collect_above:
        notes.append("garbage_collection_threshold acts only under torch.cuda.set_per_process_memory_fraction.")
    if len({sample.text for sample in trace.notes.settings}) > 1:
        notes.append("The job changed its settings as it ran; the replay keeps one set throughout.")
    if any(gap.device == device for gap in trace.notes.gaps) or any(not c.offset for c in trace.chunks(device).chunks):
        notes.append("Parts of the recording were dropped or trimmed, and are not replayed.")
    return notes


def predict(
    trace: Trace, device: int, tried: Sequence[Settings], limit: Limit | None, *, around: int | None = None
) -> list[Prediction]:
    """Replay the recording under each of the settings. With `around`, replay only the last chunks up to that time."""
    starts, chunks = trace.chunks(device)
    last = len(chunks) if around is None else max(bisect_right(starts, around), 1)
    first = 0 if around is None else max(last - RECENT_CHUNKS, 0)
    lanes, capacities = lanes_of(trace), [limit_under(trace, device, wanted, limit) for wanted in tried]
    simulations = [
        Simulation(rules_for(trace, device, wanted, capacity, starts[first]), lanes)
        for wanted, capacity in zip(tried, capacities, strict=True)
    ]
    began_with, until = None, NEVER if around is None else around
    for content in (content for chunk in chunks[first:last] for content in trace.contents(chunk)):
        if not isinstance(content, Checkpoint):
            for simulation in simulations:
                simulation.feed(content, device, until)
        elif content.device == device and content.time <= until:
            began_with = len(content.state) if began_with is None else began_with
            for simulation in simulations:
                simulation.restore(content.state, content.time)
    predictions = []
    for wanted, capacity, simulation in zip(tried, capacities, simulations, strict=True):
        outcome = simulation.finish()
        notes = _caveats(trace, device, wanted, capacity, outcome)
        if began_with and wanted.layout != settings.recorded(trace, starts[first]).layout:
            notes.append("Blocks older than the recording get new addresses, since their history is unknown.")
        was_cut_short = bool(fatal_errors.fatal_ooms(trace, device))
        if_no_oom = Verdict.UNKNOWN if was_cut_short else Verdict.FITS
        verdict = capacity and (Verdict.OUT_OF_MEMORY if outcome.ooms else if_no_oom)
        predictions.append(Prediction(trace, device, wanted, capacity, outcome, notes, verdict=verdict or None))
    return predictions


def ranked(predictions: Sequence[Prediction]) -> list[Prediction]:
    """Sort predictions, best first. A change must beat the current settings by more than the model's error."""

    def merit(prediction: Prediction) -> tuple[int, bool, float]:
        outcome = prediction.outcome
        return outcome.ooms, outcome.retries > 0, outcome.peak_reserved * (1 - _SAME_PEAK * prediction.is_current)

    return sorted(predictions, key=merit)


def verdict(prediction: Prediction) -> str:
    words = "succeeds; the rest is unknown" if prediction.verdict is Verdict.UNKNOWN else prediction.verdict or ""
    retries = 0 if prediction.outcome.ooms else prediction.outcome.retries
    return f"{words}, after emptying the cache {counted(retries, 'time')}" if retries else str(words)
