"""Finds the different values, or the different rows, among a recording's blocks."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuviz.core import record_type
from gpuviz.core.array_types import Indexes, Integers, Mask, Records


def first_places(values: Integers) -> Indexes:
    """Where each different value first occurs, in order of value."""
    _, places = np.unique(values, return_index=True)
    return places


class Distinct(NamedTuple):
    rows: Records
    row_of: Indexes  # For each input row, the index of its distinct row.


def distinct_rows(**columns: Integers | Mask) -> Distinct:
    """The different rows of these columns, sorted, with a field for each column. np.unique(axis=0) is much slower."""
    order = np.lexsort(list(columns.values())[::-1])
    table = np.column_stack([column[order].astype(np.int64) for column in columns.values()])
    is_new = np.append(True, (table[1:] != table[:-1]).any(axis=1))[: len(table)]
    index = np.empty(len(table), np.int64)
    index[order] = is_new.cumsum() - 1
    return Distinct(table[is_new].ravel().view(record_type(**dict.fromkeys(columns, "i8"))), index)
