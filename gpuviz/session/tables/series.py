"""A table of samples in time order, stored as NumPy records because a run may last for days."""

from __future__ import annotations

from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from gpuviz.core import record_type
from gpuviz.core.array_types import Record

from .rows import Sample

SampleType = TypeVar("SampleType", bound=Sample)
UNKNOWN = -1
_RECENT = 16


Samples = NDArray[Record[SampleType]]


class Series(Generic[SampleType]):
    """`rows` has one integer column for each field of the row type, with -1 where the field is None."""

    def __init__(self, row_type: type[SampleType]) -> None:
        self._row_type = row_type
        self._rows: Samples[SampleType] = np.zeros(16, record_type(**dict.fromkeys(row_type._fields, "<i8")))
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def append(self, sample: SampleType) -> None:
        if self._count == len(self._rows):
            self._rows = np.concatenate([self._rows, np.zeros_like(self._rows)])
        self._store(self._count, sample)
        self._count += 1

    def replace(self, sample: SampleType) -> bool:
        """Put it in the place of a recent row whose first two fields are the same. Returns whether there was one."""
        if not self._count or self._rows["time"][self._count - 1] < sample.time:
            return False
        first = max(self._count - _RECENT, 0)
        for index, row in enumerate(self.rows[first:].tolist(), first):
            if row[:2] == sample[:2]:
                self._store(index, sample)
                return True
        return False

    def _store(self, index: int, sample: SampleType) -> None:
        self._rows[index] = tuple(UNKNOWN if f is None else f for f in sample) if None in sample else sample

    @property
    def rows(self) -> Samples[SampleType]:
        return self._rows[: self._count]

    def between(self, start: int, end: int) -> Samples[SampleType]:
        """The rows in that span, preceded by the last row before it."""
        first, last = np.searchsorted(self.rows["time"], [start, end], "right")
        return self.rows[max(first - 1, 0) : last]

    def typed(self, rows: Samples[SampleType]) -> list[SampleType]:
        make = self._row_type._make
        return [make(None if field < 0 else field for field in row) for row in rows.tolist()]  # type: ignore[misc]

    def at(self, time: int) -> SampleType | None:
        """The last sample taken by `time`. For a time before the first sample, that first sample."""
        rows = self.between(time, time)
        return next(iter(self.typed(rows if len(rows) else self.rows[:1])), None)
