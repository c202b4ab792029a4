"""Builds the columns that several tables share."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from gpuviz.analysis.attribution.owners import Owner, Owners
from gpuviz.core.array_types import Integers, Mask, Numbers, OwnerNumbers
from gpuviz.session.run import Run
from gpuviz.session.tables.rows import Origin

OWNER_FIELDS: dict[str, Callable[[Owner], Any]] = {
    "file": lambda owner: owner.site and owner.site.file,
    "line": lambda owner: owner.site and owner.site.line,
    "function": lambda owner: owner.site and owner.site.function,
    "module": lambda owner: owner.module,
    "phase": lambda owner: owner.phase,
    "stack": lambda owner: owner.stack_text,
}


def origin_fields(origin: Origin | None, device: int) -> dict[str, Any]:
    if origin is None:
        return dict.fromkeys(["stream", "pool", "thread"])
    on_gpu = device >= 0
    return {
        "stream": origin.stream if on_gpu else None,
        "pool": origin.pool if on_gpu else None,
        "thread": origin.thread or None,
    }


def looked_up(numbers: Numbers, describe: Callable[[int], dict[str, Any]], schema: pa.Schema) -> dict[str, pa.Array]:
    """Make columns from numbers such as owners. `describe` gives one number's fields, and is called once for each."""
    distinct, index = np.unique(numbers, return_inverse=True)
    rows = [describe(number) for number in distinct.tolist()]
    return {
        name: pa.array([row[name] for row in rows], schema.field(name).type).take(index)
        for name in describe(0).keys() & set(schema.names)
    }


def owner_columns(owners: Owners, numbers: OwnerNumbers, schema: pa.Schema) -> dict[str, pa.Array]:
    wanted = {name: field for name, field in OWNER_FIELDS.items() if name in schema.names}
    return looked_up(numbers, lambda n: {name: field(owners[n]) for name, field in wanted.items()}, schema)


def nullable(values: Integers, unknown: Mask) -> pa.Array:
    return pa.array(np.ascontiguousarray(values), mask=unknown)


def concatenated(run: Run, schema: pa.Schema, tables: Iterable[pa.Table]) -> pa.Table:
    """If a part of the run is lost, the table's metadata says so, and that travels with it into a Parquet file."""
    table = pa.concat_tables(list(tables) or [schema.empty_table()])
    return table.replace_schema_metadata({"gpuviz.missing": json.dumps(run.missing)}) if run.missing else table
