"""The errors that gpuviz raises on purpose."""

from .terminal import printable


class GpuvizError(Exception):
    """Bad input or an unusable file. The message is one line that names the cause."""

    def __init__(self, message: object = "") -> None:
        super().__init__(printable(message))  # It often holds a name from a file, and ends up in a terminal.


class Unwritable(GpuvizError):
    """A recording cannot be written because of the disk or its permissions, not because of a bad argument."""


def first_line(error: object) -> str:
    """Libraries often follow their message with a C++ backtrace, which does not belong in a one-line notice."""
    return str(error).partition("\n")[0]
