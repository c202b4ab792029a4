"""Converts NumPy columns to and from the compressed Arrow batches that records hold."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from gpuviz.core import Rows, from_columns, to_columns

from . import records

MICROSECOND = 1000
_WRITING = pa.ipc.IpcWriteOptions(use_threads=False)
_READING = pa.ipc.IpcReadOptions(use_threads=False)


def encode(columns: Mapping[str, Rows]) -> bytes:
    # pa.array is avoided because it would import pandas into the watched process.
    arrays = [
        pa.Array.from_buffers(
            pa.from_numpy_dtype(column.dtype), len(column), [None, pa.py_buffer(np.ascontiguousarray(column))]
        )
        for column in columns.values()
    ]
    batch = pa.RecordBatch.from_arrays(arrays, names=list(columns))
    sink = pa.BufferOutputStream(pa.system_memory_pool())
    with pa.ipc.new_stream(sink, batch.schema, options=_WRITING) as stream:
        stream.write_batch(batch)
    return records.compress(sink.getvalue())


def decode(part: bytes) -> dict[str, Rows]:
    batch = pa.ipc.open_stream(records.decompress(part), options=_READING).read_next_batch()
    batch.validate()
    return {
        name: np.frombuffer(column.buffers()[1] or b"", str(column.type), len(column))
        for name, column in zip(batch.schema.names, batch.columns, strict=True)
    }


def encode_rows(rows: Rows) -> bytes:
    return encode({name: rows[name] for name in rows.dtype.names or ()})


def decode_rows(part: bytes, dtype: np.dtype[Any]) -> Rows:
    columns = decode(part)
    rows = np.zeros(len(next(iter(columns.values()))), dtype)
    for name in columns.keys() & set(dtype.names or ()):
        rows[name] = columns[name]
    return rows


def encode_events(events: Rows, time_unit: int) -> bytes:
    return encode(to_columns(events, time_unit))


def decode_events(part: bytes, time_unit: int) -> Rows:
    return from_columns(decode(part), time_unit)
