"""The host's memory as `session.host()`, as the report's entry and as lines of its text."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from gpuviz.analysis.ranks.calls.clocks import offsets
from gpuviz.analysis.selection import span_arguments
from gpuviz.session.run import Run
from gpuviz.session.tables.series import UNKNOWN
from gpuviz.session.trace import Trace
from gpuviz.units import MIB, format_size, format_sizes

from .tables.columns import concatenated, nullable

_COLUMNS = ("rank", "time", "resident", "children", "total", "shared", "shared_limit", "pinned", "free", "limit")
HOST = pa.schema(dict.fromkeys(_COLUMNS, pa.int64()))


def host_table(run: Run, rank: int | None, start: int | None, end: int | None) -> pa.Table:
    (first, last), ahead = span_arguments(start, end), offsets(run)

    def of(trace: Trace) -> pa.Table:
        rows, pinned = trace.notes.host.rows, trace.notes.pinned.rows
        times = rows["time"] - ahead[trace.rank]
        rows, times = (each[(times >= first) & (times <= last)] for each in (rows, times))
        # Pinned memory is sampled from the moment that CUDA starts. None can exist before that.
        held = np.append(0, pinned["held"])[np.searchsorted(pinned["time"], rows["time"], "right")]
        columns = {"rank": np.full(len(rows), trace.rank), "time": times, "pinned": held}
        columns |= {name: rows[name] for name in _COLUMNS if name not in columns}
        return pa.table({name: nullable(columns[name], columns[name] == UNKNOWN) for name in _COLUMNS}, HOST)

    return concatenated(run, HOST, map(of, run.select(rank)))


def host_entry(trace: Trace) -> dict[str, Any]:
    rows = trace.notes.host.rows
    found = {name: rows[name][-1] for name in ("resident", "children", "total", "shared")}
    found |= {f"peak_{name}": rows[name].max() for name in found}
    found |= {"shared_limit": rows["shared_limit"][-1], "limit": rows["limit"][-1], "least_free": rows["free"].min()}
    found["oom_kills"] = UNKNOWN if UNKNOWN in rows["kills"] else rows["kills"][-1] - rows["kills"][0]
    source = "cgroup" if rows["limit"][-1] < rows["machine"][-1] else "machine"
    return {"rank": trace.rank, **{k: None if v < 0 else int(v) for k, v in found.items()}, "limit_source": source}


def host_lines(entries: list[dict[str, Any]], ranks: int) -> list[str]:
    """The rank with the highest peak stands for all."""
    if not entries:
        return []
    top = max(entries, key=lambda entry: entry["peak_total"] or entry["peak_resident"])
    resident, total, limit = format_sizes(top["peak_resident"], top["peak_total"] or 0, top["limit"])
    line = f"Host memory: {resident} resident at most"
    if top["peak_children"] and format_size(top["peak_total"]) != format_size(top["peak_resident"]):
        line += f", {total} with child processes"
    line += f"; the {top['limit_source']}'s limit is {limit}"
    lines = [line + (f" (rank {top['rank']})" if ranks > 1 else "")]
    if (top["peak_shared"] or 0) >= MIB:
        share, size = top["peak_shared"] / max(top["shared_limit"] or 0, top["peak_shared"]), top["shared_limit"]
        lines.append(f"/dev/shm: {format_size(top['peak_shared'])} in use at most, {share:.0%} of {format_size(size)}")
    return lines
