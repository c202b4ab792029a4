"""A shell keeps the last error's traceback, and with it every tensor that the failed step had made."""

from __future__ import annotations

import contextlib
import gc
import sys
import traceback

from gpuviz.capture.referrers.holders import LAST_ERROR


def clear_frames(error: object) -> None:
    """Delete the local variables in the tracebacks of this error and its causes. The tracebacks can still be shown."""
    waiting, seen = [error], set()
    while waiting:
        if isinstance(each := waiting.pop(), BaseException) and id(each) not in seen:
            seen.add(id(each))
            waiting += [each.__cause__, each.__context__]
            for frame, _ in traceback.walk_tb(each.__traceback__):
                with contextlib.suppress(RuntimeError):  # It is still running.
                    frame.clear()
                    _ = frame.f_locals  # Before Python 3.13 this is a copy, which reading brings up to date.


def drop_variables() -> None:
    for error in (sys.exception(), *(getattr(sys, name, None) for name in LAST_ERROR)):
        clear_frames(error)
    gc.collect()
