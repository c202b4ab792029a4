"""The finding for a measured step that needs more than the capacity."""

from __future__ import annotations

import numpy as np

from gpuviz.analysis.blocks.lifetimes import live_at
from gpuviz.analysis.finding import Details, Finding, at_place
from gpuviz.analysis.prediction.advice.fixes import Search
from gpuviz.analysis.prediction.advice.need import Need, fix_notes
from gpuviz.analysis.prediction.allocator import limits, settings
from gpuviz.analysis.prediction.allocator.replay import replay
from gpuviz.analysis.prediction.step.baseline import baseline_of
from gpuviz.core import NEVER
from gpuviz.session.trace import Trace
from gpuviz.units import format_size

from .composition import composition
from .ooms import contents, largest_owners


def over_capacity(trace: Trace, device: int) -> list[Finding]:
    """The finding names the first allocation that would have failed."""
    limit, totals = limits.measured_against(trace, device), trace.totals(device)
    if not limit or not totals.events or (live := live_at(trace, device, totals.peak_at)) is None:
        return []
    step = baseline_of(trace, device)
    workload, outcome = step.likely, replay(step.likely, settings.recorded(trace, NEVER), limit)
    # The workload's peak also counts CPU weights from before the recording.
    needs = max(totals.peak_allocated, workload.peak().bytes)
    if needs <= limit.bytes and not outcome.ooms:
        return []
    too_high = np.flatnonzero(workload.levels() > limit.bytes)
    failed = workload.blocks[too_high[0] if len(too_high) else max(workload.position(outcome.last_oom_at) - 1, 0)]
    need, search, owner = (
        Need(step, limit, *[needs - workload.peak().bytes + workload.needed().bytes] * 2),
        Search(step, limit),
        workload.owner(failed["owner"]),
    )
    found, tensor = search.fixes(), workload.tensors[failed["tensor"]]
    parts = composition(trace, device, live)[:1]
    largest = "".join(f"The largest part is {part.name} ({format_size(part.bytes)})." for part in parts)
    holes = "" if needs > limit.bytes else " Fragmentation takes the rest."
    advice = found[0].sentence if found else f"{largest} {need.what_to_do}"
    message = f"A real run would run out of memory{at_place(owner)}: {need.sentence}{holes} {advice}"
    details = need.details(found) | Details(
        operator=tensor.operator,
        dtype=tensor.dtype,
        shape=None if tensor.shape is None else list(tensor.shape),
        missing=max(needs - limit.bytes, 1),
        limit_inferred=False,
        owners=largest_owners(trace, live),
        survived=False,
        count=1,
    )
    notes = [*fix_notes(found, said=message), *need.notes(found, in_a_cell=False)]
    notes += contents(trace, device, totals.peak_at, live)
    cause, size = "fragmentation" if holes else "capacity", int(failed["requested"])
    return [Finding("oom", message, [trace.rank], totals.peak_at, cause, size, owner, device, details, notes)]
