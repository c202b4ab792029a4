"""Finds the columns in an Arrow batch without asking Arrow, if a batch just like it has been read before.

Parsing a batch takes far longer than reading a hundred rows from it, and a large job has one on every rank.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

_MOST_KNOWN = 256
_READING = pa.ipc.IpcReadOptions(use_threads=False)


class Offsets(NamedTuple):
    head: bytes  # All that comes before the first column. It describes the rest.
    rows: int
    columns: dict[str, tuple[np.dtype[Any], int]]  # Each column's type and offset.


_known: dict[int, Offsets] = {}  # By the batch's length in bytes.


def offsets_of(data: bytes) -> Offsets | None:
    """Where the columns are. It is None if they do not lie in `data` as they are, as when there are no rows."""
    if (offsets := _known.get(len(data))) and data.startswith(offsets.head):
        return offsets
    whole = pa.py_buffer(data)
    batch = pa.ipc.open_stream(whole, options=_READING).read_next_batch()
    batch.validate()
    columns = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        values = column.buffers()[1]
        if not values or not 0 <= values.address - whole.address < len(data):
            return None
        columns[name] = np.dtype(str(column.type)), values.address - whole.address
    if len(_known) >= _MOST_KNOWN:
        _known.clear()
    head = data[: min((offset for _, offset in columns.values()), default=len(data))]
    offsets = _known[len(data)] = Offsets(head, batch.num_rows, columns)
    return offsets
