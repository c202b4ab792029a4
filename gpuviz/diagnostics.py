"""The log, and the one boundary at which gpuviz's own failures are stopped before they reach the job.

A failure's traceback is saved to a file, and the user's one-line notice names that file. With GPUVIZ_DEBUG=1,
everything that is logged also goes to stderr.
"""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from .errors import GpuvizError, first_line
from .paths import logs_folder
from .terminal import printable, say

MAX_LOG_BYTES = 1 << 20
MAX_LOG_FILES = 20


class _Handler(logging.Handler):
    """Appends warnings and errors to this process's log file, which is created by the first of them.

    The file is opened for each record, so that the job never loses a descriptor to it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s [%(threadName)s] %(module)s: %(message)s"))
        self._started = time.strftime("%Y%m%d-%H%M%S")

    def emit(self, record: logging.LogRecord) -> None:
        text = "\n".join(map(printable, self.format(record).splitlines()))
        if os.environ.get("GPUVIZ_DEBUG", "0") not in ("", "0"):
            say(*text.split("\n"))
        if record.levelno >= logging.WARNING:
            with contextlib.suppress(OSError, GpuvizError):  # The disk may be the very thing that failed.
                record.saved_to = self._append(text)

    def _append(self, text: str) -> Path:
        file = logs_folder() / f"{self._started}-{os.uname().nodename}-{os.getpid()}.log"
        if not file.exists():
            file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            for old in sorted(file.parent.glob("[0-9]*.log"))[: 1 - MAX_LOG_FILES]:
                old.unlink(missing_ok=True)
            file.touch(0o600)
        with file.open("w" if file.stat().st_size > MAX_LOG_BYTES else "a", encoding="utf-8") as stream:
            print(text, file=stream)
        return file


log = logging.getLogger("gpuviz")
log.setLevel(logging.DEBUG)
log.propagate = False  # The job's own log handlers should not receive our records.
log.addHandler(_Handler())


def _log_traceback(level: int, message: str, error: BaseException) -> Path | None:
    """Returns the file that the traceback was saved to, if it was."""
    record = log.makeRecord(log.name, level, __file__, 0, message, (), (type(error), error, error.__traceback__))
    log.callHandlers(record)  # Directly, since a job's logging set-up often disables every existing logger.
    return getattr(record, "saved_to", None)


def explain(error: BaseException) -> str:
    """Log an error, and return its cause as one line. For an unexpected error, that says where the traceback is."""
    if isinstance(error, GpuvizError):
        _log_traceback(logging.DEBUG, str(error), error)
        return str(error)
    cause = (error.strerror if isinstance(error, OSError) else None) or f"{type(error).__name__}: {first_line(error)}"
    file = _log_traceback(logging.ERROR, cause, error)
    where = f"traceback in {file}" if file else "GPUVIZ_DEBUG=1 shows the traceback"
    return printable(f"{cause} ({where})")


@contextlib.contextmanager
def boundary(consequence: str | Callable[[str], object]) -> Iterator[None]:
    """Stop any error raised inside, log it, and tell the user.

    `consequence` says what is lost, as in "collectives are not recorded". It may instead be a function, which is
    called with the error's cause and must tell the user itself.
    """
    try:
        yield
    except Exception as error:
        if isinstance(consequence, str):
            say(f"{consequence}: {explain(error)}")
        else:
            consequence(explain(error))


@contextlib.contextmanager
def optional(what: str) -> Iterator[None]:
    """The boundary for a step that often fails for ordinary reasons. The error is logged, with no notice."""
    try:
        yield
    except Exception:
        log.debug("%s failed", what, exc_info=sys.exc_info(), stacklevel=3)
