"""Replays a device's requests through the allocator model, under other settings or on another GPU."""

from __future__ import annotations

import functools
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gpuviz.analysis.ledger import driver_at
from gpuviz.analysis.selection import highest_device
from gpuviz.core import NEVER
from gpuviz.core.simulation import UNLIMITED, Outcome, Rules, Simulation
from gpuviz.errors import GpuvizError
from gpuviz.session.chunk import Checkpoint
from gpuviz.session.mirror import device_name
from gpuviz.session.run import Run
from gpuviz.session.trace import Trace
from gpuviz.terminal import printable, table
from gpuviz.units import counted, format_size, parse_size

from . import limits, settings
from .limits import Limit
from .settings import Settings

# A finding tests its advice on this many chunks, so that it costs the same however long the run is.
RECENT_CHUNKS = 4
_SAME_PEAK = 0.01


@dataclass
class Prediction:
    trace: Trace
    device: int
    settings: Settings
    limit: Limit | None
    outcome: Outcome
    notes: list[str]  # What the prediction cannot know.

    @property
    def is_current(self) -> bool:
        return dict(self.settings.options) == dict(settings.recorded(self.trace, NEVER).options)

    def as_data(self) -> dict[str, Any]:
        return {
            "conf": str(self.settings),
            "peak_reserved": self.outcome.peak_reserved,
            "peak_allocated": self.outcome.peak_allocated,
            "oom": bool(self.outcome.ooms),
            "retries": self.outcome.retries,
            "capacity": self.limit and self.limit.bytes,
            "rank": self.trace.rank,
            "device": device_name(self.device),
            "export": settings.line_to_paste(self.trace, self.settings),
            "notes": self.notes,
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


def _lanes(trace: Trace) -> list[int]:
    """For each origin, a number for its stream and pool, which is odd for a private pool. Only these share blocks."""
    numbers = {(0, (0, 0)): 0}
    lanes = [0] * (len(trace.notes.origins) + 1)
    for number in range(len(lanes)):
        if origin := trace.notes.origins.get(number):
            lane = numbers.setdefault((origin.stream, origin.pool_id), len(numbers))
            lanes[number] = 2 * lane + origin.is_private_pool
    return lanes


def _limit_under(trace: Trace, device: int, wanted: Settings, limit: Limit | None) -> Limit | None:
    total = driver_at(trace, device, trace.end).total
    if wanted.fraction and total and (limit is None or wanted.fraction * total < limit.bytes):
        return Limit(int(wanted.fraction * total), True)
    return limit


def rules_for(trace: Trace, device: int, wanted: Settings, limit: Limit | None, start: int) -> Rules:
    original = settings.recorded(trace, start)
    room = min(limit.bytes, UNLIMITED) if limit else UNLIMITED
    of_process = bool(limit and limit.of_process)
    return Rules(
        *(wanted.expandable, wanted.max_split or UNLIMITED, wanted.max_non_split_rounding, wanted.large_segment),
        *(settings.divisions_in(wanted, trace), wanted.collect_above),
        process_limit=room if of_process else UNLIMITED,
        device_limit=UNLIMITED if of_process else room,
        same_layout=wanted.layout == original.layout,
        ties=settings.ties_in(trace),
        pressure_above=int(trace.totals(device).peak_reserved * (original.collect_above or 1)),
    )


def _caveats(trace: Trace, device: int, wanted: Settings, limit: Limit | None, outcome: Outcome) -> list[str]:
    notes = [limit.caveat] if limit and limit.caveat else []
    if limit is None:
        notes.append("The file does not hold the GPU's size, so nothing is refused. Give a capacity to set one.")
    if not outcome.ooms and any(oom.device == device for oom in trace.notes.ooms):
        notes.append("The refused request would fit. What the job would have asked for next is unknown.")
    if outcome.ooms:
        notes.append("The replay goes on past a refusal, without that block; the job itself would have failed there.")
    if wanted.collect_above:
        notes.append("garbage_collection_threshold acts only under torch.cuda.set_per_process_memory_fraction.")
    if len({sample.text for sample in trace.notes.settings}) > 1:
        notes.append("The job changed its settings as it ran; the replay keeps one set throughout.")
    if any(gap.device == device for gap in trace.notes.gaps) or any(not c.offset for c in trace.chunks(device)[1]):
        notes.append("Parts of the recording were dropped or trimmed, and are not replayed.")
    return notes


def predict(
    trace: Trace, device: int, tried: Sequence[Settings], limit: Limit | None, *, around: int | None = None
) -> list[Prediction]:
    """Replay the recording under each of the settings. With `around`, replay only the last chunks up to that time."""
    starts, chunks = trace.chunks(device)
    last = len(chunks) if around is None else max(bisect_right(starts, around), 1)
    first = 0 if around is None else max(last - RECENT_CHUNKS, 0)
    lanes, rooms = _lanes(trace), [_limit_under(trace, device, wanted, limit) for wanted in tried]
    simulations = [
        Simulation(rules_for(trace, device, wanted, room, starts[first]), lanes)
        for wanted, room in zip(tried, rooms, strict=True)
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
    for wanted, room, simulation in zip(tried, rooms, simulations, strict=True):
        outcome = simulation.finish()
        notes = _caveats(trace, device, wanted, room, outcome)
        if began_with and wanted.layout != settings.recorded(trace, starts[first]).layout:
            notes.append("Blocks older than the recording are placed afresh, since their history is unknown.")
        predictions.append(Prediction(trace, device, wanted, room, outcome, notes))
    return predictions


def ranked(predictions: Sequence[Prediction]) -> list[Prediction]:
    """Sort predictions, best first. A change must beat the current settings by more than the model's error."""

    def merit(prediction: Prediction) -> tuple[int, bool, float]:
        outcome = prediction.outcome
        return outcome.ooms, outcome.retries > 0, outcome.peak_reserved * (1 - _SAME_PEAK * prediction.is_current)

    return sorted(predictions, key=merit)


def what_if(run: Run, confs: Sequence[str] | None, capacity: Any, rank: int | None, device: Any) -> list[Prediction]:
    """A prediction for each of `confs`. If there are none, predictions for the usual candidates, best first."""
    tried, size = [settings.parse(conf) for conf in confs or ()], 0 if capacity is None else parse_size(capacity)
    if capacity is not None and not size:
        raise GpuvizError("capacity must be more than 0")
    trace, number = highest_device(run, rank, device)
    if not trace.has_segments(number):
        raise GpuvizError(f"{run.path}: a what-if needs a GPU's single allocations, and {device_name(number)} has none")
    limit = limits.of_run(trace, number)
    if size:
        limit = Limit(size, bool(limit and limit.of_process) or any(wanted.collect_above for wanted in tried))
    found = predict(trace, number, tried or candidates(settings.recorded(trace, NEVER), limit), limit)
    return found if tried else ranked(found)


def verdict(prediction: Prediction) -> str:
    ooms, retries = prediction.outcome.ooms, prediction.outcome.retries
    return (
        "out of memory" if ooms else f"fits, after emptying the cache {counted(retries, 'time')}" if retries else "fits"
    )


def render(predictions: Sequence[Prediction]) -> str:
    best, (first, *_) = ranked(predictions)[0], predictions
    totals, room = first.trace.totals(first.device), first.limit
    rows = [
        (
            (str(each.settings) or "default") + (" (as recorded)" if each.is_current else ""),
            format_size(each.outcome.peak_reserved),
            format_size(each.outcome.peak_allocated),
            verdict(each) if each.limit else "",
        )
        for each in predictions
    ]
    lines = [
        f"Rank {first.trace.rank}, {device_name(first.device)}: "
        f"recorded peak {format_size(totals.peak_reserved)} reserved, "
        f"{format_size(totals.peak_allocated)} allocated" + (f"; room for {format_size(room.bytes)}" if room else ""),
        "",
        *table([("settings", "reserved", "allocated", ""), *rows], "<>><"),
        "",
    ]
    if best.outcome.ooms:
        lines.append("None of these fits: the tensors themselves have to shrink.")
    elif best.is_current:
        lines.append("Keep the settings that you have.")
    elif best.outcome.peak_reserved >= totals.peak_reserved and not first.trace.notes.ooms and len(predictions) == 1:
        lines.append("That reserves no less than the recording did.")
    else:
        lines += ["Before starting Python:", f"  {printable(settings.line_to_paste(best.trace, best.settings))}"]
    return "\n".join([*lines, *(f"Note: {note}" for note in best.notes)])
