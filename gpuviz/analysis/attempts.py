"""How a folder's earlier attempts ended."""

from __future__ import annotations

import time
from typing import Any

from ..session.run import Run
from ..units import SECOND, counted, format_ranks
from .finding import KINDS
from .findings import findings

MOST_ATTEMPTS = 5


def _describe(attempt: Run) -> dict[str, Any]:
    failures = [finding for finding in findings(attempt) if finding.seriousness <= KINDS.index("hang")]
    killed = [trace.rank for trace in attempt.traces if not trace.finished]
    ending = f"was cut short on {format_ranks(killed)}." if killed else "ran to its end."
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(attempt.start / SECOND))
    return {
        "attempt": attempt.traces[0].header["attempt"],
        "start": attempt.start,
        "end": attempt.end,
        "failed": bool(failures or killed),
        "findings": [finding.as_data() for finding in failures],
        "files": [str(trace.path) for trace in attempt.traces],
        "message": f"An earlier attempt ({when}, {counted(len(attempt.traces), 'rank')}) "
        + (f"failed. {failures[0].message}" if failures else ending),
    }


def earlier_attempts(run: Run) -> list[dict[str, Any]]:
    """The latest few, each analysed alone."""
    described = []
    for traces in run.earlier_attempts[-MOST_ATTEMPTS:]:
        if (key := ("attempt", *traces)) not in run.derived:
            for trace in traces:
                trace.refresh()
            run.derived[key] = _describe(Run.of(run.path, traces))
        described.append(run.derived[key])
    return described
