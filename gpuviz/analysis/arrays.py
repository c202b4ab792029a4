"""Array operations that NumPy's own functions do too slowly for a recording's blocks."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuviz.core.array_types import Indexes, Integers


def distinct_rows(*columns: NDArray[Any]) -> tuple[Integers, Indexes]:
    """The different rows of these integer columns, and each row's index into them, as np.unique(axis=0) gives."""
    order = np.lexsort(columns[::-1])
    table = np.column_stack([column[order].astype(np.int64) for column in columns])
    is_new = np.append(True, (table[1:] != table[:-1]).any(axis=1))[: len(table)]
    index = np.empty(len(table), np.int64)
    index[order] = is_new.cumsum() - 1
    return table[is_new], index
