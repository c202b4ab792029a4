"""Gathers the hints about slow steps. They judge by the mean step, since a typical one hides the stalls."""

from __future__ import annotations

from gpuviz.analysis.finding import Details, Finding
from gpuviz.analysis.ranks.calls.clocks import offsets
from gpuviz.session.run import Run
from gpuviz.units import format_duration

from .hints import MOST, Hint, are_enough
from .idle.hints import idle_gpu_hints
from .reductions import repeated_reductions
from .slow_input import loader_hints, time_between_steps
from .typical_step import TypicalStep, first_with_steps, latest_steps, mean_of, typical_step, without_the_longest

_MOST_STEPS = 1000  # Their collectives are read, which would take too long for a whole run.
# These are shares of the step. Collectives that may be hidden behind compute have to fill nearly all of it.
_DOMINANT, _NEARLY_ALL = 0.5, 0.9


def _communication(step: TypicalStep, *, trains: bool) -> Hint | None:
    is_known = step.times["exposed"] is not None
    if step.share(name := "exposed" if is_known else "communication") < (_DOMINANT if is_known else _NEARLY_ALL):
        return None
    hidden = "that do not overlap with compute" if is_known else "(overlap with compute was not measured)"
    advice = "Accumulate gradients under no_sync(), give" if trains else "Give"
    advice += " each rank a larger batch, or check the links' bus bandwidth."
    if step.share("waiting") > MOST * step.share(name):
        advice = "Most of that is waiting for other ranks, so look at the lateness map."
    spent = f"{step.share(name):.0%} of a {format_duration(step.length)} step"
    return Hint("communication", f"{spent} is spent in collectives {hidden}. {advice}")


def slow_steps(run: Run) -> list[Finding]:
    """Ranks keep in step with each other, so one stands for all."""
    if not (trace := first_with_steps(run)) or not (typical := typical_step(run, trace)):
        return []
    hints, latest = loader_hints(run, trace), latest_steps(run, trace, most=_MOST_STEPS)
    idle = idle_gpu_hints(run, trace)
    if are_enough(latest):
        steps, trains = without_the_longest(latest), bool(len(trace.notes.steps))
        between = None if any(hint.cause == "data" for hint in hints) else time_between_steps(trace, steps)
        # Waits and copies fall between passes too, and their own hints say more.
        explained = {each.owner and each.owner.site for each in idle}
        if between and idle and (not between.owner or between.owner.site in explained):
            between = None
        collectives = repeated_reductions(trace, steps) or _communication(mean_of(steps), trains=trains)
        hints += filter(None, [between, collectives])
    time, usual = typical.ended_at - offsets(run)[trace.rank], f"A typical step takes {typical.in_words}."
    return [
        Finding(
            "slow_step", message, [], time, cause, owner=owner, details=Details(rank=trace.rank), notes=[*notes, usual]
        )
        for cause, message, owner, notes in hints
    ] + idle
