"""Gathers every finding of a run."""

from __future__ import annotations

import math

from gpuviz.analysis.ranks.calls.matching import CALL_TABLES, UNTIL_THE_NEXT_CALL
from gpuviz.errors import GpuvizError
from gpuviz.session.run import Run
from gpuviz.session.tables.versions import Table
from gpuviz.units import SECOND

from .finding import Finding
from .memory.findings import memory_findings
from .ranks.calls.matching import matched_calls
from .ranks.hangs.findings import DEFAULT_HANG_AFTER, hangs
from .ranks.hangs.mismatches import mismatches
from .ranks.stragglers.findings import stalls, stragglers
from .ranks.stragglers.imbalance import imbalances
from .timing.findings import slow_steps
from .timing.late_part import with_late_part
from .timing.steps import has_spilled


def between_ranks(run: Run, hang_after: float = DEFAULT_HANG_AFTER) -> list[Finding]:
    """The findings about collectives. A wait of `hang_after` seconds counts as a hang."""
    if not (math.isfinite(hang_after) and hang_after > 0):
        raise GpuvizError(f"hang_after must be a positive number of seconds, not {hang_after}")
    matched, patience = matched_calls(run), round(min(hang_after, 1e9) * SECOND)
    # Only hangs depend on the time that has passed.
    reads = CALL_TABLES | Table.NAMES
    disagreements = matched.cache.get(mismatches, lambda: mismatches(matched), reads=reads)
    delays = matched.cache.get(
        stragglers,
        lambda: stragglers(matched, patience) + stalls(matched, patience),
        reads=reads,
        given=patience,
        lag=UNTIL_THE_NEXT_CALL,
    )
    return disagreements + hangs(matched, patience, disagreements) + ([] if has_spilled(run) else delays)


def uneven_work(run: Run) -> list[Finding]:
    return [] if has_spilled(run) else imbalances(matched_calls(run))


def findings(run: Run, hang_after: float = DEFAULT_HANG_AFTER) -> list[Finding]:
    """All findings, most serious first."""
    found, uneven = between_ranks(run, hang_after), uneven_work(run)
    found = [with_late_part(run, each, uneven) if each.kind == "straggler" else each for each in found] + uneven
    if not any(each.kind == "straggler" for each in found):  # A straggler is the reason that the step is slow.
        found += [hint for hint in slow_steps(run) if not (uneven and hint.cause == "communication")]
    return sorted(found + memory_findings(run), key=lambda finding: finding.seriousness)
