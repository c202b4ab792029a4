"""Which lines and modules account for the change in peak between two runs."""

from __future__ import annotations

from typing import Any

import pyarrow as pa

from ..errors import GpuvizError
from ..session.run import Run
from ..session.trace import Trace
from ..units import format_size
from .blocks import live_at
from .holdings import Holding, by_owner
from .owners import Line, Owner, owners_of
from .text import table

_INT, _TEXT = pa.int64(), pa.string()
SCHEMA = pa.schema(
    {"owner": _TEXT, "file": _TEXT, "line": _INT, "function": _TEXT, "module": _TEXT, "phase": _TEXT, "code": _TEXT}
    | {"a": _INT, "b": _INT, "change": _INT}
)
MOST_SHOWN = 20


def highest_device(run: Run, rank: int | None = None, wanted: Any = lambda device: True) -> tuple[Trace, int]:
    """The GPU with the highest peak; the CPU only if there is none."""
    every = [(trace, device) for trace in run.select(rank) for device in trace.devices if wanted(device)]
    if not every:
        raise GpuvizError(f"{run.path}: no memory was recorded there")
    return max(every, key=lambda pair: (pair[1] >= 0, pair[0].totals(pair[1]).peak_allocated))


def holdings_at_peak(run: Run) -> list[Holding]:
    trace, device = highest_device(run)
    if (blocks := live_at(trace, device, trace.totals(device).peak_at)) is None:
        raise GpuvizError(f"{run.path}: the detail at the peak was trimmed to keep within max_disk")
    return by_owner(owners_of(trace), blocks)


def _identity(line: Line | None, by_text: bool) -> object:
    """An edit moves lines and a notebook renumbers cells, so a line is known by its text where both runs have it."""
    if line is None:
        return None
    file = "cell" if by_text and line.file.startswith("cell [") else line.file.replace("\\", "/").rpartition("/")[2]
    return file, line.function, (by_text and line.text) or line.line


def diff(before: list[Holding], after: list[Holding]) -> pa.Table:
    by_text = all(any(holding.owner.code for holding in side) for side in (before, after))
    owners: dict[object, Owner] = {}
    sizes: dict[object, list[int]] = {}
    for side, holdings in enumerate((before, after)):
        for _, owner, size, _ in holdings[::-1]:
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
