"""What the report says of a recording that `measure` made."""

from __future__ import annotations

from gpuviz.analysis.timing.steps import has_spilled
from gpuviz.session.file.mirror import device_name
from gpuviz.session.run import Run
from gpuviz.session.tables.facts import Measurement
from gpuviz.session.trace import Trace
from gpuviz.units import format_size, format_sizes


def _facts(run: Run) -> list[tuple[Trace, Measurement]]:
    return [(trace, fact) for trace in run.traces if (fact := trace.notes.info.get("measured"))]


def _fullest(run: Run) -> tuple[int, int, str] | None:
    """The peak, the capacity and the name of the device that comes nearest to its capacity."""
    found = [
        (trace.totals(device).peak_allocated, capacity, f"{device_name(device)}{rank}")
        for trace, fact in _facts(run)
        for rank in [f" of rank {trace.rank}" if run.rank_count > 1 else ""]
        for device in trace.devices
        if (capacity := fact["capacities"].get(str(device)))
    ]
    return max(found, key=lambda each: each[0] / each[1], default=None)


def lower_bound_line(run: Run) -> str | None:
    if not any(fact["is_cut_short"] for _, fact in _facts(run)) or not (fullest := _fullest(run)):
        return None
    peak, _, name = fullest
    failed = [trace.notes.ooms[-1].requested for trace in run.traces if trace.notes.ooms]
    then = f", and then tried to allocate {format_size(max(failed))} more" if failed else ""
    return (
        f"Host memory ran out, so this is only a lower bound: the job reached {format_size(peak)} on {name}{then}. "
        "Measure a smaller batch, or use a machine with more free memory."
    )


def lines(run: Run, *, has_oom: bool) -> list[str]:
    said = []
    if lower_bound := lower_bound_line(run):
        said.append(lower_bound)
    elif not has_oom and (fullest := _fullest(run)):
        peak, limit, name = fullest
        verdict, (needs, capacity) = "fits" if peak <= limit else "does not fit", format_sizes(peak, limit)
        said.append(f"The job {verdict}: it needs {needs} on {name}, and the capacity is {capacity}.")
    if has_spilled(run):
        spilled = format_size(sum(fact["spilled"] for _, fact in _facts(run)))
        said.append(f"Up to {spilled} was in host memory, which slowed the steps, so their times are left out.")
    return said
