"""Finds the collective that a finding is about, and a span of time in which it can be seen."""

from __future__ import annotations

import numpy as np

from gpuviz.analysis.finding import Finding
from gpuviz.analysis.ranks import lanes
from gpuviz.analysis.ranks.calls.clocks import run_start
from gpuviz.analysis.ranks.calls.matching import matched_calls
from gpuviz.analysis.ranks.hangs.waits import open_waits
from gpuviz.session.run import Run

from .focus import Call

_CALLS_AROUND = 6


def ranks_in(run: Run, finding: Finding) -> list[int]:
    """The recorded ranks that a finding involves, most central first."""
    involved = finding.details.get("rank"), *finding.ranks, *finding.details.get("waiting", [])
    known = {trace.rank for trace in run.traces}
    return [rank for rank in involved if rank is not None and rank in known]


def call_of(run: Run, finding: Finding) -> Call | None:
    if "sequence" not in finding.details or not (ranks := ranks_in(run, finding)):
        return None
    return Call(finding.details.get("inside", ranks)[0], finding.details["group"], finding.details["sequence"])


def span_around(run: Run, call: Call, finding: Finding) -> tuple[int, int] | None:
    """The call with a few before and after it, on the run's clock. None if the whole recording shows it well enough."""
    matched = matched_calls(run)
    group = next((each for each in matched.groups if each.name == call.group and call.rank in each.calls), None)
    if group is None:
        return None
    lane = lanes.lane(matched, call.rank, group, 0, 2**62)
    near = np.array(lane.only(~lane.is_message & (abs(lane.calls["sequence"] - call.sequence) <= _CALLS_AROUND)).edges)
    if not near.size:
        return None
    start, end = min(int(near.min()), finding.time - finding.details.get("late_ns", 0)), int(near.max())
    if finding.kind == "hang" and (waits := open_waits(matched)):  # Each rank's wait is shown from its start.
        since, end = min(wait.since for wait in waits), max(end, *(wait.until for wait in waits))
        start = min(start, since - (end - since) // 4)
    return None if 4 * (end - start) > run.end - run_start(run) else (start, max(end, finding.time) + 1)
