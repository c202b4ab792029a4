"""A device's allocations as a list of blocks with lifetimes, which a prediction can change and then replay.

A position is a block's index in that list. A block `end`s at the position of the first allocation after its free. Every
change renumbers the blocks, so changes compose in any order.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuviz.analysis.attribution.owners import Author, Owner, owners_of
from gpuviz.analysis.attribution.shapes import Tensor
from gpuviz.core import record_type, select
from gpuviz.core.array_types import Indexes, Integers, Mask, Record, Sizes
from gpuviz.session.tables.model_rows import ModuleFacts
from gpuviz.session.tables.rows import PHASES
from gpuviz.session.tables.series import Samples
from gpuviz.session.tables.step_rows import Call
from gpuviz.session.tables.variable_rows import UnusedRow
from gpuviz.session.trace import Trace

from .models import Models

NO_PHASE, FORWARD, BACKWARD, OPTIMIZER = range(len(PHASES))
FOREVER = 1 << 40
# The roles of entries that allocate nothing, and only mark an event's position.
STEP_ENDS, CACHE_EMPTIED = -1, -2

PlannedRecord = Record[Literal["planned"]]  # One block of a workload.
PlannedBlocks = NDArray[PlannedRecord]
PLANNED: np.dtype[PlannedRecord] = record_type(
    **dict.fromkeys(("requested", "time", "start", "end", "done"), "i8"),  # `done` is the completion of the free.
    **dict.fromkeys(("owner", "origin", "role", "phase", "module", "tensor", "call"), "i4"),
    # The shares of its size that grow with the batch and with its square, and the least and most of the first.
    **dict.fromkeys(("linear", "square", "least", "most"), "f8"),
    is_unused="?",  # Only variables that the job would not have read again hold it.
)


class Peak(NamedTuple):
    bytes: int
    position: int


class Insertion(NamedTuple):
    """Blocks that go just before a position, in the order of their own `start`s."""

    before: int
    blocks: PlannedBlocks
    is_brief: Mask  # These end within the insertion, and their `end` is numbered like its `start`s.


def free_at(blocks: PlannedBlocks, chosen: Mask | Indexes | slice | int, position: Integers | int) -> None:
    blocks["end"][chosen] = blocks["done"][chosen] = position


def new_blocks(sizes: Iterable[float], role: int, phase: int, **fields: int) -> PlannedBlocks:
    """New blocks, numbered from 0 and never freed."""
    requested = list(sizes)
    blocks = np.zeros(len(requested), PLANNED)
    columns = {"requested": requested, "start": np.arange(len(blocks)), "role": role, "phase": phase, **fields}
    for name, column in (columns | {"end": FOREVER, "done": FOREVER}).items():
        blocks[name] = column
    return blocks


def _site(owner: Owner) -> object:
    """An owner without the user's outer calls or line numbers, so that it is the same in another cell or recording."""
    callers = owner.call_site or owner.stack
    first = max((n for n, line in enumerate(callers) if line.author is Author.USER), default=0)
    lines = tuple(
        (line.function, re.sub(r"\b\d+\b", "0", line.text or "") or line.line) for line in owner.stack[first:]
    )
    return lines, owner.module, owner.phase


