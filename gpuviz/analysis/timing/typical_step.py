"""A rank's typical step: the mean of its latest ones."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuviz.core import NEVER
from gpuviz.session.run import Run
from gpuviz.session.tables.series import UNKNOWN
from gpuviz.session.trace import Trace
from gpuviz.units import format_duration

from .steps import OVERLAPPING, PARTS, Steps, steps_between, were_slowed

MOST_STEPS = 40  # Enough for a steady mean, and few enough to follow a change.
_NOTABLE = 0.01  # Garbage collection is mentioned from this share of the step.
_MOST = 0.5  # A part that this share of the steps has is the rule, and the other steps are left out.
_TRIMMED = 0.1  # The share of the steps that is left out at each end.
PART_NAMES = dict(zip(PARTS, ("between steps", "forward", "backward", "optimizer"), strict=True))


class TypicalStep(NamedTuple):
    steps: int  # How many it is the mean of.
    ended_at: int  # That of the last one, on the rank's own clock.
    length: int
    times: dict[str, int | None]  # For each of PARTS and OVERLAPPING.

    def share(self, name: str) -> float:
        return (self.times[name] or 0) / max(self.length, 1)

    @property
    def in_words(self) -> str:
        """For example "120 ms: 5 ms between steps, 40 ms forward, ...". What is unknown or zero is left out."""
        said = {name: format_duration(time) for name, time in self.times.items() if time}
        parts = ", ".join(f"{said[name]} {words}" for name, words in PART_NAMES.items() if name in said)
        details = {"waiting": "waiting for other ranks", "exposed": "not hidden behind compute"}
        of_which = ", ".join(f"{said[name]} {words}" for name, words in details.items() if name in said)
        clauses = [format_duration(self.length) + (f": {parts}" if parts else "")]
        if "communication" in said:
            clauses.append(f"{said['communication']} in collectives" + (f" ({of_which})" if of_which else ""))
        if self.share("gc") >= _NOTABLE:
            clauses.append(f"{said['gc']} collecting garbage")
        return "; ".join(clauses)


def latest_steps(run: Run, trace: Trace) -> Steps:
    """The first step of a run or a cell warms up, so it is left out unless there is no other.

    Where most steps have parts or an exposed time, those without are left out too. A GPU may still be running one.
    """
    ends = trace.notes.steps.rows["time"]
    steps = steps_between(run, trace, int(ends[-MOST_STEPS]) if len(ends) > MOST_STEPS else 0, NEVER)
    steps = steps[~were_slowed(run, trace, steps)]
    steps = steps[steps["follows_a_step"]] if steps["follows_a_step"].any() else steps
    for name in ("between", "exposed"):
        is_known = steps[name] != UNKNOWN
        steps = steps[is_known] if is_known.sum() >= _MOST * len(steps) else steps
    return steps


def _mean_of(steps: Steps) -> TypicalStep:
    times = {name: None if (steps[name] == UNKNOWN).any() else int(steps[name].mean()) for name in PARTS + OVERLAPPING}
    length = int((steps["ended_at"] - steps["started_at"]).mean())
    return TypicalStep(len(steps), int(steps["ended_at"].max()), length, times)


def typical_step(run: Run, trace: Trace) -> TypicalStep | None:
    """The longest and the shortest tenth are left out.

    A long step holds a checkpoint or an evaluation. In a short one, the host only ran ahead of its GPU.
    """
    steps = latest_steps(run, trace)
    by_length = np.argsort(steps["ended_at"] - steps["started_at"], kind="stable")
    tenth = int(_TRIMMED * len(steps) + 0.5)
    return _mean_of(steps[by_length[tenth : len(steps) - tenth]]) if len(steps) else None


def first_with_steps(run: Run) -> Trace | None:
    return min((trace for trace in run.traces if len(trace.notes.steps)), key=lambda trace: trace.rank, default=None)
