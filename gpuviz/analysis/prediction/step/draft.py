"""An estimate of a step that ran out of memory, built by appending its remaining parts."""

from __future__ import annotations

from collections.abc import Iterable
from enum import IntEnum
from typing import TypeVar

import numpy as np

from gpuviz.analysis.prediction.recorded.workload import FOREVER, PlannedBlocks, Workload, free_at, new_blocks
from gpuviz.core.array_types import Indexes, Mask

Value = TypeVar("Value")


class Level(IntEnum):
    LOWER_BOUND = 0  # Only what is certain to come.
    LIKELY = 1
    HIGHEST = 2  # All that may come.

    def pick(self, lower_bound: Value, likely: Value, highest: Value) -> Value:
        return (lower_bound, likely, highest)[self]


class Draft:
    def __init__(self, workload: Workload, first: int, level: Level) -> None:
        """The step began at position `first`."""
        self.workload, self.first, self.level = workload, first, level
        self.blocks = workload.blocks.copy()
        self.origin = int(self.blocks["origin"][-1])
        self.assumptions: list[str] = []

    @property
    def now(self) -> int:
        return len(self.blocks)

    @property
    def live(self) -> Mask:
        return self.blocks["end"] >= FOREVER

    def in_step(self, phase: int) -> Mask:
        return (self.blocks["start"] >= self.first) & (self.blocks["phase"] == phase)

    def free(self, chosen: Mask | Indexes) -> None:
        free_at(self.blocks, chosen, np.minimum(self.blocks["end"][chosen], self.now))

    def append(self, blocks: PlannedBlocks) -> Indexes:
        """Append blocks, keeping their order and relative lifetimes. Returns their positions."""
        added, ends = blocks.copy(), self.now + np.searchsorted(blocks["start"], blocks["end"])
        free_at(added, slice(None), np.where(blocks["end"] >= FOREVER, FOREVER, ends))
        added["start"], added["time"], added["is_unused"] = self.now + np.arange(len(added)), 0, False
        added["call"] = np.where(added["call"] > 0, added["call"], self.blocks["call"][-1])
        self.blocks = np.concatenate([self.blocks, added])
        return added["start"]

    def add(self, sizes: Iterable[float], role: int, phase: int, module: int = 0, *, grows: bool) -> Indexes:
        shares = dict.fromkeys(("linear", "least", "most"), int(grows))
        kept = (size for size in sizes if size >= 1)
        return self.append(new_blocks(kept, role, phase, module=module, origin=self.origin, **shares))

    def finished(self) -> Workload:
        return self.workload.with_blocks(self.blocks)
