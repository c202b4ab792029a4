"""Prints the summary of a job that `gpuviz run` started, without holding up its exit for long."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from pathlib import Path

from gpuviz.analysis.report.summary import summary_lines
from gpuviz.diagnostics import boundary
from gpuviz.recording.time_limit import OutOfTime, time_limit
from gpuviz.session.run import Run
from gpuviz.terminal import say

LONGEST_S = 1.5


def print_summary(read: Callable[[], Run], kept_at: Path | str | None) -> None:
    """`kept_at` is None for a recording that was given no path. That is removed, unless it shows a problem."""
    lines: list[str] = []
    try:
        with boundary("the summary could not be made"), time_limit(LONGEST_S):
            for line in summary_lines(read()):
                lines.append(line.strip())
    except OutOfTime:
        lines.append("There was no time to look for problems here; `gpuviz report` lists them.")
    if lines:
        how_to_open = [f"See it with: gpuviz view {shlex.quote(str(kept_at))}"] if kept_at else []
        say(lines[0], *(f"  {line}" for line in [*lines[1:], *how_to_open]))
