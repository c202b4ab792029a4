"""Finds the time in which a job was only getting ready: building its model, loading kernels, printing a traceback."""

from __future__ import annotations

from bisect import bisect_right
from typing import NamedTuple

import numpy as np

from gpuviz.analysis.attribution.owners import owners_of
from gpuviz.analysis.blocks.lifetimes import blocks_between
from gpuviz.analysis.intervals import Span
from gpuviz.core import NEVER
from gpuviz.session.trace import Trace
from gpuviz.units import MILLISECOND

SHORTEST = 50 * MILLISECOND
_MOST_CELLS = 10
_MOST_CHUNKS = 2  # No more of a stretch than this is read.
_SILENCE = 0.1  # Of its stretch. The pauses of a loop that sleeps are shorter.
_SLOW_WARM_UP = 5  # A first step that takes this many times as long as the next few is start-up.
_STEPS_COMPARED = 2
_FOOT = 0.1  # The work has not begun while memory has climbed less than this share of the way to its peak.


class _Stretch(NamedTuple):
    """The first step of a script or a cell, with all that came before it; or what followed an OOM."""

    start: int
    end: int
    may_wait: bool  # Whether a silence in it may be a wait for another rank, which must stay in plain sight.


def _stretches(trace: Trace, first: int, last: int) -> list[_Stretch]:
    """Only those that are over, so that the axis holds still."""
    notes, waits = trace.notes, bool(trace.collectives.count)
    steps, ooms = notes.steps.rows["time"], [oom.time for oom in notes.ooms]
    cells = [(max(s.start, first), s.end) for s in notes.ranges.values() if s.kind == "cell"]
    found = []
    for start, end in cells or [(first, last if trace.finished else None)]:
        refused = [time for time in ooms if start < time <= (end or NEVER)]
        stepped = steps[steps.searchsorted(start) :][:1].tolist()
        if cells or stepped or refused:
            until = min([*stepped, *refused[:1], end or NEVER])
            found += [_Stretch(start, until, waits)] if until < NEVER else []
        elif until := end or int(notes.calls.rows["time"][1:2].sum()):
            found.append(_Stretch(start, until, may_wait=True))  # A script with no step may have hung.
        if refused and end and steps.searchsorted(refused[-1]) == steps.searchsorted(end):
            found.append(_Stretch(refused[-1], end, waits))
    return sorted((s for s in found if s.end - s.start >= SHORTEST), key=lambda s: s.start - s.end)[:_MOST_CELLS]


def _quiet_parts(trace: Trace, device: int, stretch: _Stretch) -> list[Span]:
    """The lead up to the first pass of a model, and the long silences."""
    starts, start = trace.chunks(device).starts, stretch.start
    beyond = starts[max(bisect_right(starts, start) - 1, 0) + _MOST_CHUNKS :][:1]
    end = min([stretch.end, *(time - 1 for time in beyond)])
    blocks = blocks_between(trace, device, start, end, to_their_ends=False, changing=True)
    times = np.concatenate([[start, end], blocks["allocated_at"], blocks["free_requested_at"]])
    changes = np.concatenate([[0, 0], blocks["size"], -blocks["size"]])
    order = np.flatnonzero((times >= start) & (times <= end))
    order = order[np.argsort(times[order], kind="stable")]
    times, levels = times[order], changes[order].cumsum()
    long = np.flatnonzero(np.diff(times) >= max(SHORTEST, _SILENCE * (end - start)))
    silences = [] if stretch.may_wait else [Span(*times[at : at + 2].tolist()) for at in long]

    in_a_pass = owners_of(trace).mask(blocks["owner"], lambda owner: owner.phase == "forward" and bool(owner.module))
    if not len(passes := blocks["allocated_at"][in_a_pass & (blocks["allocated_at"] > start)]):
        return silences
    begun = int(times.searchsorted(passes[0]))
    base, peak = levels[begun], levels[begun:].max()
    if levels[:begun].max() > peak and not len(trace.notes.steps):
        return silences  # What came before the model was the job's real work.
    climbing = begun + int((levels[begun:] >= base + _FOOT * (peak - base)).argmax())
    # The first pass stops at each new kernel, to load it.
    stops = np.flatnonzero(np.diff(times[: climbing + 1]) >= SHORTEST / 2) + 1
    ready = int(times[begun if stretch.may_wait else stops.max(initial=begun)]) - 1
    return [Span(start, ready), *(silence for silence in silences if silence.start >= ready)]


def _is_all_warm_up(trace: Trace, device: int, stretch: _Stretch) -> bool:
    """Whether it ends in a first step that later ones show better, as they do unless it holds the peak."""
    steps = trace.notes.steps.rows["time"]
    following = steps[steps.searchsorted(stretch.end) :][: _STEPS_COMPARED + 1]
    if len(following) <= _STEPS_COMPARED or following[0] != stretch.end:
        return False
    is_slow = stretch.end - stretch.start > _SLOW_WARM_UP * np.diff(following).max()
    return bool(is_slow) and not stretch.start <= trace.totals(device).peak_at <= stretch.end


def _quiet_spans(trace: Trace, first: int, last: int) -> list[Span]:
    if not trace.devices or trace.mode == "counters":
        return []
    device = max(trace.devices, key=lambda device: (device >= 0, -device))
    known: dict[object, list[Span]] = trace.cache.keep(_quiet_spans, dict, given=device)
    found = []
    for stretch in _stretches(trace, first, last):
        if _is_all_warm_up(trace, device, stretch):
            found.append(Span(stretch.start, stretch.end))
            continue
        # A stretch's events can reach the file after the note that ends it.
        if (key := (stretch, min(trace.last_event, stretch.end))) not in known:
            with trace.decoding():
                known[key] = _quiet_parts(trace, device, stretch)
        found += known[key]
    return [span for span in found if span.length >= SHORTEST]


def start_up(clocks: list[tuple[Trace, int]], first: int, last: int) -> list[Span]:
    """For an axis from `first` to `last`. Ranks start up together, so the first that has allocated stands for all."""
    trace, shift = next((clock for clock in clocks if clock[0].devices), clocks[0])
    return [Span(start + shift, end + shift) for start, end in _quiet_spans(trace, first - shift, last - shift)]
