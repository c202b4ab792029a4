"""Hints that the job waits for its input: for a DataLoader, for its workers to start, or at a line of its own."""

from __future__ import annotations

import math
from collections import Counter

import numpy as np

from gpuviz.analysis.attribution.owners import Author, Owner, owners_of
from gpuviz.analysis.finding import at_place
from gpuviz.analysis.host.shortage import why_memory_is_short
from gpuviz.analysis.intervals import Intervals, overlap
from gpuviz.core import select
from gpuviz.core.array_types import Durations, Mask
from gpuviz.session.run import Run
from gpuviz.session.tables.model_rows import LoaderRow
from gpuviz.session.tables.series import UNKNOWN, Samples
from gpuviz.session.tables.step_rows import Fetch
from gpuviz.session.trace import Trace
from gpuviz.units import counted, format_duration

from .hints import MOST, Hint, are_enough
from .phases import BACKWARD, FORWARD, phases_of
from .steps import Steps, own_fetches
from .typical_step import lengths, steps_with_loading

# These are shares of the steps' time. On the CPU, workers would take cores from the model, so more is let pass.
_IDLE_GPU, _DOMINANT, _RESTARTS = 0.2, 0.5, 0.2
_FEWEST_RESTARTS, _FEWEST_SAMPLES = 2, 3
_STALL = 3  # A step has stalled if its wait is this many times the median step.
_ONE_LINE = 0.3  # A line is named if it has this share of the samples.
_MOST_WORKERS = 32  # Few hosts have more cores than this for each GPU.
_CHEAPER = "each sample cheaper to load: decode, resize or tokenize the data once, ahead of training."


def _is_on_gpu(trace: Trace) -> bool:
    """A profiler trace of a job on the CPU has its parts in the same table as a GPU's."""
    return len(trace.notes.device_steps) > 0 and (trace.mode != "profiler" or bool(trace.notes.devices))


def _lost_to(steps: Steps, fetches: Samples[Fetch]) -> Durations:
    """For each step, how much of its loading time these waits can account for."""
    on_host = Intervals(steps["host_started_at"], steps["host_ended_at"])
    return np.minimum(overlap(on_host, fetches["start"], fetches["time"]), steps["loading"])


def _during(steps: Steps, fetches: Samples[Fetch]) -> Samples[Fetch]:
    step = np.searchsorted(steps["host_ended_at"], fetches["time"]).clip(max=len(steps) - 1)
    is_inside = (fetches["time"] > steps["host_started_at"][step]) & (fetches["time"] <= steps["host_ended_at"][step])
    return select(fetches, is_inside)


def _slowest(trace: Trace, fetches: Samples[Fetch]) -> tuple[LoaderRow | None, Owner | None]:
    """The loader that was waited for longest, and the line that took its batches."""
    if not len(fetches):
        return None, None
    pairs, index = np.unique(fetches[["loader", "owner"]], return_inverse=True)
    loader, owner = pairs[np.bincount(index, fetches["time"] - fetches["start"]).argmax()].tolist()
    return trace.notes.loaders.get(loader), owners_of(trace)[owner] if owner > 0 else None


def _are_restarts(trace: Trace, fetches: Samples[Fetch]) -> Mask:
    """A mask of the waits for workers that a loader had started before, and then stopped."""
    stopping = [row.number for row in trace.notes.loaders.values() if row.workers and not row.keeps_workers]
    is_restart = (fetches["is_first"] == 1) & np.isin(fetches["loader"], stopping)
    is_restart[np.unique(fetches["loader"], return_index=True)[1]] = False
    return is_restart


def _share(trace: Trace, lost: int, steps: Steps) -> str:
    total, who = int(lengths(steps).sum()), "the GPU is idle" if _is_on_gpu(trace) else "the job waits"
    return f"{who} for {lost / total:.0%} of the {format_duration(total)} that {counted(len(steps), 'step')} took"


def _restarts(trace: Trace, steps: Steps, restarts: Samples[Fetch]) -> Hint | None:
    lost = int(_lost_to(steps, restarts).sum())
    if len(restarts) < _FEWEST_RESTARTS or lost < _RESTARTS * lengths(steps).sum():
        return None
    _, owner = _slowest(trace, restarts)
    each = format_duration(lost / len(restarts))
    message = (
        f"{_share(trace, lost, steps)}, because the DataLoader{at_place(owner)} restarts its workers at each epoch. "
        f"The first batch arrived {each} late, {counted(len(restarts), 'time')}. Pass persistent_workers=True."
    )
    notes = ["Persistent workers keep their own copy of the data set, so later changes to it do not reach them."]
    if shortage := why_memory_is_short(trace):
        notes.append(f"They also keep their memory between epochs, and {shortage}.")
    return Hint("restarts", message, owner, notes)


def _workers_advice(trace: Trace, loader: LoaderRow | None, lost: int, total: int) -> str:
    if shortage := why_memory_is_short(trace):
        return f"Do not add workers, since {shortage}. Make {_CHEAPER}"
    if not loader:
        return f"Raise its num_workers, if the host has the cores and the memory. Or make {_CHEAPER}"
    # Workers load all the time, but with none, loading takes turns with the step.
    needed = math.ceil((loader.workers * total if loader.workers else lost) / max(total - lost, 1))
    if (needed := max(needed, loader.workers + 1)) > _MOST_WORKERS:
        return f"It would need over {_MOST_WORKERS} workers to keep up, and has {loader.workers}. Make {_CHEAPER}"
    return (
        f"Raise num_workers from {loader.workers} to at least {needed}, if the host has the cores. Or make {_CHEAPER}"
    )


