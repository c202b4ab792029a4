"""Says what was different about a step that ran out of memory after others had run."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gpuviz.analysis.attribution.input_sizes import TOKENS, calls_like, input_sizes
from gpuviz.analysis.attribution.owners import owners_of
from gpuviz.analysis.blocks.lifetimes import live_at
from gpuviz.analysis.finding import at_place
from gpuviz.analysis.prediction.step.baseline import Baseline
from gpuviz.core import select
from gpuviz.session.tables.series import Samples
from gpuviz.session.tables.step_rows import Call
from gpuviz.session.trace import Trace
from gpuviz.units import format_size

_WORTH_SAYING = 0.02  # A share of the device's peak.
_KIND = ["module", "grad", "training"]


def _larger_input(trace: Trace, calls: Samples[Call]) -> Iterator[str]:
    alike = calls_like(calls, *calls[_KIND][-1].tolist())
    found = input_sizes(trace.notes, alike)
    if found and found.calls["time"][-1] == calls["time"][-1] and found.sizes[-1] > found.sizes[:-1].max():
        form = "" if found.unit == TOKENS else f" ({found.tensor(trace.notes, -1).form})"
        size, before = found.sizes[-1], found.sizes[:-1].max()
        yield f"This input{form} has {size:,} {found.unit}, and none before had more than {before:,}."
    elif len(alike) > 1:
        yield from _more_elements(alike["elements"][-1], alike["elements"][:-1].max())


def _more_elements(elements: int, before: int) -> Iterator[str]:
    if 0 < before * (1 + _WORTH_SAYING) < elements:
        yield f"This input is larger than any before it, by {elements / before - 1:,.0%}."


def _other_modes(calls: Samples[Call], *, trains: bool) -> Iterator[str]:
    call, earlier = calls[-1], select(calls[:-1], calls["module"][:-1] == calls["module"][-1])
    with_grad = select(earlier, earlier["grad"] == 1)
    if len(earlier) and call["training"] == 0 and not trains and (earlier["training"] == 1).all():
        yield "This is the first evaluation, and the training steps before it fitted."
    if len(with_grad) and call["training"] == 0 and trains and (with_grad["training"] == 1).all():
        yield "The model is in eval mode, and it was in training mode in every step before."
    if len(earlier) and call["grad"] == 1 and (earlier["grad"] == 0).all():
        yield "Grad mode is on, and it was off in every call before."
    if len(earlier) and call["autocast"] == 0 and (earlier["autocast"] > 0).all():
        yield "Autocast is off, and it was on in every call before."


def _evaluation(trace: Trace, device: int, calls: Samples[Call], least: float) -> Iterator[str]:
    """Say whether an evaluation had just run. Calls that every step makes, such as a frozen teacher's, do not count."""
    steps = trace.notes.steps.rows["time"]
    if not len(steps := steps[steps < calls["time"][-1]]):
        return
    first, last = np.searchsorted(calls["time"], [steps[-2] if len(steps) > 1 else 0, steps[-1]])
    usual, since = set(calls[first:last][_KIND].tolist()), calls[last:]
    is_new = np.array([kind not in usual for kind in since[_KIND].tolist()], bool)
    evaluating = np.flatnonzero((is_new & ((since["grad"] == 0) | (since["training"] == 0)))[:-1])
    if not len(evaluating):
        return
    start, end = since["time"][[evaluating[0], evaluating[-1] + 1]].tolist()
    held = live_at(trace, device, int(calls["time"][-1]))
    left = None if held is None else select(held, (held["allocated_at"] >= start) & (held["allocated_at"] < end))
    if left is None or left["size"].sum() < least:
        yield "An evaluation had just run."
        return
    owners, index = np.unique(left["owner"], return_inverse=True)
    owner = owners_of(trace)[int(owners[np.bincount(index, left["size"]).argmax()])]
    where = at_place(owner) and f", most of it allocated{at_place(owner)}"
    yield f"An evaluation had just run, and left {format_size(left['size'].sum())}{where}."


def what_changed(baseline: Baseline) -> list[str]:
    """Sentences on how the failed step differs from earlier ones. Empty for a first step, or if nothing differs."""
    workload, variation = baseline.likely, baseline.variation
    trace, device, call = workload.trace, workload.device, workload.calls[baseline.call]
    if workload.models.is_coarse:  # An old file records no calls, so only its first blocks show an input's size.
        if not variation or not variation.largest_before or variation.largest != baseline.call:
            return []
        return list(_more_elements(call["elements"], workload.calls["elements"][variation.largest_before]))
    calls = select(trace.notes.calls.rows, trace.notes.calls.rows["time"] <= call["time"])
    if not baseline.call or len(calls) < 2:
        return []
    least = _WORTH_SAYING * trace.totals(device).peak_allocated
    return [
        *_larger_input(trace, calls),
        *(_evaluation(trace, device, calls, least) if baseline.trains else ()),
        *_other_modes(calls, trains=baseline.trains),
    ]
