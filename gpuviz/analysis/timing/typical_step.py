"""A rank's typical step, which is a trimmed mean of its latest ones, and its mean step, which leaves out no stall."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuviz.core import NEVER
from gpuviz.core.array_types import Durations
from gpuviz.session.run import Run
from gpuviz.session.tables.series import UNKNOWN
from gpuviz.session.trace import Trace
from gpuviz.units import format_durations

from .steps import OVERLAPPING, PARTS, Steps, step_ends, steps_between, were_slowed

MOST_STEPS = 40  # Enough for a steady mean, and few enough to follow a change.
_MOST_CHUNKS = 4  # Of a longer stretch, only this many chunks are replayed.
_NOTABLE = 0.01  # Loading and garbage collection are mentioned from this share of the step.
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
        known = {name: time for name, time in self.times.items() if time}
        length, *texts = format_durations(self.length, *known.values())
        said = dict(zip(known, texts, strict=True))
        names = dict(PART_NAMES)
        if self.share("loading") >= _NOTABLE:
            names["between"] += f" ({self.share('loading'):.0%} of the step in a DataLoader)"
        parts = ", ".join(f"{said[name]} {words}" for name, words in names.items() if name in said)
        details = {"waiting": "waiting for other ranks", "exposed": "not hidden behind compute"}
        of_which = ", ".join(f"{said[name]} {words}" for name, words in details.items() if name in said)
        clauses = [length + (f": {parts}" if parts else "")]
        if "communication" in said:
            clauses.append(f"{said['communication']} in collectives" + (f" ({of_which})" if of_which else ""))
        if self.share("gc") >= _NOTABLE:
            clauses.append(f"{said['gc']} collecting garbage")
        return "; ".join(clauses)


def _usable(run: Run, trace: Trace, steps: Steps, *needed: str) -> Steps:
    """The first step of a run or a cell warms up, so it is left out unless there is no other.

    Where most steps have a `needed` time, those without are left out too. A GPU may still be running one.
    """
    steps = steps[~were_slowed(run, trace, steps)]
    steps = steps[steps["follows_a_step"]] if steps["follows_a_step"].any() else steps
    for name in needed:
        is_known = steps[name] != UNKNOWN
        steps = steps[is_known] if is_known.sum() >= _MOST * len(steps) else steps
    return steps


def latest_steps(run: Run, trace: Trace, until: int = NEVER, most: int = MOST_STEPS) -> Steps:
    ends = step_ends(trace)
    ends = ends[: np.searchsorted(ends, until, "right")]
    chunks = None if most <= MOST_STEPS else _MOST_CHUNKS
    steps = steps_between(run, trace, int(ends[-most]) if len(ends) > most else 0, until, most_chunks=chunks)
    return _usable(run, trace, steps[steps["host_ended_at"] <= until], "between", "exposed")


def steps_with_loading(run: Run, trace: Trace) -> Steps:
    """Every step of the run whose loading time is known. The times of their collectives are not worked out."""
    steps = steps_between(run, trace, 0, NEVER, most_chunks=1, with_collectives=False)
    return _usable(run, trace, steps[steps["loading"] != UNKNOWN])


def lengths(steps: Steps) -> Durations:
    return steps["ended_at"] - steps["started_at"]


def without_the_longest(steps: Steps) -> Steps:
    """A single long step, such as one with a checkpoint, is no pattern. Stalls that recur stay in."""
    return np.delete(steps, lengths(steps).argmax()) if len(steps) > 1 else steps


def mean_of(steps: Steps) -> TypicalStep:
    times = {name: None if (steps[name] == UNKNOWN).any() else int(steps[name].mean()) for name in PARTS + OVERLAPPING}
    length = int((steps["ended_at"] - steps["started_at"]).mean())
    return TypicalStep(len(steps), int(steps["ended_at"].max()), length, times)


def typical_step(run: Run, trace: Trace, until: int = NEVER) -> TypicalStep | None:
    """The longest and the shortest tenth are left out.

    A long step holds a checkpoint or an evaluation. In a short one, the host only ran ahead of its GPU.
    """
    steps = latest_steps(run, trace, until)
    by_length = np.argsort(steps["ended_at"] - steps["started_at"], kind="stable")
    tenth = int(_TRIMMED * len(steps) + 0.5)
    return mean_of(steps[by_length[tenth : len(steps) - tenth]]) if len(steps) else None


def first_with_steps(run: Run) -> Trace | None:
    return min((trace for trace in run.traces if len(step_ends(trace))), key=lambda trace: trace.rank, default=None)
