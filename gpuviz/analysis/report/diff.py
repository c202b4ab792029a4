"""Finds the lines and modules that account for the change in peak memory between two runs."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpuviz.analysis.attribution.by_owner import OwnerTotal, by_owner
from gpuviz.analysis.attribution.owners import Author, Line, owners_of
from gpuviz.analysis.attribution.shapes import main_tensor
from gpuviz.analysis.blocks.lifetimes import live_at
from gpuviz.analysis.selection import highest_device
from gpuviz.core import select
from gpuviz.core.array_types import Blocks
from gpuviz.errors import GpuvizError
from gpuviz.session.run import Run
from gpuviz.session.trace import Trace
from gpuviz.terminal import table
from gpuviz.units import format_size, format_sizes

from .edits import Edits

_INT, _TEXT = pa.int64(), pa.string()
SCHEMA = pa.schema(
    {"owner": _TEXT, "file": _TEXT, "line": _INT, "function": _TEXT, "module": _TEXT, "phase": _TEXT, "code": _TEXT}
    | {"a": _INT, "b": _INT, "change": _INT, "tensor_a": _TEXT, "tensor_b": _TEXT}
)
MOST_SHOWN = 20


class Peak(NamedTuple):
    trace: Trace
    blocks: Blocks

    @property
    def totals(self) -> list[OwnerTotal]:
        return by_owner(owners_of(self.trace), self.blocks)

    def tensor(self, totals: list[OwnerTotal]) -> str | None:
        theirs = np.isin(self.blocks["owner"], [total.number for total in totals])
        return main_tensor(self.trace, select(self.blocks, theirs)) or None


def owners_at_peak(run: Run) -> Peak:
    trace, device = highest_device(run)
    if (blocks := live_at(trace, device, trace.totals(device).peak_at)) is None:
        raise GpuvizError(f"{run.path}: the detail at the peak was trimmed to keep within max_disk, or is damaged")
    return Peak(trace, blocks)


def _file_name(line: Line) -> str:
    """The user's own files count as one, since a script may be renamed and a cell gets a new number each time."""
    return "" if line.author is Author.USER else line.file.replace("\\", "/").rpartition("/")[2]


def _by_text(line: Line) -> object:
    return _file_name(line), line.function, line.text or line.line


def _by_text_without_numbers(line: Line) -> object:
    return _file_name(line), line.function, re.sub(r"\b\d[\d_.e]*", "0", line.text) if line.text else line.line


def _by_assigned_name(line: Line) -> object:
    assigned = re.match(r"([\w.,\s]+)=[^=]", line.text or "")
    return _file_name(line), line.function, assigned[1].strip() if assigned else line.line


def _by_position(line: Line) -> object:
    return _file_name(line), line.function, line.line


# The ways to tell that two runs' lines are the same, surest first. Each is tried on what the others left unmatched.
_IDENTITIES = (_by_text, _by_text_without_numbers, _by_assigned_name, _by_position)


def _grouped(totals: list[OwnerTotal], identity: Callable[[Line], object]) -> dict[object, list[OwnerTotal]]:
    groups: dict[object, list[OwnerTotal]] = {}
    for total in totals:
        owner = total.owner
        lines = (line and identity(line) for line in (owner.site, owner.inner))
        groups.setdefault((*lines, owner.folded_module, owner.phase), []).append(total)
    return groups


def _matched(before: list[OwnerTotal], after: list[OwnerTotal]) -> Iterator[tuple[list[OwnerTotal], list[OwnerTotal]]]:
    """Each group of owners in one run with its counterpart in the other, which is empty if there is none."""
    edits = Edits(before, after)

    def once_edited(identity: Callable[[Line], object]) -> Callable[[Line], object]:
        return lambda line: identity(edits.applied_to(line))

    for identity in _IDENTITIES:
        old, new = _grouped(before, once_edited(identity)), _grouped(after, identity)
        yield from ((old.pop(key), new.pop(key)) for key in list(old) if key in new)
        before, after = ([total for group in side.values() for total in group] for side in (old, new))
    yield from ((group, []) for group in _grouped(before, _by_text).values())
    yield from (([], group) for group in _grouped(after, _by_text).values())


def diff(before: Peak, after: Peak) -> pa.Table:
    rows = []
    for old, new in _matched(before.totals, after.totals):
        owner, (a, b) = (new or old)[0].owner, (sum(total.bytes for total in side) for side in (old, new))
        where = (owner.site.file, owner.site.line, owner.site.function) if owner.site else (None, None, None)
        values = owner.place, *where, owner.folded_module, owner.phase, owner.code or None, a, b, b - a
        rows.append(dict(zip(SCHEMA.names, (*values, before.tensor(old), after.tensor(new)), strict=True)))
    return pa.Table.from_pylist(sorted(rows, key=lambda row: (-abs(row["change"]), -row["b"])), SCHEMA)


def signed(size: int) -> str:
    return ("+" if size > 0 else "-" if size else "") + format_size(abs(size))


def change_of_shape(row: dict[str, Any]) -> str:
    a, b = row["tensor_a"], row["tensor_b"]
    return f"{a} → {b}" if a and b and a != b else b or a or ""


def headline(rows: list[dict[str, Any]]) -> str:
    a, b = (sum(row[side] for row in rows) for side in "ab")
    in_a, in_b = format_sizes(a, b)
    return f"Peak allocated: {in_a} in A, {in_b} in B ({signed(b - a)})"


def render(changes: pa.Table) -> str:
    rows = changes.to_pylist()
    changed = [row for row in rows if row["change"]]
    cells = [
        (
            signed(r["change"]),
            *format_sizes(r["a"], r["b"]),
            r["owner"],
            r["module"] or "",
            r["phase"] or "",
            change_of_shape(r),
            (r["code"] or "")[:60],
        )
        for r in changed[:MOST_SHOWN]
    ]
    if rest := changed[MOST_SHOWN:]:
        cells.append((signed(sum(r["change"] for r in rest)), "", "", f"{len(rest):,} smaller changes", "", "", "", ""))
    body = (
        table([("change", "A", "B", "owner", "module", "phase", "tensor", "code"), *cells], ">>><<<<<")
        if cells
        else ["No owner changed."]
    )
    return "\n".join([headline(rows), "", *body])
