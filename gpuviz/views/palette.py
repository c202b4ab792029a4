"""Colours. They read on light and dark backgrounds, and colour-blind people can tell them apart."""

from __future__ import annotations

import numpy as np

from gpuviz.analysis.attribution.roles import Roles
from gpuviz.analysis.blocks.grouping import UNKNOWN, Grouping
from gpuviz.core.array_types import Blocks, Numbers, OwnerNumbers

# Okabe and Ito's palette, then three more for the rarer roles, then grey for everyone else.
OWNERS = (
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#e3d534"),
    *("#a8326e", "#117788", "#8fdcc8", "#8d95a0"),
)
# To go behind dark text.
TINTS = (
    *("#7fb8d8", "#f2cf7f", "#7fceb9", "#e5bcd3", "#aad9f4", "#eaae7f", "#f1ea99"),
    *("#d398b6", "#88bbc3", "#c7ede3", "#c6cacf"),
)
BANDS, OTHER = 7, len(OWNERS) - 1
# A role has the same colour everywhere. They are listed as they are stacked, with the steadiest first.
ROLE_SLOTS = {
    **{"parameters": 0, "optimizer state": 2, UNKNOWN: OTHER, "workspace": 9, "communication": 8},
    **{"data and other": 6, "gradients": 3, "cast weights": 4, "kv cache": 7, "activations": 1, "temporaries": 5},
}
ROLE_COLOURS = {role: OWNERS[slot] for role, slot in ROLE_SLOTS.items()}
FREE = "#8c94a026"
PENDING = "#8c5a2b"
REGISTERED = "#1a9e6c"
INK = "#777f89"
OUTSIDE = "#b08d5747"
ALARM = "#e5484d"
PREDICTED = "#8b4dff"
CURSOR = "#d6409f"
PINNED_HELD, PINNED_IN_USE = OWNERS[4], OWNERS[0]
LATE, RANK_MEMORY = OWNERS[5], OWNERS[0]
LANE_STATES = (OWNERS[OTHER], OWNERS[1], OWNERS[0], ALARM)  # In the order of analysis.ranks.lanes.STATES.


class Palette:
    """Gives the largest groups a colour each. A group keeps its colour while it stays among them. A role always does."""

    def __init__(self, grouping: Grouping) -> None:
        self.grouping = grouping
        self.is_fixed = isinstance(grouping, Roles)
        self.slots = dict(enumerate(map(ROLE_SLOTS.__getitem__, grouping.names))) if self.is_fixed else {}
        self.bands = len(self.slots) or BANDS

    def assign(self, groups: list[int]) -> None:
        if self.is_fixed:
            return
        self.slots = {group: slot for group, slot in self.slots.items() if group in groups}
        unused = [slot for slot in range(BANDS) if slot not in self.slots.values()]
        self.slots |= dict(zip((group for group in groups if group not in self.slots), unused, strict=False))

    def _of_groups(self, groups: Numbers) -> Numbers:
        by_group = np.full(len(self.grouping.names), OTHER, np.uint8)
        by_group[list(self.slots)] = list(self.slots.values())
        return by_group[groups]

    def slots_of(self, owners: OwnerNumbers) -> Numbers:
        return self._of_groups(self.grouping.of(owners))

    def slots_of_blocks(self, blocks: Blocks, device: int) -> Numbers:
        return self._of_groups(self.grouping.of_blocks(blocks, device))
