"""Prints the summary of a job that `gpuviz run` started, without holding up its exit for long."""

from __future__ import annotations

import contextlib
import shlex
import signal
from collections.abc import Callable, Iterator
from pathlib import Path

from gpuviz.analysis.summary import summary_lines
from gpuviz.diagnostics import boundary
from gpuviz.session.run import Run
from gpuviz.terminal import say

LONGEST_S = 1.5


class _OutOfTime(BaseException):
    """It is no Exception, so that no error boundary stops it."""


@contextlib.contextmanager
def _time_limit() -> Iterator[None]:
    """This uses a signal, since no thread can be started while Python exits."""

    def expire(number: int, frame: object) -> None:
        raise _OutOfTime

    previous = signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, LONGEST_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous or signal.SIG_DFL)


def print_summary(read: Callable[[], Run], kept_at: Path | str | None) -> None:
    """`kept_at` is None for a recording that was given no path. That is removed, unless something went wrong."""
    lines: list[str] = []
    try:
        with boundary("the summary could not be made"), _time_limit():
            for line in summary_lines(read()):
                lines.append(line.strip())
    except _OutOfTime:
        lines.append("There was no time to look for problems; the report does.")
    if lines:
        how_to_open = [f"See it with: gpuviz view {shlex.quote(str(kept_at))}"] if kept_at else []
        say(lines[0], *(f"  {line}" for line in [*lines[1:], *how_to_open]))
