"""Tells how the watched code ended, and whether that was with an out-of-memory error."""

from __future__ import annotations

import sys

from .ipython_internals import current_shell

exit_status: object = None  # The argument of sys.exit(). It is known only under `gpuviz run`.


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether this is torch's OutOfMemoryError, or an error that a library raised because of one."""
    for _ in range(20):
        if error is None:
            break
        if type(error).__name__ == "OutOfMemoryError":
            return True
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return False


def uncaught_error() -> BaseException | None:
    """The error that is ending the process, for use at exit. An interactive shell survives its errors."""
    return None if current_shell() or hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def process_failed() -> bool:
    return bool(uncaught_error() or exit_status)
