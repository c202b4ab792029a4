"""Writes the session's tables as Parquet: allocations at the given path, and the others beside it."""

from __future__ import annotations

from pathlib import Path

from gpuviz.analysis.report.host import host_table
from gpuviz.analysis.report.tables import memory
from gpuviz.analysis.report.tables.collectives import collectives
from gpuviz.analysis.report.tables.transfers import transfers
from gpuviz.session.run import Run


def write(run: Run, path: Path) -> None:
    from pyarrow import parquet  # It is slow to import, and a job that only records never needs it.

    files = {
        path: memory.allocations(run, None, None, None, None),
        path.with_suffix(".segments.parquet"): memory.segments(run, None, None, None),
        path.with_suffix(".pinned.parquet"): memory.pinned(run, None, None, None),
        path.with_suffix(".host.parquet"): host_table(run, None, None, None),
        path.with_suffix(".collectives.parquet"): collectives(run, None, None, None, None),
        path.with_suffix(".transfers.parquet"): transfers(run, None, None, None),
    }
    for file, table in files.items():
        with file.open("wb") as output:  # Arrow cannot open a path that is not UTF-8.
            parquet.write_table(table, output)
