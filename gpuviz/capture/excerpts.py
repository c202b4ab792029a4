"""Reads the code around the user's lines, so that the Code tab never needs a file that may have changed since.

A script can hold a password anywhere. So only nearby lines are kept, and without their strings and comments.
"""

from __future__ import annotations

import contextlib
import linecache
import re
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path

from gpuviz.paths import PACKAGE
from gpuviz.session.tables.rows import ExcerptRow, FrameRow

LINES_AROUND, LONGEST_LINE = 5, 300
LARGEST_FILE = 1 << 20  # In characters. Blanking a larger one would hold up the job.
_NOT_THE_USERS = re.compile(r"^<|/(site|dist)-packages/|/torchinductor_|/\w\w/c[a-z2-7]{50,52}\.py$")
# A string that is never closed runs to the end of its line or of the file, so that none of it is taken for code.
_COMMENT_OR_STRING = re.compile(
    r"""#[^\n]*|('''|\"\"\")(?:\\.|.)*?(?:\1|\Z)|(['"])(?:\\.|[^\n])*?(?:\2|$)""", re.S | re.M
)


def _blanked(found: re.Match[str]) -> str:
    quote = found[1] or found[2]
    return f"{quote}…{quote}" + "\n" * found[0].count("\n") if quote else "# …"


def _indent(text: str) -> int:
    return len(text) - len(text.lstrip())


@dataclass
class _File:
    original: list[str]  # linecache makes a new list when the file changes.
    lines: list[str]
    saved_at: int | None = None
    noted: set[int] = field(default_factory=set)

    def around(self, line: int) -> set[int]:
        """The numbers of the nearby lines, and of those that open the blocks which this line is in."""
        found = set(range(max(line - LINES_AROUND, 1), min(line + LINES_AROUND, len(self.lines)) + 1))
        depth = _indent(self.lines[line - 1])
        for number in range(line - 1, 0, -1):
            if not depth:
                break
            if (text := self.lines[number - 1]).lstrip()[:1].isalpha() and _indent(text) < depth:
                depth = _indent(text)
                found.add(number)
        return found


class Excerpts:
    def __init__(self) -> None:
        self._files: dict[str, _File] = {}
        self._folders = f"{sysconfig.get_paths()['stdlib']}/", f"{PACKAGE}/"

    def around(self, frames: list[FrameRow]) -> list[ExcerptRow]:
        """Each line of a file is noted once, unless the file changes."""
        rows = []
        for frame in frames:
            if (file := self._read(frame.file)) and 0 < frame.line <= len(file.lines):
                numbers = sorted(file.around(frame.line) - file.noted)
                file.noted.update(numbers)
                lines = [(number, file.lines[number - 1].rstrip()[:LONGEST_LINE]) for number in numbers]
                rows += [ExcerptRow(frame.number, file.saved_at, lines)] if lines else []
        return rows

    def _read(self, path: str) -> _File | None:
        if path.startswith(self._folders) or _NOT_THE_USERS.search(path):
            return None
        if not (original := linecache.getlines(path)):
            return None
        if path not in self._files or self._files[path].original is not original:
            text = "".join(original)
            lines = _COMMENT_OR_STRING.sub(_blanked, text).split("\n") if len(text) <= LARGEST_FILE else []
            self._files[path] = _File(original, lines[: len(original)])
            with contextlib.suppress(OSError):
                self._files[path].saved_at = Path(path).stat().st_mtime_ns
        return self._files[path]
