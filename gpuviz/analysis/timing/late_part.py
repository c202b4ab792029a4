"""Says in which part of the step a straggler was late."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gpuviz.analysis.finding import Finding
from gpuviz.analysis.ranks.calls.clocks import offsets
from gpuviz.core import NEVER
from gpuviz.core.array_types import Durations
from gpuviz.session.run import Run
from gpuviz.session.tables.series import UNKNOWN
from gpuviz.session.trace import Trace

from .steps import PARTS, Steps
from .typical_step import latest_steps

_MOST = 0.5  # A part is named if it explains more than this share of a delay.
_WHERE = {"between": "between steps, where data is loaded", "optimizer": "in the optimizer"}


def _late_before_forward(run: Run, late: Trace, punctual: Trace, own: Steps, theirs: Steps) -> Durations:
    """For each step, how much later than the other rank this one began its pass, with all its collectives done.

    This needs no device times, since a device cannot begin a pass before its host does.
    """
    calls, ahead = late.collectives.between(int(own["started_at"][0]), int(own["ended_at"][-1])), offsets(run)
    done = np.maximum.accumulate(np.append(0, np.where(calls["ended_at"] > 0, calls["ended_at"], NEVER)))
    idle = own["first_pass_at"] - done[np.searchsorted(calls["issued_at"], own["first_pass_at"])]
    behind = own["first_pass_at"] - ahead[late.rank] - theirs["first_pass_at"] + ahead[punctual.rank]
    return np.minimum(idle, behind) * ((own["passes"] > 0) & (theirs["passes"] > 0))


def _late_part(run: Run, finding: Finding, late: Trace, punctual: Trace) -> str | None:
    """The part that is longer on the late rank. If none is, the others waited in the very part where it was late."""
    own, theirs = (latest_steps(run, trace) for trace in (late, punctual))
    own, theirs = own[np.isin(own["step"], theirs["step"])], theirs[np.isin(theirs["step"], own["step"])]
    if not len(own):
        return None
    # The cost was added up over the calls that were not trimmed.
    trimmed = late.notes.step_numbers()[late.notes.steps.rows["time"] <= late.calls_trimmed_until].max(initial=-1) + 1
    count = max(len(late.notes.steps) + late.notes.removed("steps") - int(trimmed), 1)
    # The limit keeps a rare long wait, as for another rank's checkpoint, from deciding.
    limit, per_step = finding.details["late_ns"], finding.details["cost_ns"] / count
    if UNKNOWN in own["between"] or UNKNOWN in theirs["between"]:
        before_forward = _late_before_forward(run, late, punctual, own, theirs).clip(0, limit)
        return "between" if before_forward.mean() > _MOST * per_step else None
    longer = {name: (own[name] - theirs[name]).clip(0, limit).mean() for name in PARTS}
    if longer[part := max(longer, key=longer.__getitem__)] > _MOST * per_step:
        return part
    long_enough = sorted((name for name in PARTS if own[name].mean() > _MOST * per_step), key=lambda n: own[n].mean())
    phase = finding.owner and finding.owner.phase
    return phase if phase in long_enough else next(reversed(long_enough), None)


def with_late_part(run: Run, straggler: Finding) -> Finding:
    late = next(trace for trace in run.traces if trace.rank == straggler.details["rank"])
    punctual = next((t for t in run.traces if t.rank not in straggler.ranks and len(t.notes.steps)), None)
    part = _late_part(run, straggler, late, punctual) if punctual else None
    said = f" The delay arose {_WHERE.get(part, f'in the {part} pass')}." if part else ""
    return replace(straggler, message=straggler.message + said, details={**straggler.details, "part": part})
