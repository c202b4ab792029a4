"""The Arrow table behind `session.steps()`."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from gpuviz.analysis.intervals import Intervals
from gpuviz.analysis.ranks.calls.clocks import offsets
from gpuviz.analysis.selection import on_own_clock, span_arguments
from gpuviz.analysis.timing.idle.columns import blocked_in, gpu_busy_in
from gpuviz.analysis.timing.steps import COLUMNS, steps_between, were_slowed
from gpuviz.session.run import Run
from gpuviz.session.tables.series import UNKNOWN
from gpuviz.session.trace import Trace

from .columns import concatenated, nullable

SCHEMA = pa.schema(dict.fromkeys(("rank", *COLUMNS, "blocked"), pa.int64()) | {"gpu_busy": pa.float64()})


def steps(run: Run, rank: int | None, start: int | None, end: int | None) -> pa.Table:
    span, ahead = span_arguments(start, end), offsets(run)

    def of(trace: Trace) -> pa.Table:
        rows = steps_between(run, trace, *(on_own_clock(time, ahead[trace.rank]) for time in span))
        columns = {name: nullable(rows[name], rows[name] == UNKNOWN) for name in COLUMNS}
        columns |= {name: rows[name] - ahead[trace.rank] for name in ("started_at", "ended_at")}
        blocked = blocked_in(trace, Intervals(rows["host_started_at"], rows["host_ended_at"]))
        busy, slowed = (
            gpu_busy_in(trace, Intervals(rows["started_at"], rows["ended_at"])),
            were_slowed(run, trace, rows),
        )
        columns["blocked"] = nullable(blocked, (blocked == UNKNOWN) | slowed)
        columns["gpu_busy"] = pa.array(busy, mask=np.isnan(busy) | slowed)
        return pa.table({"rank": pa.repeat(trace.rank, len(rows)), **columns}, SCHEMA)

    return concatenated(run, SCHEMA, map(of, run.select(rank)))
