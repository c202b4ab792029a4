"""Every finding of a run."""

from __future__ import annotations

import math

from ..errors import GpuvizError
from ..session.run import Run
from ..units import SECOND
from .finding import Finding
from .memory.verdicts import memory_findings
from .ranks.hangs import DEFAULT_HANG_AFTER, hangs
from .ranks.meetings import meetings_of
from .ranks.mismatches import mismatches
from .ranks.stragglers import stalls, stragglers


def between_ranks(run: Run, hang_after: float = DEFAULT_HANG_AFTER) -> list[Finding]:
    if not (math.isfinite(hang_after) and hang_after > 0):
        raise GpuvizError(f"hang_after must be a positive number of seconds, not {hang_after}")
    meetings, patience = meetings_of(run), round(min(hang_after, 1e9) * SECOND)
    key = "settled findings", patience
    if key not in meetings.derived:
        meetings.derived[key] = mismatches(meetings), stragglers(meetings, patience) + stalls(meetings, patience)
    disagreements, delays = meetings.derived[key]
    return disagreements + hangs(meetings, patience, disagreements) + delays


def findings(run: Run, hang_after: float = DEFAULT_HANG_AFTER) -> list[Finding]:
    """Most serious first."""
    return sorted(between_ranks(run, hang_after) + memory_findings(run), key=lambda finding: finding.seriousness)
