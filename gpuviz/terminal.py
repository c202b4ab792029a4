"""Text for a terminal: notices on stderr, aligned tables, and names made safe to print."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Sequence

# Control characters, the characters that reorder text or break lines, and bytes that were not UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def say(message: str, *more_lines: str) -> None:
    """Print a notice on stderr. It is not a warning, because the job's filters could turn that into an exception."""
    with contextlib.suppress(OSError, ValueError, AttributeError):  # At exit, stderr may be closed or gone.
        sys.stderr.write("".join(f"{printable(line)}\n" for line in (f"gpuviz: {message}", *more_lines)))
        sys.stderr.flush()


def printable(text: object) -> str:
    """Escape whatever would let a name from a user or a file send commands to the terminal, or disguise itself."""
    return _UNPRINTABLE.sub(lambda found: ascii(found.group())[1:-1], str(text))


def without_urls(text: str) -> str:
    """Cut each URL down to its scheme. A URL that has not been checked may hold a secret, even one with spaces."""
    return re.sub(r"://(.*@)?[^\s)]*(\)\S+)*", "://...", text, flags=re.DOTALL)


def as_unicode(text: str) -> str:
    """Escape the bytes of a name that was not UTF-8. Python keeps those as surrogates, which Arrow rejects."""
    return text.encode(errors="backslashreplace").decode()


def table(rows: Sequence[Sequence[object]], align: str) -> list[str]:
    """Lay rows out in columns. `align` has one character for each column: `<` for left and `>` for right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths, strict=True)).rstrip()
        for row in cells
    ]
