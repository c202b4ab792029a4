"""Prints the finding about an out-of-memory error that the job did not catch, right after its traceback."""

from __future__ import annotations

from pathlib import Path

from gpuviz.analysis.memory.findings import memory_findings
from gpuviz.analysis.report.text import finding_lines
from gpuviz.diagnostics import boundary
from gpuviz.session.run import Run
from gpuviz.terminal import say

_told_up_to = 0


def explain_latest_oom(file: Path) -> None:
    """Each OOM is explained once, however many recordings saw it. The file must have been flushed."""
    global _told_up_to
    with boundary("the out-of-memory error could not be explained"):
        found = memory_findings(Run.open(file))
        fatal = [each for each in found if each.kind == "oom" and not each.details["survived"]]
        if fatal and (latest := max(fatal, key=lambda finding: finding.time)).time > _told_up_to:
            _told_up_to = latest.time
            told = [latest, *(finding for finding in found if finding.kind == "leak")]
            say(*(line for finding in told for line in finding_lines(finding.as_data())))
