"""Text for a terminal: notices on stderr, aligned tables, and names made safe to print."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Sequence


def say(message: str) -> None:
    """Print a notice on stderr. It is not a warning, because the job's filters could turn that into an exception."""
    with contextlib.suppress(OSError, ValueError, AttributeError):  # At exit, stderr may be closed or gone.
        print(f"gpuviz: {message}", file=sys.stderr, flush=True)


def printable(text: object) -> str:
    """Escape control characters, so that a name from a user or a file cannot send commands to the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found.group())[1:-1], str(text))


def table(rows: Sequence[Sequence[object]], align: str) -> list[str]:
    """Lay rows out in columns. `align` has one character for each column: `<` for left and `>` for right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths, strict=True)).rstrip()
        for row in cells
    ]
