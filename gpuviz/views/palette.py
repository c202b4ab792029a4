"""Colours. They read on light and dark backgrounds, and colour-blind people can tell them apart."""

from __future__ import annotations

import numpy as np

from gpuviz.analysis.attribution.roles import Roles
from gpuviz.analysis.blocks.grouping import UNKNOWN, Grouping
from gpuviz.core import Replay
from gpuviz.core.array_types import Blocks, Levels, Numbers, OwnerNumbers, Sizes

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
FREE = "#8c94a038"
PENDING = "#8c5a2b"
REGISTERED = "#1a9e6c"
INK = "#777f89"
OUTSIDE = "#b08d5747"
ALARM = "#e5484d"
PREDICTED = "#8b4dff"
CURSOR = "#d6409f"
PINNED_HELD, PINNED_IN_USE = OWNERS[4], OWNERS[0]
HOST_RESIDENT, HOST_CHILDREN, HOST_SHARED = OWNERS[OTHER], OWNERS[1], OWNERS[3]
LATE, RANK_MEMORY = OWNERS[5], OWNERS[0]
# Red is only for the ranks to blame. A call fails on those that waited too.
LANE_STATES = (OWNERS[OTHER], OWNERS[1], OWNERS[0], "#6b5b95", TINTS[4])  # In the order of analysis.ranks.lanes.STATES.
LANE_MARKS = ("#d42a35", "#d42a35", "#f7e3b0", LANE_STATES[1], LANE_STATES[3])  # For the kinds in analysis.ranks.marks.


class ShownRoles(Grouping):
    """Judging a chunk's blocks takes longer than a frame, so a first frame gives each block its owner's usual role."""

    def __init__(self, roles: Roles) -> None:
        super().__init__()
        self.roles, self.names = roles, roles.names
        self.begin_frame(in_a_hurry=False)

    def begin_frame(self, *, in_a_hurry: bool) -> None:
        self._in_a_hurry, self.has_guessed = in_a_hurry, False
        self._follow()

    def _follow(self) -> None:
        self.of_owner, self.version = self.roles.of_owner, self.roles.version

    def stack(self, replay: Replay, samples: Levels, kept: int) -> tuple[Numbers, Sizes]:
        if self._in_a_hurry and not self.roles.has_judged(replay):
            self.has_guessed = True
            return super().stack(replay, samples, kept)
        stacked = self.roles.stack(replay, samples, kept)
        self._follow()
        return stacked

    def of_blocks(self, blocks: Blocks, device: int) -> Numbers:
        return self.of(blocks["owner"]) if self.has_guessed else self.roles.of_blocks(blocks, device)


class Palette:
    """Gives the largest groups a colour each, which a group keeps while it stays among them. A role's is fixed."""

    def __init__(self, grouping: Grouping) -> None:
        self.grouping = grouping
        self.is_fixed = isinstance(grouping, ShownRoles)
        self.slots = dict(enumerate(map(ROLE_SLOTS.__getitem__, grouping.names))) if self.is_fixed else {}
        self.bands = len(self.slots) or BANDS

    @property
    def is_provisional(self) -> bool:
        """Whether this frame's colours are to be corrected by the next."""
        return isinstance(self.grouping, ShownRoles) and self.grouping.has_guessed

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
