"""Hints that data or communication dominates the step."""

from __future__ import annotations

from gpuviz.analysis.finding import Details, Finding
from gpuviz.analysis.ranks.calls.clocks import offsets
from gpuviz.session.run import Run
from gpuviz.units import MILLISECOND, format_duration

from .typical_step import TypicalStep, first_with_steps, typical_step

FEWEST_STEPS, SHORTEST_STEP = 5, 20 * MILLISECOND  # The times of fewer or shorter steps are mostly noise.
# These are shares of the step. Collectives that may be hidden behind compute have to fill nearly all of it.
_DOMINANT, _NEARLY_ALL = 0.5, 0.9
_MOST = 0.5  # A cause is named if it explains more than this share of a delay.


def _data(step: TypicalStep) -> str | None:
    if step.share("between") - step.share("exposed") - step.share("gc") < _DOMINANT:
        return None
    spent, length = format_duration(step.times["between"] or 0), format_duration(step.length)
    return (
        f"{spent} of a {length} step goes outside the model and the optimizer, most often in waiting for data. "
        "Give the DataLoader more workers, or prepare the data once."
    )


def _communication(step: TypicalStep) -> str | None:
    is_known = step.times["exposed"] is not None
    if step.share(name := "exposed" if is_known else "communication") < (_DOMINANT if is_known else _NEARLY_ALL):
        return None
    hidden = "that no compute hides" if is_known else "(the recording does not show how much of that compute hides)"
    advice = "Accumulate gradients under no_sync(), give each rank a larger batch, or check the links' bus bandwidth."
    if step.share("waiting") > _MOST * step.share(name):
        advice = "Most of that is waiting for other ranks, so look at the lateness map."
    spent, length = format_duration(step.times[name] or 0), format_duration(step.length)
    return f"{spent} of a {length} step goes in collectives {hidden}. {advice}"


def slow_steps(run: Run) -> list[Finding]:
    """Ranks keep in step with each other, so one stands for all."""
    step = (trace := first_with_steps(run)) and typical_step(run, trace)
    if not trace or not step or step.steps < FEWEST_STEPS or step.length < SHORTEST_STEP:
        return []
    time, notes = step.ended_at - offsets(run)[trace.rank], [f"A typical step takes {step.in_words}."]
    return [
        Finding("slow_step", message, [], time, cause, details=Details(rank=trace.rank), notes=notes)
        for cause, message in (("data", _data(step)), ("communication", _communication(step)))
        if message
    ]
