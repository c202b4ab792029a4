"""What holds the job's memory: the table behind `session.variables()`, and its text."""

from __future__ import annotations

import json
from collections.abc import Sequence

import pyarrow as pa

from gpuviz.session.file.mirror import device_name
from gpuviz.session.tables.variable_rows import Variable, VariablePart, VariablesRow
from gpuviz.session.trace import Trace
from gpuviz.terminal import as_unicode, table
from gpuviz.units import format_size, format_sizes

MOST_PRINTED = 20
NONE = "No tensor holds any memory."
_WORTH_NAMING = 0.02  # A share of what is allocated.
_INT, _TEXT = pa.int64(), pa.string()
SCHEMA = pa.schema(
    dict.fromkeys(("name", "kind", "type", "device"), _TEXT) | dict.fromkeys(("retained", "reachable", "tensors"), _INT)
)


def latest(trace: Trace) -> VariablesRow | None:
    return max(trace.notes.variables.values(), key=lambda row: row.time, default=None)


def rows_of(note: VariablesRow) -> list[Variable]:
    """The note's rows as `Variable`s. A file stores them as plain lists."""
    found, width = [], len(VariablePart._fields)
    for *fields, parts in (row[: len(Variable._fields)] for row in note.variables):
        found.append(Variable._make([*fields, [VariablePart._make(part[:width]) for part in parts]]))
    return found


def as_table(variables: Sequence[Variable], gave_up: str | None) -> pa.Table:
    texts = ({"name": as_unicode(row.name), "type": as_unicode(row.type)} for row in variables)
    rows = [
        row._asdict() | own | {"device": device_name(row.device)} for row, own in zip(variables, texts, strict=True)
    ]
    found = pa.Table.from_pylist(rows, SCHEMA)
    return found.replace_schema_metadata({"gpuviz.missing": json.dumps([incomplete(gave_up)])}) if gave_up else found


def incomplete(gave_up: str) -> str:
    return f"The search gave up {gave_up}, so a variable may hold more than is shown, and deleting one may free less."


def by_device(variables: Sequence[Variable]) -> dict[int, list[Variable]]:
    devices = dict.fromkeys(row.device for row in variables)
    return {device: [row for row in variables if row.device == device] for device in devices}


def type_in_words(row: Variable) -> str:
    """The words that follow the row's name, as in "model and optimizer share parameters"."""
    return f"share {row.type}" if row.kind == "shared" and row.type else row.type


def still_held(variables: Sequence[Variable]) -> str | None:
    """A sentence that names the largest holders."""
    total = sum(row.retained for row in variables)
    rows = [row for row in variables if row.kind != "unknown" and row.retained >= _WORTH_NAMING * total]
    largest = sorted((row for row in rows if row.retained), key=lambda row: -row.retained)[:3]
    held, *sizes = format_sizes(total, *(row.retained for row in largest))
    names = [f"{size} by {row.name}" for size, row in zip(sizes, largest, strict=True)]
    return f"{held} is still held: {'; '.join(names)}. %gpuviz who lists it all." if names else None


def lines(variables: Sequence[Variable], gave_up: str | None) -> list[str]:
    found = []
    for device, own in by_device(variables).items():
        rows: list[Sequence[object]] = [("name", "type", "deleting frees", "reaches", "to free it")]
        for row in own[:MOST_PRINTED]:
            sizes = map(format_size, (row.retained, row.reachable))
            line = (row.line or "").replace("\n", ", then ") if row.retained else ""
            rows.append((row.name, type_in_words(row), *sizes, line))
            rows += [(f"  {part.name}", part.type, "", format_size(part.bytes), "") for part in row.parts[:4]]
        if rest := own[MOST_PRINTED:]:
            rows.append((f"{len(rest):,} more", "", format_size(sum(row.retained for row in rest)), "", ""))
        total = format_size(sum(row.retained for row in own))
        found += ["", f"{device_name(device)}: {total} in tensors", *table(rows, "<<>><")]
    return [*(found[1:] or [NONE]), *([incomplete(gave_up)] if gave_up else [])]
