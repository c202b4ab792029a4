"""Finds the lines and modules that account for the change in peak memory between two runs."""

from __future__ import annotations

from typing import Any

import pyarrow as pa

from gpuviz.errors import GpuvizError
from gpuviz.session.run import Run
from gpuviz.terminal import table
from gpuviz.units import format_size

from .blocks import live_at
from .by_owner import OwnerTotal, by_owner
from .owners import Line, Owner, owners_of
from .selection import highest_device

_INT, _TEXT = pa.int64(), pa.string()
SCHEMA = pa.schema(
    {"owner": _TEXT, "file": _TEXT, "line": _INT, "function": _TEXT, "module": _TEXT, "phase": _TEXT, "code": _TEXT}
    | {"a": _INT, "b": _INT, "change": _INT}
)
MOST_SHOWN = 20


def owners_at_peak(run: Run) -> list[OwnerTotal]:
    trace, device = highest_device(run)
    if (blocks := live_at(trace, device, trace.totals(device).peak_at)) is None:
        raise GpuvizError(f"{run.path}: the detail at the peak was trimmed to keep within max_disk, or is damaged")
    return by_owner(owners_of(trace), blocks)


def _identity(line: Line | None, by_text: bool) -> object:
    """The key by which two runs' lines are matched. Source text is best, since edits and reruns change numbers."""
    if line is None:
        return None
    file = "cell" if by_text and line.file.startswith("cell [") else line.file.replace("\\", "/").rpartition("/")[2]
    return file, line.function, (by_text and line.text) or line.line


def diff(before: list[OwnerTotal], after: list[OwnerTotal]) -> pa.Table:
    by_text = all(any(total.owner.code for total in side) for side in (before, after))
    owners: dict[object, Owner] = {}
    sizes: dict[object, list[int]] = {}
    for side, totals in enumerate((before, after)):
        for _, owner, size, _ in totals[::-1]:
            key = _identity(owner.site, by_text), _identity(owner.inner, by_text), owner.folded_module, owner.phase
            owners[key] = owner
            sizes.setdefault(key, [0, 0])[side] += size
    rows = []
    for name, (a, b) in sorted(sizes.items(), key=lambda item: (-abs(item[1][1] - item[1][0]), -item[1][1])):
        owner, site = owners[name], owners[name].site
        where = (site.file, site.line, site.function) if site else (None, None, None)
        values = owner.place, *where, owner.folded_module, owner.phase, owner.code or None, a, b, b - a
        rows.append(dict(zip(SCHEMA.names, values, strict=True)))
    return pa.Table.from_pylist(rows, SCHEMA)


def signed(size: int) -> str:
    return ("+" if size > 0 else "-" if size else "") + format_size(abs(size))


def headline(rows: list[dict[str, Any]]) -> str:
    a, b = (sum(row[side] for row in rows) for side in "ab")
    return f"Peak allocated: {format_size(a)} in A, {format_size(b)} in B ({signed(b - a)})"


def render(changes: pa.Table) -> str:
    rows = changes.to_pylist()
    changed = [row for row in rows if row["change"]]
    cells = [
        (
            signed(r["change"]),
            format_size(r["a"]),
            format_size(r["b"]),
            r["owner"],
            r["module"] or "",
            r["phase"] or "",
            (r["code"] or "")[:60],
        )
        for r in changed[:MOST_SHOWN]
    ]
    if rest := changed[MOST_SHOWN:]:
        cells.append((signed(sum(row["change"] for row in rest)), "", "", f"{len(rest):,} smaller changes", "", "", ""))
    body = (
        table([("change", "A", "B", "owner", "module", "phase", "code"), *cells], ">>><<<<")
        if cells
        else ["No owner changed."]
    )
    return "\n".join([headline(rows), "", *body])
