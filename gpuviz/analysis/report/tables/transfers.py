"""The Arrow table behind `session.transfers()`."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from gpuviz.analysis.attribution.owners import owners_of
from gpuviz.analysis.ranks.calls.clocks import offsets
from gpuviz.analysis.selection import on_own_clock, span_arguments
from gpuviz.core.array_types import Numbers, Times
from gpuviz.session.run import Run
from gpuviz.session.tables.notes import Notes
from gpuviz.session.tables.series import UNKNOWN
from gpuviz.session.tables.transfers import KINDS
from gpuviz.session.trace import Trace

from .columns import concatenated, nullable, owner_columns

_SUMS = ("calls", "bytes", "blocked")
SCHEMA = pa.schema(
    {"rank": pa.int64(), "step": pa.int64(), "kind": pa.string(), "pinned": pa.bool_()}
    | dict.fromkeys(_SUMS, pa.int64())
    | {"file": pa.string(), "line": pa.int64(), "function": pa.string()}
)
_KEYS = [name for name in SCHEMA.names if name not in _SUMS]


def _steps_of(notes: Notes, starts: Times, ends: Times) -> Numbers:
    """The step that each span lies in. It is UNKNOWN for a span of several steps, and after the last step."""
    step_ends, numbers = notes.steps.rows["time"], notes.step_numbers()
    first, last = np.searchsorted(step_ends, starts), np.searchsorted(step_ends, ends)
    follows_the_last_row = np.append(np.diff(numbers, prepend=-1) == 1, False)  # Thinning leaves steps out.
    return np.where((first == last) & follows_the_last_row[last], np.append(numbers, UNKNOWN)[last], UNKNOWN)


def _of(trace: Trace, start: int, end: int) -> pa.Table:
    rows = trace.notes.transfers.rows
    rows = rows[(rows["time"] >= start) & (rows["start"] <= end) & (rows["kind"] < len(KINDS))]
    steps = _steps_of(trace.notes, rows["start"], rows["time"])
    columns = {
        "rank": pa.repeat(trace.rank, len(rows)),
        "step": nullable(steps, steps == UNKNOWN),
        "kind": pa.array(KINDS).take(rows["kind"]),
        "pinned": pa.array(rows["pinned"] == 1, mask=rows["pinned"] == UNKNOWN),
        **{name: rows[name] for name in _SUMS},
        **owner_columns(owners_of(trace), rows["owner"], SCHEMA),
    }
    # Several stacks can lead to one line, and a long step has a row for each second.
    sums = pa.table(columns, SCHEMA).group_by(_KEYS, use_threads=False).aggregate([(name, "sum") for name in _SUMS])
    sums = sums.rename_columns([name.removesuffix("_sum") for name in sums.column_names])
    return sums.select(SCHEMA.names).sort_by([(name, "ascending") for name in ("step", "file", "line", "kind")])


def transfers(run: Run, rank: int | None, start: int | None, end: int | None) -> pa.Table:
    span, ahead = span_arguments(start, end), offsets(run)
    found = (_of(trace, *(on_own_clock(time, ahead[trace.rank]) for time in span)) for trace in run.select(rank))
    return concatenated(run, SCHEMA, found)
