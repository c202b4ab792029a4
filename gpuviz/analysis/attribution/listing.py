"""The user's cells and files, as far as a recording holds them, and the owners whose stacks pass through each line.

No file is read. One on this disk may have changed since the run, and a recording from elsewhere could name any file.
"""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuviz.session.tables.notes import Notes
from gpuviz.session.trace import Trace
from gpuviz.terminal import as_unicode

from .owners import Author, Line, owners_of

MOST_LINES, LONGEST_LINE = 1000, 300  # A longer source shows only the lines that allocate.
_CELL = re.compile(r"cell \[(\d{1,18})\]")


class CodeLine(NamedTuple):
    number: int
    text: str
    key: int | None = None  # Its index in `Listing.owners`, if a stack passes through it.
    called: int | None = None  # Its line number in those stacks, which does not count a cell magic's line.


@dataclass
class Source:
    file: str  # As in `Line`.
    lines: list[CodeLine]
    is_cell: bool
    was_edited: bool  # Whether the file was saved after the recording began, so that it may not be what ran.

    @property
    def name(self) -> str:
        return self.file.replace("\\", "/").rpartition("/")[2]


@dataclass
class Listing:
    sources: list[Source] = field(default_factory=list)
    owners: list[list[int]] = field(default_factory=list)  # For each key.
    keys: dict[int, list[int]] = field(default_factory=dict)  # For each owner, with its innermost line first.


def _shown(text: str) -> str:
    return as_unicode(text).rstrip().expandtabs(4)[:LONGEST_LINE]


def _cell_text(notes: Notes, file: str) -> dict[int, str] | None:
    if not (found := _CELL.fullmatch(file)):
        return None
    cell = notes.cells.get(int(found[1]))
    return dict(enumerate(map(_shown, cell.source.rstrip().split("\n")), 1)) if cell else {}


def _excerpts(trace: Trace) -> tuple[dict[str, dict[int, str]], set[str]]:
    """Each file's text by line, and the files that were edited."""
    texts, edited = defaultdict[str, dict[int, str]](dict), set()
    for row in trace.notes.excerpts.values():
        file = as_unicode(trace.notes.frame(row.frame).file)
        texts[file] |= {int(number): _shown(str(text)) for number, text in row.lines}
        if row.saved_at and row.saved_at > trace.start:
            edited.add(file)
    return texts, edited


def _in_a_cell(line: Line, key: int, text: dict[int, str]) -> CodeLine:
    """IPython rewrites a line that has a magic, so the cell's own text is shown."""
    wanted = _shown(line.text or "")
    is_below = text.get(line.line, "").strip() != wanted and text.get(line.line + 1, "").strip() == wanted
    number = line.line + is_below
    return CodeLine(number, text.get(number) or wanted, key, line.line)


def _in_a_file(line: Line, key: int, text: dict[int, str]) -> CodeLine:
    """Merge a stack's text, which has strings but no indentation, with an excerpt's, which has the reverse."""
    indented = text.get(line.line, "")
    return CodeLine(
        line.line, indented[: len(indented) - len(indented.lstrip())] + _shown(line.text or ""), key, line.line
    )


def _listing(trace: Trace) -> Listing:
    owners, listing, keys = owners_of(trace), Listing(), dict[tuple[str, int, str], int]()
    by_file = defaultdict[str, dict[int, Line]](dict)
    for number in trace.notes.owners:
        lines = [line for line in reversed(owners[number].stack) if line.author is Author.USER and line.text]
        own = {keys.setdefault((line.file, line.line, line.text or ""), len(keys)): line for line in lines}
        listing.keys[number] = list(own)
        listing.owners += [[] for _ in range(len(keys) - len(listing.owners))]
        for key, line in own.items():
            listing.owners[key].append(number)
            by_file[line.file][key] = line
    excerpts, edited = _excerpts(trace)
    for file, found in by_file.items():
        cell = _cell_text(trace.notes, file)
        text, place = (excerpts[file], _in_a_file) if cell is None else (cell, _in_a_cell)
        placed = [place(line, key, text) for key, line in found.items()]
        others = text.keys() - {line.number for line in placed} if len(text) <= MOST_LINES else ()
        placed += [CodeLine(number, text[number]) for number in others]
        placed.sort(key=lambda line: line.number)
        listing.sources.append(Source(file, placed, cell is not None, file in edited))
    return listing


def listing_of(trace: Trace) -> Listing:
    notes = trace.notes
    known = notes.renames, [len(table) for table in (notes.owners, notes.source, notes.excerpts, notes.cells)]
    return trace.cache.keep(Listing, lambda: _listing(trace), given=known)
