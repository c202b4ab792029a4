"""Says in which part of the step a straggler was late, and gives the advice that fits that part."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gpuviz.analysis.finding import Finding, at_place
from gpuviz.analysis.host.shortage import why_memory_is_short
from gpuviz.analysis.intervals import Intervals, overlap
from gpuviz.analysis.ranks.calls.clocks import offsets
from gpuviz.analysis.ranks.stragglers.causes import OWN_CODE
from gpuviz.analysis.ranks.stragglers.imbalance import elements_by_step
from gpuviz.core import NEVER
from gpuviz.core.array_types import Durations
from gpuviz.session.run import Run
from gpuviz.session.tables.series import UNKNOWN
from gpuviz.session.trace import Trace
from gpuviz.units import format_duration

from .slow_input import busiest_line
from .steps import PARTS, Steps, own_fetches
from .typical_step import latest_steps

_MOST = 0.5  # A part is named if it explains more than this share of a delay.
_LARGER = 1.15  # Inputs count as larger from this ratio.
_WHERE = {"between": "between steps", "optimizer": "in the optimizer"}


def _late_before_forward(run: Run, late: Trace, punctual: Trace, own: Steps, theirs: Steps) -> Durations:
    """For each step, how much later than the other rank this one began its pass, with all its collectives done.

    This needs no device times, since a device cannot begin a pass before its host does.
    """
    calls, ahead = late.collectives.between(int(own["started_at"][0]), int(own["ended_at"][-1])), offsets(run)
    done = np.maximum.accumulate(np.append(0, np.where(calls["ended_at"] > 0, calls["ended_at"], NEVER)))
    idle = own["first_pass_at"] - done[np.searchsorted(calls["issued_at"], own["first_pass_at"])]
    behind = own["first_pass_at"] - ahead[late.rank] - theirs["first_pass_at"] + ahead[punctual.rank]
    return np.minimum(idle, behind) * ((own["passes"] > 0) & (theirs["passes"] > 0))


def _cost_per_step(finding: Finding, late: Trace) -> float:
    """The cost was added up over the calls that were not trimmed."""
    trimmed = late.notes.step_numbers()[late.notes.steps.rows["time"] <= late.calls_trimmed_until].max(initial=-1) + 1
    return finding.details["cost_ns"] / max(len(late.notes.steps) + late.notes.removed("steps") - int(trimmed), 1)


def _late_part(run: Run, finding: Finding, late: Trace, punctual: Trace, own: Steps, theirs: Steps) -> str | None:
    """The part that is longer on the late rank. If none is, the others waited in the very part where it was late."""
    # The limit keeps a rare long wait, as for another rank's checkpoint, from deciding.
    limit, per_step = finding.details["late_ns"], _cost_per_step(finding, late)
    if UNKNOWN in own["between"] or UNKNOWN in theirs["between"]:
        before_forward = _late_before_forward(run, late, punctual, own, theirs).clip(0, limit)
        return "between" if before_forward.mean() > _MOST * per_step else None
    longer = {name: (own[name] - theirs[name]).clip(0, limit).mean() for name in PARTS}
    if longer[part := max(longer, key=longer.__getitem__)] > _MOST * per_step:
        return part
    if UNKNOWN in own["forward"]:  # The delay may have arisen anywhere inside a CUDA graph.
        return None
    long_enough = sorted((name for name in PARTS if own[name].mean() > _MOST * per_step), key=lambda n: own[n].mean())
    phase = finding.owner and finding.owner.phase
    return phase if phase in long_enough else next(reversed(long_enough), None)


def _shared_steps(run: Run, late: Trace, punctual: Trace) -> tuple[Steps, Steps]:
    own, theirs = (latest_steps(run, trace) for trace in (late, punctual))
    return own[np.isin(own["step"], theirs["step"])], theirs[np.isin(theirs["step"], own["step"])]


def _time_loading(trace: Trace, steps: Steps) -> float | None:
    """The mean wait for a DataLoader in these steps. It is None if the rank was not seen to use one."""
    fetches, spans = own_fetches(trace), Intervals(steps["host_started_at"], steps["host_ended_at"])
    return float(overlap(spans, fetches["start"], fetches["time"]).mean()) if len(fetches) else None


def _between_steps(who: str, late: Trace, punctual: Trace, own: Steps, theirs: Steps, delay: float) -> str:
    loading = _time_loading(late, own)
    if loading is not None and (extra := loading - (_time_loading(punctual, theirs) or 0)) > _MOST * delay:
        advice = "Raise num_workers, and check that rank's storage and free CPU cores."
        if shortage := why_memory_is_short(late):
            advice = f"Check that rank's storage and free CPU cores. Do not add workers, since {shortage}."
        return f"between steps, where {who} waits {format_duration(extra)} longer for its DataLoader. {advice}"
    where = f", most often{at_place(line)}" if (line := busiest_line(late, own)) else ""
    if loading is None:
        return f"between steps{where}. Look at how {who} loads data, and at logging or saving that other ranks skip."
    return (
        f"between steps, outside the DataLoader{where}. Look for logging, evaluation or saving that only {who} does, "
        "and do that less often or in a background thread."
    )


def _in_a_pass(who: str, part: str, late: Trace, punctual: Trace, own: Steps) -> str:
    more, fewer = (elements_by_step(trace, own["step"]) for trace in (late, punctual))
    known = ~np.isnan(more + fewer)
    ratio = more[known].sum() / fewer[known].sum() if fewer[known].sum() else None
    if ratio and ratio >= _LARGER:
        return (
            f"in the {part} pass, and {who} gets {ratio:.1f} times as many input elements as rank {punctual.rank}. "
            "Give every rank about the same number of tokens in each step."
        )
    suspects = f"Look for a branch or a hook that only {who} runs, and check {_hardware(late)}."
    return f"in the {part} pass{f', although the inputs of {who} are no larger' if ratio else ''}. {suspects}"


def _hardware(trace: Trace) -> str:
    if any(device >= 0 for device in trace.devices):
        return "that rank's GPU for throttling or another process (nvidia-smi -q -d PERFORMANCE,PIDS)"
    return "that rank's CPU cores for another process"


def with_late_part(run: Run, straggler: Finding, imbalances: list[Finding]) -> Finding:
    """Add the part of the step, and for a delay in the job's own code, the advice that fits that part."""
    late = next(trace for trace in run.traces if trace.rank == straggler.details["rank"])
    punctual = next((t for t in run.traces if t.rank not in straggler.ranks and len(t.notes.steps)), None)
    part, who, where = None, f"rank {late.rank}", None
    if punctual and len((shared := _shared_steps(run, late, punctual))[0]):
        own, theirs = shared
        delay = _cost_per_step(straggler, late)
        part = _late_part(run, straggler, late, punctual, own, theirs)
        if part and straggler.cause != "own_code":
            where = f"{_WHERE.get(part, f'in the {part} pass')}."
        elif part == "between":
            where = _between_steps(who, late, punctual, own, theirs, delay)
        elif part == "optimizer":
            where = f"in the optimizer. Check whether {who} updates more parameters, and check {_hardware(late)}."
        elif part:
            where = _in_a_pass(who, part, late, punctual, own)
    receives_more = any(late.rank in hint.ranks and "operation" in hint.details for hint in imbalances)
    if receives_more and straggler.cause == "own_code":
        where = f"because {who} receives the most data in all_to_all. Spread that data evenly over the ranks."
    message = (
        f"{straggler.message.removesuffix(f' {OWN_CODE}')} The delay arose {where}" if where else straggler.message
    )
    return replace(straggler, message=message, details={**straggler.details, "part": part})
