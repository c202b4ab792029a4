"""Writes the session's tables as Parquet: allocations at the given path, and the others beside it."""

from __future__ import annotations

from pathlib import Path

from gpuviz.analysis import tables
from gpuviz.analysis.collectives_table import collectives
from gpuviz.session.run import Run


def write(run: Run, path: Path) -> None:
    from pyarrow import parquet  # It is slow to import, and a job that only records never needs it.

    parquet.write_table(tables.allocations(run, None, None, None, None), path)
    others = {
        "segments": tables.segments(run, None, None, None),
        "pinned": tables.pinned(run, None, None, None),
        "collectives": collectives(run, None, None, None, None),
    }
    for name, table in others.items():
        parquet.write_table(table, path.with_suffix(f".{name}.parquet"))
