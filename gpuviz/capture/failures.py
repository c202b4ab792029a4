"""Notices an out-of-memory error that the program did not survive, and prints the verdict on it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable
from pathlib import Path

from ..analysis.memory.verdicts import memory_findings
from ..analysis.text import finding_lines
from ..errors import say
from ..session.run import Run
from . import clock, ranges
from .cells import current_shell

exit_status: object = None  # known only under `gpuviz run`
_told_up_to = 0


def is_out_of_memory(error: BaseException | None) -> bool:
    """Also where a library has wrapped it in an error of its own."""
    for _ in range(20):
        if error is None:
            break
        if type(error).__name__ == "OutOfMemoryError":
            return True
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return False


def uncaught_error() -> BaseException | None:
    """At exit. In an interactive shell the last error was survived."""
    return None if current_shell() or hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def note_fatal() -> None:
    ranges.post(["fatal", clock.now(), True])


def tell(files: Iterable[Path]) -> None:
    """Once for each refusal, however many recordings saw it. The files must have been flushed."""
    global _told_up_to
    for file in files:
        with contextlib.suppress(Exception):  # the job's own error matters more than ours
            found = memory_findings(Run.open(file))
            fatal = [each for each in found if each.kind == "oom" and not each.details["survived"]]
            if fatal and (latest := max(fatal, key=lambda finding: finding.time)).time > _told_up_to:
                _told_up_to = latest.time
                told = [latest, *(finding for finding in found if finding.kind == "leak")]
                say("\n".join(line for finding in told for line in finding_lines(finding.as_data())))
