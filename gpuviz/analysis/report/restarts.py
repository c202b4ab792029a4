"""Describes the other things in a run's folder: earlier attempts of its job, and unrelated jobs."""

from __future__ import annotations

import functools
import time
from pathlib import Path
from typing import Any

from gpuviz.analysis.finding import KINDS
from gpuviz.analysis.findings import findings
from gpuviz.session.jobs import attempt_of
from gpuviz.session.run import Run
from gpuviz.session.trace import Trace
from gpuviz.units import SECOND, counted, format_ranks

MOST_ATTEMPTS = 5


def run_of_job(path: Path, traces: list[Trace]) -> Run:
    for trace in traces:
        trace.refresh()
    return Run.of(path, traces)


def _describe(path: Path, traces: list[Trace], subject: str) -> dict[str, Any]:
    attempt = run_of_job(path, traces)
    failures = [finding for finding in findings(attempt) if finding.seriousness <= KINDS.index("hang")]
    killed = [trace.rank for trace in attempt.traces if not trace.finished]
    ending = f"was cut short on {format_ranks(killed)}." if killed else "ran to its end."
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(attempt.start / SECOND))
    return {
        "attempt": attempt_of(attempt.traces),
        "start": attempt.start,
        "end": attempt.end,
        "failed": bool(failures or killed),
        "findings": [finding.as_data() for finding in failures],
        "files": [trace.name for trace in attempt.traces],
        "message": f"{subject} ({when}, {counted(attempt.rank_count, 'rank')}) "
        + (f"failed. {failures[0].message}" if failures else ending),
    }


def earlier_attempts(run: Run) -> list[dict[str, Any]]:
    """The report's entries for the latest few attempts, each analysed on its own, and only once."""
    return [
        run.cache.keep(("attempt", *traces), functools.partial(_describe, run.path, traces, "An earlier attempt"))
        for traces in run.earlier_attempts[-MOST_ATTEMPTS:]
    ]


def other_jobs(run: Run) -> list[dict[str, Any]]:
    """The same entries for the latest few unrelated jobs."""
    describe = functools.partial(_describe, run.path, subject="Another job in this folder")
    return [
        run.cache.keep(("job", *job.traces), functools.partial(describe, job.traces))
        for job in run.other_jobs[-MOST_ATTEMPTS:]
    ]
