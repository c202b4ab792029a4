"""Who holds a set of blocks: as ranked rows, and as a tree for the flame graph."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..core import Rows
from .owners import Owner, Owners, Source


class Holding(NamedTuple):
    number: int  # of the largest owner in it, which stands for the rest
    owner: Owner
    bytes: int
    blocks: int


def by_owner(owners: Owners, blocks: Rows) -> list[Holding]:
    """Largest first."""
    numbers, index, counts = np.unique(blocks["owner"], return_inverse=True, return_counts=True)
    sizes = np.bincount(index, blocks["size"], len(numbers)).astype(np.int64)
    order = np.argsort(-sizes, kind="stable")
    rows = zip(numbers[order].tolist(), sizes[order].tolist(), counts[order].tolist(), strict=True)
    return [Holding(number, owners[number], size, count) for number, size, count in rows]


def by_site(holdings: list[Holding]) -> list[Holding]:
    merged: dict[tuple[str, str | None, str | None], Holding] = {}
    for holding in holdings:
        key = holding.owner.row
        first = merged.get(key)
        merged[key] = (
            first._replace(bytes=first.bytes + holding.bytes, blocks=first.blocks + holding.blocks)
            if first
            else holding
        )
    return sorted(merged.values(), key=lambda holding: -holding.bytes)


@dataclass
class Branch:
    number: int  # of its largest owner
    text: str = ""
    bytes: int = 0
    children: dict[str, Branch] = field(default_factory=dict)


def steps_of(owner: Owner) -> list[tuple[str, str]]:
    """Its path in the flame graph: the lines outside torch, ending in the module."""
    lines = [line for line in owner.stack if line.source is not Source.TORCH] or owner.stack[-1:]
    steps = [(line.place, line.text or line.function) for line in lines] or [(owner.place, "")]
    return steps + ([(owner.folded_module, "module")] if owner.folded_module else [])


def call_tree(holdings: list[Holding]) -> Branch:
    root = Branch(0)
    for number, owner, size, _ in holdings:
        branch = root
        branch.bytes += size
        for name, text in steps_of(owner):
            branch = branch.children.get(name) or branch.children.setdefault(name, Branch(number, text))
            branch.bytes += size
    return root