@dataclass(frozen=True)
class Workload:
    trace: Trace
    device: int
    blocks: PlannedBlocks
    models: Models  # Indexed by a block's `module`.
    # Indexed by a block's `tensor`. The first is unknown, and the last stands for an estimated loss.
    tensors: list[Tensor]
    # Indexed by a block's `call`, which is the latest call to have begun. The first stands for none.
    calls: Samples[Call]
    inputs: Mapping[int, list[Tensor]]  # Indexed by a call's `inputs`.
    unused: tuple[UnusedRow, ...] = ()  # The variables that keep the unused blocks, the largest first.

    def with_blocks(self, *parts: PlannedBlocks, **changes: Any) -> Workload:
        """The positions in `parts` may have gaps and ties. Of tied blocks, the one that is given first comes first."""
        blocks = np.concatenate(parts)
        blocks = blocks.take(np.argsort(blocks["start"], kind="stable"))
        keys, blocks["start"] = blocks["start"].copy(), np.arange(len(blocks))
        for name in ("end", "done"):
            renumbered = np.maximum(np.searchsorted(keys, blocks[name]), blocks["start"] + 1)
            blocks[name] = np.where(blocks[name] >= FOREVER, FOREVER, renumbered)
        blocks["time"] = np.maximum.accumulate(blocks["time"])
        return replace(self, blocks=blocks, **changes)

    def with_inserted(self, blocks: PlannedBlocks, insertions: list[Insertion]) -> Workload:
        """`blocks` are some of this workload's. Whatever is freed at a position is freed before an insertion there."""
        insertions = sorted(insertions, key=lambda each: each.before)
        places, counts = (
            [each.before for each in insertions],
            np.cumsum([0, *(len(each.blocks) for each in insertions)]),
        )

        def moved(positions: Integers, side: Literal["left", "right"]) -> Integers:
            return positions + counts[np.searchsorted(places, positions, side)]

        parts = [blocks.copy()]
        parts[0]["start"] = moved(blocks["start"], "right")
        parts[0]["end"], parts[0]["done"] = moved(blocks["end"], "left"), moved(blocks["done"], "left")
        for (before, added, is_brief), offset in zip(insertions, counts.tolist(), strict=False):
            parts.append(copy := added.copy())
            own_ends = before + offset + np.searchsorted(added["start"], added["end"])
            free_at(
                copy, slice(None), np.where(is_brief, own_ends, moved(np.maximum(added["end"], before + 1), "left"))
            )
            copy["start"], copy["time"] = before + offset + np.arange(len(added)), 0
        return self.with_blocks(*parts)

    def since(self, position: int) -> Workload:
        """The workload as if the recording had begun there."""
        blocks = select(self.blocks, self.blocks["done"] > position)
        blocks["phase"][is_older := blocks["start"] < position] = NO_PHASE
        blocks["time"][is_older], blocks["call"][is_older] = self.blocks["time"][position], 0
        return self.with_blocks(blocks)

    def owner(self, number: int) -> Owner:
        return owners_of(self.trace)[int(number)]

    def position(self, time: int) -> int:
        """The position of the first allocation after that time."""
        return int(np.searchsorted(self.blocks["time"], time, "right"))

    def live_at(self, position: int) -> Mask:
        """A mask of the blocks that are live just after that position."""
        return (self.blocks["start"] <= position) & (self.blocks["end"] > position)

    def handed_to(self, position: int) -> Mask:
        """A mask of the blocks that are live just before that position."""
        return (self.blocks["start"] < position) & (self.blocks["end"] > position)

    def levels(self) -> Sizes:
        """The live requested bytes at each position."""
        count, sizes = len(self.blocks), self.blocks["requested"]
        freed = np.bincount(np.minimum(self.blocks["end"], count), sizes, count + 1)[:count]
        return np.cumsum(sizes - freed.astype(np.int64))

    def peak(self, start: int = 0, end: int = FOREVER) -> Peak:
        levels = self.levels()[start:end]
        return Peak(int(levels.max()), start + int(levels.argmax())) if len(levels) else Peak(0, start)

    def needed(self, start: int = 0) -> Peak:
        """The peak without the unused blocks."""
        blocks = self.blocks.copy()
        blocks["requested"][blocks["is_unused"]] = 0
        return replace(self, blocks=blocks).peak(start)

    def sites(self) -> tuple[list[object], Indexes]:
        """The different places that allocate, and each block's index into them."""
        numbers, index = np.unique(self.blocks["owner"], return_inverse=True)
        found: dict[object, int] = {}
        of_owner = [found.setdefault(_site(self.owner(number)), len(found)) for number in numbers.tolist()]
        return list(found), np.array(of_owner, int)[index]

    def made_by(self, is_chosen: Callable[[Owner], bool]) -> Mask:
        """A mask of the blocks whose owner is chosen."""
        return owners_of(self.trace).mask(self.blocks["owner"], is_chosen)

    def step_ends(self) -> Indexes:
        return np.flatnonzero(self.blocks["role"] == STEP_ENDS)

    def call_starts(self) -> Indexes:
        return np.flatnonzero((np.diff(self.blocks["call"], prepend=0) != 0) & (self.blocks["call"] > 0))

    def passes(self) -> Indexes:
        """The first forward block of each pass. A pass includes its backward pass and optimizer."""
        phased = np.flatnonzero(self.blocks["phase"] != NO_PHASE)
        is_forward = self.blocks["phase"][phased] == FORWARD
        return phased[is_forward & ~np.append(False, is_forward[:-1])]

    def facts_of(self, call: int) -> list[ModuleFacts]:
        """The recorded facts about each module of the model that was called. An old file has none."""
        tree = () if self.models.is_coarse else self.models[self.calls["module"][call]].tree
        return list(filter(None, (self.trace.notes.module_facts.get(module.number) for module in tree)))

    def inputs_of(self, call: int) -> list[Tensor]:
        return self.inputs.get(int(self.calls["inputs"][call]), [])
