"""The groups by which the timeline stacks its blocks."""

from __future__ import annotations

import numpy as np

from gpuviz import core
from gpuviz.core import Replay
from gpuviz.core.array_types import Blocks, Levels, Numbers, OwnerNumbers, Sizes

UNKNOWN = "unknown or older than the recording"


class Grouping:
    """Sorts owners into numbered groups, such as by line. A group keeps its number as the recording grows."""

    def __init__(self) -> None:
        self.names = [UNKNOWN]
        self.of_owner: Numbers = np.zeros(1, np.int32)
        self.version = 0  # Rises when an owner moves to another group.
        self.renames = 0
        self._numbers = {UNKNOWN: 0}

    def number(self, name: str) -> int:
        if name not in self._numbers:
            self._numbers[name] = len(self.names)
            self.names.append(name)
        return self._numbers[name]

    def of(self, owners: OwnerNumbers) -> Numbers:
        return self.of_owner[np.where(owners < len(self.of_owner), owners, 0)]

    def of_blocks(self, blocks: Blocks, device: int) -> Numbers:
        return self.of(blocks["owner"])

    def stack(self, replay: Replay, samples: Levels, kept: int) -> tuple[Numbers, Sizes]:
        """The `kept` largest groups (padded with -1), and their live bytes at each sample."""
        return core.stack(replay.changes(samples), self.of_owner, len(samples), kept)
