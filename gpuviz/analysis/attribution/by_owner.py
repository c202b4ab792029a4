"""Adds up a set of blocks by owner."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuviz.core import select
from gpuviz.core.array_types import Blocks

from .owners import Author, Owner, Owners


class OwnerTotal(NamedTuple):
    number: int  # Where several owners were merged, this is the largest one.
    owner: Owner
    bytes: int
    blocks: int


def by_owner(owners: Owners, blocks: Blocks) -> list[OwnerTotal]:
    """Each owner's bytes among these blocks, largest first."""
    numbers, index, counts = np.unique(blocks["owner"], return_inverse=True, return_counts=True)
    sizes = np.bincount(index, blocks["size"], len(numbers)).astype(np.int64)
    order = np.argsort(-sizes, kind="stable")
    rows = zip(numbers[order].tolist(), sizes[order].tolist(), counts[order].tolist(), strict=True)
    return [OwnerTotal(number, owners[number], size, count) for number, size, count in rows]


def by_site(totals: list[OwnerTotal]) -> list[OwnerTotal]:
    """Merge the owners that share a line, a folded module and a phase."""
    merged: dict[tuple[str, str | None, str | None], OwnerTotal] = {}
    for total in totals:
        key = total.owner.row
        first = merged.get(key)
        merged[key] = (
            first._replace(bytes=first.bytes + total.bytes, blocks=first.blocks + total.blocks) if first else total
        )
    return sorted(merged.values(), key=lambda total: -total.bytes)


def blocks_of_row(owners: Owners, blocks: Blocks, owner: Owner) -> Blocks:
    """The blocks that share this owner's row in a table."""
    alike = [number for number in np.unique(blocks["owner"]).tolist() if owners[number].row == owner.row]
    return select(blocks, np.isin(blocks["owner"], alike))


def call_path(owner: Owner) -> list[tuple[str, str]]:
    """An owner's path in the flame graph, as (name, source text): its lines outside torch, then its module."""
    lines = [line for line in owner.stack if line.author is not Author.TORCH] or owner.stack[-1:]
    steps = [(line.place, line.text or line.function) for line in lines] or [(owner.place, "")]
    return steps + ([(owner.folded_module, "module")] if owner.folded_module else [])
