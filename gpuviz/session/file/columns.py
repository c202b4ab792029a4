"""Converts NumPy columns to and from the compressed Arrow batches that records hold."""

from __future__ import annotations

import struct
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpuviz.core import from_columns, to_columns
from gpuviz.core.array_types import Events, Integers, Records, Scalar

from . import records

MICROSECOND = 1000
_MESSAGE_HEADER, _BATCH_COMPRESSION = 2, 3  # The fields' places in Arrow's Message.fbs.
_WRITING = pa.ipc.IpcWriteOptions(use_threads=False)
_READING = pa.ipc.IpcReadOptions(use_threads=False)


def encode(columns: Mapping[str, NDArray[np.generic]]) -> bytes:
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


def _field(flatbuffer: bytes, pointer: int, index: int) -> int | None:
    """Where a field is, in the table that the offset at `pointer` leads to. None if the table does not have it."""
    table = pointer + struct.unpack_from("<I", flatbuffer, pointer)[0]
    layout = table - struct.unpack_from("<i", flatbuffer, table)[0]
    if 4 + 2 * index >= struct.unpack_from("<H", flatbuffer, layout)[0]:
        return None
    offset = struct.unpack_from("<H", flatbuffer, layout + 4 + 2 * index)[0]
    return table + offset if offset else None


def _is_plain_batch(message: pa.ipc.Message) -> bool:
    """Arrow can compress a batch's buffers too, and would unpack them with no limit. pyarrow does not tell if so."""
    metadata = message.metadata.to_pybytes()
    if message.type != "record batch" or b"ARROW:experimental_compression" in metadata:
        return False
    batch = _field(metadata, 0, _MESSAGE_HEADER)
    return batch is not None and _field(metadata, batch, _BATCH_COMPRESSION) is None


def decode(part: bytes) -> dict[str, Integers]:
    messages = pa.ipc.MessageReader.open_stream(data := records.decompress(part))
    messages.read_next_message()  # This is the schema.
    if not _is_plain_batch(messages.read_next_message()):
        raise ValueError("its columns are not one uncompressed Arrow batch")
    batch = pa.ipc.open_stream(data, options=_READING).read_next_batch()
    batch.validate()
    return {
        name: np.frombuffer(column.buffers()[1] or b"", str(column.type), len(column))
        for name, column in zip(batch.schema.names, batch.columns, strict=True)
    }


def encode_rows(rows: Records) -> bytes:
    return encode({name: rows[name] for name in rows.dtype.names or ()})


def decode_rows(part: bytes, dtype: np.dtype[Scalar]) -> NDArray[Scalar]:
    columns = decode(part)
    rows = np.zeros(len(next(iter(columns.values()))), dtype)
    for name in columns.keys() & set(dtype.names or ()):
        rows[name] = columns[name]
    return rows


def encode_events(events: Events, time_unit: int) -> bytes:
    return encode(to_columns(events, time_unit))


def decode_events(part: bytes, time_unit: int) -> Events:
    return from_columns(decode(part), time_unit)
