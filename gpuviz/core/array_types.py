"""Names that say what a NumPy array holds.

Each kind of record has a scalar type of its own, so mypy refuses one kind where another is wanted. Those types are
only for annotations: at run time every record is a plain `np.void`.

mypy also tells records, masks, integers and floats apart. The different names for integers are for the reader alone,
because NumPy's arithmetic would turn any subclass back into a plain integer.
"""

from __future__ import annotations

from typing import Any, Generic, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

Scalar = TypeVar("Scalar", bound=np.generic)  # For a function that returns the kind of array that it is given.
Kind = TypeVar("Kind")


class Record(np.void, Generic[Kind]):  # type: ignore[misc]  # NumPy's stubs call a base of np.void final.
    """One row of a record array of that kind."""


EventRecord = Record[Literal["event"]]  # One thing that an allocator did, or one part of its state.
BlockRecord = Record[Literal["block"]]  # One allocation, with its lifetime.
SpanRecord = Record[Literal["span"]]  # One reserved range of addresses, with its lifetime.
LevelRecord = Record[Literal["level"]]  # The allocated and reserved bytes at one moment.
ChangeRecord = Record[Literal["change"]]  # How one owner's live bytes change between two levels.

Events = NDArray[EventRecord]
Blocks = NDArray[BlockRecord]
Spans = NDArray[SpanRecord]
Levels = NDArray[LevelRecord]
Changes = NDArray[ChangeRecord]
Records = NDArray[np.void]  # Of any kind.

Mask = NDArray[np.bool_]
Floats = NDArray[np.floating[Any]]
Integers = NDArray[np.integer[Any]]

Times = Integers  # Unix nanoseconds.
Durations = Integers  # Nanoseconds.
Sizes = Integers  # Bytes.
Addresses = Integers
Counts = Integers
Indexes = Integers  # Places in another array.
Numbers = Integers  # Each stands for something, such as a group, a label or a step.
OwnerNumbers = Integers
RoleNumbers = Integers