def _slow_loader(trace: Trace, steps: Steps, fetches: Samples[Fetch], restarts: Samples[Fetch]) -> Hint | None:
    """`fetches` are all but the `restarts`."""
    waits = steps["loading"] - _lost_to(steps, restarts)
    lost, total = int(waits.sum()), int(lengths(steps).sum())
    # A single long wait, as for a cold cache, is no pattern.
    needed, once = _IDLE_GPU if _is_on_gpu(trace) else _DOMINANT, int(waits.max())
    if lost - once < needed * (total - once):
        return None
    loader, owner = _slowest(trace, fetches)
    advice = _workers_advice(trace, loader, lost, total - int(steps["loading"].sum()) + lost)
    firsts = select(fetches, fetches["is_first"] == 1)
    if len(firsts) < MOST * len(fetches) and _lost_to(steps, firsts).sum() > MOST * lost:
        advice = (
            "Most of that is the wait for each epoch's first batch, which is not loaded ahead. "
            "Create the DataLoader once, and make its epochs longer, as with a sampler that repeats."
        )
    notes, stalled = [], waits[waits > _STALL * np.median(lengths(steps))]
    if stalled.sum() > MOST * lost:
        usual = format_duration(stalled.mean())
        notes.append(f"The waits come in bursts, which a typical step hides: {len(stalled)} steps waited {usual} each.")
    message = f"{_share(trace, lost, steps)}, until the DataLoader{at_place(owner)} has the next batch. {advice}"
    return Hint("data", message, owner, notes)


def loader_hints(run: Run, trace: Trace) -> list[Hint]:
    """These judge by the whole run, since a loader's stalls may come only once in an epoch."""
    if not len(trace.notes.fetches) and trace.mode != "profiler":
        return []
    if not are_enough(steps := steps_with_loading(run, trace)):
        return []
    fetches = own_fetches(trace)
    is_restart = _are_restarts(trace, fetches)
    restarts, others = select(fetches, is_restart), select(fetches, ~is_restart)
    hints = [
        _restarts(trace, steps, _during(steps, restarts)),
        _slow_loader(trace, steps, _during(steps, others), restarts),
    ]
    return list(filter(None, hints))


def busiest_line(trace: Trace, steps: Steps) -> Owner | None:
    """The line at which the main thread was most often found between passes. On a GPU, only its gaps count."""
    start, end = int(steps["host_started_at"][0]), int(steps["host_ended_at"][-1])
    samples, gaps = trace.notes.line_samples.between(start, end), steps[["host_started_at", "host_ended_at"]]
    if _is_on_gpu(trace):
        gaps = trace.notes.device_steps.between(start, end)[["gap_start", "gap_end"]]
    starts, ends = (np.append(0, gaps[name]) for name in gaps.dtype.names or ())
    samples = select(samples, samples["time"] < ends[np.searchsorted(starts, samples["time"], "right") - 1])
    owners = [owners_of(trace)[number] for number in samples["owner"].tolist()]
    for line, count in Counter(owner.site for owner in owners if owner.site).most_common(1):
        if count >= max(_FEWEST_SAMPLES, _ONE_LINE * len(owners)):
            return next(owner for owner in owners if owner.site == line)
    return None


def _unexplained(trace: Trace, steps: Steps) -> Durations:
    """Each step's time between passes, less its loading, its garbage collection and the collectives issued there."""
    calls = trace.collectives.between(int(steps["started_at"][0]), int(steps["ended_at"][-1]))
    calls = select(calls, (calls["started_at"] > 0) & (calls["ended_at"] > 0))
    calls = select(calls, ~np.isin(phases_of(trace, calls["owner"]), (FORWARD, BACKWARD)))
    outside = overlap(Intervals(steps["started_at"], steps["ended_at"]), calls["started_at"], calls["ended_at"])
    return steps["between"] - steps["loading"].clip(0) - steps["gc"].clip(0) - outside


def time_between_steps(trace: Trace, steps: Steps) -> Hint | None:
    """A server is rightly idle between requests, so this is only for a job that ends its own steps."""
    if not len(trace.notes.steps) or UNKNOWN in steps["between"]:
        return None
    if (lost := _unexplained(trace, steps).mean()) < _DOMINANT * (length := lengths(steps).mean()):
        return None
    owner, notes = busiest_line(trace, steps), []
    spent = f"{lost / length:.0%} of a {format_duration(length)} step is spent outside the model and the optimizer"
    if owner and len(callers := [line for line in owner.stack if line.author is Author.USER][:-1]):
        notes.append(f"That line is called from {callers[-1].place}.")
    if shortage := why_memory_is_short(trace):
        advice = f"prepare the data once, ahead of training. Do not add DataLoader workers, since {shortage}"
    elif UNKNOWN in steps["loading"]:
        advice = "load the data in a DataLoader with enough workers, or prepare the data once"
    else:
        advice = "move that work into a DataLoader's workers, or prepare the data once"
    where = f", most often{at_place(owner)}" if owner else ""
    message = f"{spent}{where}. If that code loads data, {advice}. If it logs or saves, do so less often."
    return Hint("data", message, owner, notes)
