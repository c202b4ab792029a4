"""Splits the live memory at a moment by role and by module."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import numpy as np

from gpuviz.analysis.attribution.module_names import layer_of
from gpuviz.analysis.attribution.owners import owners_of
from gpuviz.analysis.attribution.roles import ROLE_TABLES, ROLES, roles_of
from gpuviz.analysis.blocks.trimmed import blocks_at_peak
from gpuviz.core import NEVER
from gpuviz.core.array_types import Blocks
from gpuviz.session.tables.versions import Table
from gpuviz.session.trace import Trace
from gpuviz.units import format_size


class Part(NamedTuple):
    role: int
    bytes: int
    modules: list[tuple[str | None, int]]  # Each module's bytes, largest first.

    @property
    def name(self) -> str:
        return ROLES[self.role]


def composition(trace: Trace, device: int, blocks: Blocks, *, until: int = NEVER) -> list[Part]:
    """One part for each role among these blocks, largest first. Whatever happened after `until` is ignored."""
    roles, owners = roles_of(trace), owners_of(trace)
    role_of, sizes = roles.as_they_seemed(blocks, device, until), blocks["size"].copy()
    tally: dict[int, Counter[str | None]] = {}
    for index, (role, module) in roles.labelled(blocks).items():
        tally.setdefault(role, Counter())[owners.folded(module)] += int(sizes[index])
        sizes[index] = 0
    pairs, pair_of = np.unique(blocks["owner"].astype(np.int64) * len(ROLES) + role_of, return_inverse=True)
    for pair, size in zip(pairs.tolist(), np.bincount(pair_of, sizes, len(pairs)).tolist(), strict=True):
        if size:
            tally.setdefault(pair % len(ROLES), Counter())[owners[pair // len(ROLES)].folded_module] += int(size)
    parts = [Part(role, modules.total(), modules.most_common()) for role, modules in tally.items()]
    return sorted(parts, key=lambda part: -part.bytes)


def peak_composition(trace: Trace, device: int) -> list[Part] | None:
    """What a device's peak is made of. None if the events of that moment were lost."""

    def compute() -> list[Part] | None:
        blocks = blocks_at_peak(trace, device)
        return None if blocks is None else composition(trace, device, blocks)

    return trace.cache.get((peak_composition, device), compute, reads=ROLE_TABLES | Table.MODELS)


def largest_modules(part: Part, most: int = 3) -> str:
    return ", ".join(f"{module} {format_size(size)}" for module, size in part.modules[:most] if module)


def by_layer(parts: list[Part]) -> dict[str, Counter[str]]:
    """Each layer's bytes by role, largest layer first. What belongs to no module is left out."""
    layers: dict[str, Counter[str]] = {}
    for part in parts:
        for module, size in part.modules:
            if module:
                layers.setdefault(layer_of(module), Counter())[part.name] += size
    return {layer: layers[layer] for layer in sorted(layers, key=lambda layer: -layers[layer].total())}
