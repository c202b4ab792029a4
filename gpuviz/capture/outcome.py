"""Tells how the watched code ended, and whether that was with an out-of-memory error."""

from __future__ import annotations

import sys
import traceback
from typing import NamedTuple

from gpuviz.units import shortened

from .ipython_internals import current_shell

LONGEST_ERROR = 500
exit_status: BaseException | None = None  # The job's failing sys.exit(). It is known only under `gpuviz run`.


class Ending(NamedTuple):
    succeeded: bool = False
    error: str | None = None  # The last line of the traceback, such as "ValueError: bad sample".


def ending_with(error: BaseException | None) -> Ending:
    """How code ended, given the exception that left it."""
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return Ending(succeeded=True)
    if isinstance(error, SystemExit):  # Launchers catch a worker's error, and then call sys.exit(1).
        error = error.__context__ or error
    lines = (line for line in traceback.format_exception_only(error) if not line.startswith(" "))
    return Ending(error=shortened(next(lines, type(error).__name__).strip().partition("\n")[0], LONGEST_ERROR))


def out_of_memory_in(error: BaseException | None) -> BaseException | None:
    """torch's OutOfMemoryError, if this is one or a library raised it because of one."""
    for _ in range(20):
        if error is None:
            break
        if type(error).__name__ == "OutOfMemoryError":
            return error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return None


def is_out_of_memory(error: BaseException | None) -> bool:
    return out_of_memory_in(error) is not None


def uncaught_error() -> BaseException | None:
    """The error that is ending the process, for use at exit. An interactive shell survives its errors."""
    return None if current_shell() or hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def process_ending() -> Ending:
    return ending_with(uncaught_error() or exit_status)
