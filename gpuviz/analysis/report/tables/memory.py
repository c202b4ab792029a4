"""The Arrow tables behind `session.allocations()`, `session.segments()` and `session.pinned()`."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from gpuviz.analysis.attribution.owners import cells_at, owners_of
from gpuviz.analysis.attribution.roles import ROLES, roles_of
from gpuviz.analysis.attribution.shapes import tensors_of
from gpuviz.analysis.blocks.lifetimes import FREE, STATES, blocks_between, layout_at
from gpuviz.analysis.ranks.calls.clocks import offsets
from gpuviz.analysis.selection import on_own_clock, select_devices, span_arguments, time_argument
from gpuviz.core import NEVER, PINNED
from gpuviz.core.array_types import Blocks, Mask, Numbers
from gpuviz.errors import GpuvizError
from gpuviz.session.file.mirror import device_name
from gpuviz.session.run import Run
from gpuviz.session.tables.notes import Notes
from gpuviz.session.trace import Trace
from gpuviz.terminal import as_unicode

from .columns import concatenated, looked_up, nullable, origin_fields, owner_columns

_INT, _TEXT = pa.int64(), pa.string()
_REPEATED_TEXT = pa.dictionary(pa.int32(), _TEXT)
_WHERE = {"rank": _INT, "device": _TEXT}
_TENSOR = {"operator": _TEXT, "dtype": _TEXT, "shape": pa.list_(_INT)}
_SITE = {"file": _TEXT, "line": _INT, "function": _TEXT, "module": _TEXT}

ALLOCATIONS = pa.schema(
    _WHERE | {"address": _INT, "size": _INT, "requested": _INT, "stream": _INT, "pool": _TEXT, "thread": _INT}
    | dict.fromkeys(["allocated_at", "free_requested_at", "freed_at"], _INT)
    | _SITE | {"phase": _TEXT, "cell": _INT, "stack": _REPEATED_TEXT, "role": _TEXT} | _TENSOR
)  # fmt: skip
SEGMENTS = pa.schema(
    _WHERE | {"segment": _INT, "segment_size": _INT, "expandable": pa.bool_(), "stream": _INT, "pool": _TEXT}
    | {"address": _INT, "size": _INT, "requested": _INT, "state": _TEXT} | _SITE | {"role": _TEXT} | _TENSOR
)  # fmt: skip
PINNED_HOST = pa.schema(
    dict.fromkeys(["rank", "time", "held", "in_use", "cached", "blocks", "pin_calls", "pin_ns"], _INT)
)


def _origin_columns(notes: Notes, numbers: Numbers, device: int, schema: pa.Schema) -> dict[str, pa.Array]:
    return looked_up(numbers, lambda number: origin_fields(notes.origins.get(number), device), schema)


def _role_column(trace: Trace, device: int, blocks: Blocks, held: Mask | bool = True) -> pa.Array:
    roles = np.zeros(len(blocks), np.int32)
    if device != PINNED:
        chosen = np.flatnonzero(np.broadcast_to(held, len(blocks)))
        roles[chosen] = roles_of(trace).of_blocks(blocks.take(chosen), device, most_chunks=None)
    return pa.array([None, *ROLES[1:]], _TEXT).take(roles)


def _tensor_columns(trace: Trace, blocks: Blocks) -> dict[str, pa.Array]:
    tensors, index = tensors_of(trace, blocks)
    return {
        name: pa.array([getattr(each, name) for each in tensors], kind).take(index) for name, kind in _TENSOR.items()
    }


def _place_columns(trace: Trace, blocks: Blocks, schema: pa.Schema) -> dict[str, pa.Array]:
    """A block that is older than the recording has no owner, but its label can name its module."""
    columns = owner_columns(owners_of(trace), blocks["owner"], schema)
    older = np.flatnonzero((blocks["owner"] == 0) & (blocks["allocated_at"] == 0))
    if labels := roles_of(trace).labelled(blocks.take(older)):
        names = columns["module"].to_numpy(zero_copy_only=False, writable=True)
        names[older[list(labels)]] = [as_unicode(module) or None for _, module in labels.values()]
        columns["module"] = pa.array(names, _TEXT)
    return columns


def _table(schema: pa.Schema, trace: Trace, device: int, columns: dict[str, Any]) -> pa.Table:
    count = len(next(iter(columns.values())))
    columns |= {"rank": pa.repeat(trace.rank, count), "device": pa.repeat(device_name(device), count)}
    return pa.table({name: columns[name] for name in schema.names}, schema)


def allocations(run: Run, rank: int | None, device: Any, start: int | None, end: int | None) -> pa.Table:
    span, ahead = span_arguments(start, end), offsets(run)

    def of(trace: Trace, device: int) -> pa.Table:
        blocks = blocks_between(trace, device, *(on_own_clock(time, ahead[trace.rank]) for time in span))
        cells, untimed = cells_at(trace.notes, blocks["allocated_at"]), trace.notes.info.get("untimed", False)
        columns: dict[str, Any] = {name: blocks[name] for name in ("address", "size", "requested")}
        for name in ("allocated_at", "free_requested_at", "freed_at"):
            columns[name] = nullable(
                blocks[name] - ahead[trace.rank], (blocks[name] == 0) | (blocks[name] == NEVER) | untimed
            )
        columns["cell"], columns["role"] = nullable(cells, cells < 0), _role_column(trace, device, blocks)
        columns |= _origin_columns(trace.notes, blocks["origin"], device, ALLOCATIONS) | _tensor_columns(trace, blocks)
        return _table(ALLOCATIONS, trace, device, columns | _place_columns(trace, blocks, ALLOCATIONS))

    return concatenated(run, ALLOCATIONS, (of(*chosen) for chosen in select_devices(run, rank, device)))


def segments(run: Run, at: int | None, rank: int | None, device: Any) -> pa.Table:
    time, ahead = time_argument("at", at, NEVER - 1), offsets(run)

    def of(trace: Trace, device: int) -> pa.Table:
        layout = layout_at(trace, device, on_own_clock(time, ahead[trace.rank]))
        if layout is None:
            raise GpuvizError(
                f"{trace.name}: the detail at that time was trimmed to keep within max_disk, or is damaged"
            )
        blocks, parents = layout.blocks, layout.segments.take(layout.segment_of)
        columns = {
            "segment": parents["address"],
            "segment_size": parents["size"],
            "expandable": parents["expandable"] != 0,
            "address": blocks["address"],
            "size": blocks["size"],
            "requested": nullable(blocks["requested"], layout.state == FREE),
            "state": pa.array(STATES).take(layout.state),
            "role": _role_column(trace, device, blocks, layout.state != FREE),
        }
        columns |= _origin_columns(trace.notes, parents["origin"], device, SEGMENTS) | _tensor_columns(trace, blocks)
        return _table(SEGMENTS, trace, device, columns | _place_columns(trace, blocks, SEGMENTS))

    return concatenated(
        run,
        SEGMENTS,
        (of(trace, number) for trace, number in select_devices(run, rank, device) if trace.has_segments(number)),
    )


def pinned(run: Run, rank: int | None, start: int | None, end: int | None) -> pa.Table:
    (first, last), ahead = span_arguments(start, end), offsets(run)

    def of(trace: Trace) -> pa.Table:
        rows = trace.notes.pinned.rows.copy()
        rows["time"] -= ahead[trace.rank]
        rows = rows[(rows["time"] >= first) & (rows["time"] <= last)]
        columns = {name: nullable(rows[name], rows[name] < 0) for name in rows.dtype.names or ()}
        columns["cached"] = nullable(rows["held"] - rows["in_use"], rows["in_use"] < 0)
        return _table(PINNED_HOST, trace, PINNED, columns)

    return concatenated(run, PINNED_HOST, map(of, run.select(rank)))
