"""The job's models, as trees of modules with their weights. No decision here or later rests on a module's name."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from gpuviz.analysis import frameworks
from gpuviz.analysis.attribution.module_names import unwrapped
from gpuviz.analysis.attribution.shapes import size_of
from gpuviz.session.tables.model_rows import ParameterFacts
from gpuviz.session.tables.notes import Notes
from gpuviz.terminal import as_unicode


class Weight(NamedTuple):
    bytes: int  # On this rank.
    address: int = 0
    shape: tuple[int, ...] | None = None  # The unsharded shape.
    itemsize: int = 4
    trains: bool = True
    shards: int = 1
    is_here: bool = True  # Whether it is on the device.

    @property
    def elements(self) -> int:
        return self.bytes // self.itemsize


@dataclass(eq=False)
class Module:
    number: int = 0
    path: str = ""
    kind: str = ""
    builtin: str | None = None  # The class of torch.nn's that it is, or derives from.
    weights: list[Weight] = field(default_factory=list)
    checkpoint_method: str | None = None
    parent: Module | None = field(default=None, repr=False)
    children: list[Module] = field(default_factory=list, repr=False)

    @cached_property
    def lineage(self) -> list[Module]:
        """The outermost module first, and this one last."""
        return [*self.parent.lineage, self] if self.parent else [self]

    @cached_property
    def tree(self) -> list[Module]:
        return [self, *(module for child in self.children for module in child.tree)]

    @cached_property
    def all_weights(self) -> list[Weight]:
        return distinct(weight for module in self.tree for weight in module.weights)

    @cached_property
    def form(self) -> int:
        """Modules of one form make the same allocations for the same input."""
        weights = tuple((each.bytes, each.shape, each.trains) for each in self.weights)
        return hash((self.kind, weights, tuple(child.form for child in self.children)))

    @cached_property
    def trains(self) -> bool:
        """A model whose weights are not recorded is assumed to train."""
        return any(each.trains for each in self.all_weights) or not self.all_weights

    @property
    def own_bytes(self) -> int:
        return sum(each.bytes for each in self.weights)

    @property
    def is_container(self) -> bool:
        return self.builtin in frameworks.CONTAINERS


def distinct(weights: Iterable[Weight]) -> list[Weight]:
    """A weight that is tied counts once."""
    return list({weight.address or id(weight): weight for weight in weights}.values())


class Models:
    def __init__(self, modules: Iterable[Module] = (), *, is_coarse: bool = False) -> None:
        self.is_coarse = is_coarse  # Whether the models were inferred, from a file that does not record them.
        self._modules = {0: Module(), **{module.number: module for module in modules}}
        self._paths = {(each.lineage[0], unwrapped(each.path)): each for each in self._modules.values()}
        self.roots = [module for module in self._modules.values() if module.number and not module.parent]

    def __getitem__(self, number: int) -> Module:
        """Number 0 stands for no module."""
        return self._modules.get(int(number), self._modules[0])

    def named(self, path: str | None, near: int) -> Module:
        """The module at that path, in the same model as `near`. Compiled code runs as its outermost module."""
        known = self.roots[0] if self.is_coarse and self.roots and path else self[near]
        return known if path in (None, known.path) else self._paths.get((known.lineage[0], unwrapped(path)), known)

    @cached_property
    def weights(self) -> list[Weight]:
        return distinct(weight for root in self.roots for weight in root.all_weights)

    def without(self, addresses: list[int]) -> Models:
        """These models, except those whose weights all lie at the given addresses."""
        gone = [root for root in self.roots if addresses and {w.address for w in root.all_weights} <= set(addresses)]
        kept = (
            module
            for module in self._modules.values()
            if module.lineage[0] not in gone or not module.lineage[0].all_weights
        )
        return Models(kept, is_coarse=self.is_coarse) if gone else self

    def has(self, builtins: Iterable[str]) -> bool:
        return not set(builtins).isdisjoint(module.builtin for module in self._modules.values())


def _weight(facts: ParameterFacts, device: int) -> Weight:
    shape, itemsize = tuple(map(int, facts.shape)), max(size_of(facts.dtype, ()), 1)
    is_here = facts.device == device and bool(facts.address)
    return Weight(facts.bytes, facts.address, shape, itemsize, facts.trains, facts.shards, is_here)


def recorded_models(notes: Notes, device: int, called: Iterable[int], since: float = math.inf) -> Models:
    """The models with a module among `called`, and those that a heap search found on the device after that time."""
    modules = {}
    for number, row in notes.module_facts.items():
        name = as_unicode(notes.modules[number].name) if row.parent and number in notes.modules else ""
        weights = [_weight(ParameterFacts(*each[: len(ParameterFacts._fields)]), device) for each in row.parameters]
        modules[number] = Module(number, name, row.kind, row.builtin, weights, row.checkpoint_method)
    for row in sorted(notes.module_facts.values(), key=lambda row: row.place):
        if parent := modules.get(row.parent):
            modules[row.number].parent = parent
            parent.children.append(modules[row.number])
    # Going down from the roots leaves out any loop of parents in a damaged file.
    roots = [module for module in modules.values() if not module.parent]
    census = min((row for row in notes.censuses.values() if row.time >= since), default=None)
    ran, present = set(called), set(census.models if census else ())

    def counts(root: Module) -> bool:
        is_here = root.number in present and any(weight.is_here for weight in root.all_weights)
        return is_here or not ran.isdisjoint(module.number for module in root.tree)

    return Models(module for root in filter(counts, roots) for module in root.tree)
