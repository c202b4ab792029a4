"""How gpuviz tells the user that something went wrong."""

import contextlib
import sys


class GpuvizError(Exception):
    """Bad input or an unusable file. The message is one line that names the cause."""


class Unwritable(GpuvizError):
    """The disk is at fault, not what the user asked for."""


def say(message: str) -> None:
    """Print a notice. Not a warning, which the job's own filters could turn into an exception."""
    with contextlib.suppress(Exception):  # stderr may be closed or gone at exit
        print(f"gpuviz: {message}", file=sys.stderr, flush=True)
