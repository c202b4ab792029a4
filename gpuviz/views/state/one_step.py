"""Chooses a typical step to zoom to, and names its phases."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuviz.analysis.blocks import timeline
from gpuviz.analysis.blocks.lifetimes import blocks_between
from gpuviz.analysis.timing.phases import passes
from gpuviz.analysis.timing.typical_step import MOST_STEPS
from gpuviz.core import select
from gpuviz.session.tables.rows import PHASES
from gpuviz.session.trace import Trace

_MOST_PHASES = 64
_MARGIN = 30  # The window is wider than the step by one part in this many, on each side.


class OneStep(NamedTuple):
    """Times are the host's, as the timeline's are."""

    window: tuple[int, int]
    peak_at: int
    phases: list[tuple[str, int, int]]  # A name, its start and its end.


def one_step(trace: Trace, device: int, latest: int) -> OneStep | None:
    """The step of median length among the last few. The first is chosen only if it is the only one."""
    steps = trace.notes.steps.between(0, latest)[-MOST_STEPS - 1 :]
    if not len(steps):
        return None
    at = int(np.argsort(np.diff(steps["time"]), kind="stable")[(len(steps) - 2) // 2]) + 1 if len(steps) > 1 else 0
    start = int(steps["time"][at - 1]) if at else timeline.first_activity(trace)
    optimizer, end = int(steps["start"][at]), int(steps["time"][at])
    blocks = blocks_between(trace, device, start, end, to_their_ends=False, changing=True)
    made = select(blocks, blocks["allocated_at"] > start)
    found = passes(trace, made, trace.collectives.between(start, end), np.array([optimizer, end]))
    phases = [(str(PHASES[phase]), a, b) for a, b, phase in zip(*(each.tolist() for each in found), strict=True)]
    if not at and phases:
        start = phases[0][1]
    # An optimizer that is given a closure runs the passes itself.
    phases.append(("optimizer", max([optimizer, *(until for _, _, until in phases)]), end))

    times = np.append(blocks["allocated_at"], blocks["free_requested_at"])
    order = np.argsort(times, kind="stable")
    levels, times = np.append(blocks["size"], -blocks["size"])[order].cumsum(), times[order]
    inside = (times >= start) & (times <= end)
    peak_at = int(times[inside][levels[inside].argmax()]) if inside.any() else end
    margin = (end - start) // _MARGIN + 1
    return OneStep((start - margin, end + margin), peak_at, [p for p in phases[-_MOST_PHASES:] if p[1] < p[2]])
