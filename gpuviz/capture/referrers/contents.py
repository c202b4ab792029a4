"""Says what a variable is and what it holds: its type, the role of each block, and its parts."""

from __future__ import annotations

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

from gpuviz.capture.torch_internals import BUFFERS, PARAMETERS, SUBMODULES, layout_of, local_part
from gpuviz.session.tables.variable_rows import VariablePart
from gpuviz.units import listed

from .objects import own_dict
from .plain_data import base_container
from .references import GRAPH
from .sharing import Block, Sharing, bytes_of

PARAMETER, GRADIENT, STATE, ACTIVATION = "parameters", "gradients", "optimizer state", "activations"
OTHER = "data and other"
MOST_ITEMS = 10
_DEEPEST = 200
_NOTABLE = 0.05  # A role with a smaller share of a row is not named in its type.


class Label(NamedTuple):
    role: str
    module: str
    tensor: int  # The id of one that lies in the block.


def type_of(torch: ModuleType, thing: Any) -> str:
    """Such as `float32 [8, 1024]`, `list of 30` or `GPT2Model`."""
    kind = type(thing)
    if issubclass(kind, torch.Tensor):
        with contextlib.suppress(RuntimeError, TypeError):  # A nested tensor has no shape.
            layout = layout_of(torch, thing)
            return f"{layout.dtype} {layout.shape}"
    return f"{kind.__name__} of {len(thing):,}" if base_container(kind) is kind else kind.__name__


class Contents:
    def __init__(self, torch: ModuleType, sharing: Sharing) -> None:
        self._torch, self._sharing, self._objects = torch, sharing, sharing.graph.objects
        self.optimizers = self._all(torch.optim.Optimizer)
        self.labels: dict[Block, Label] = {}
        paths = dict(reversed(list(self._weights())))
        for at, path in paths.items():
            self._label(at, PARAMETER, path)
        for at in sharing.blocks:
            if issubclass(type(self._objects[at]), torch.nn.Parameter):
                self._label(at, PARAMETER)
            for child, step in sharing.children[at]:
                if step == ".grad":
                    self._label(child, GRADIENT, paths.get(at, ""))
        for optimizer in self.optimizers:
            for parameter, state in self.states(optimizer):
                for value in state.values():
                    self._label(id(value), STATE, paths.get(id(parameter), ""))
        # A tensor that is no view comes first, since it has the block's own shape.
        for at in sorted(sharing.blocks, key=lambda at: any(step == "._base" for _, step in sharing.children[at])):
            self._label(at, ACTIVATION if self._is_in_a_graph(at) else OTHER)

    def _all(self, kind: type) -> list[Any]:
        return [self._objects[at] for at in self._sharing.children if issubclass(type(self._objects[at]), kind)]

    @staticmethod
    def states(optimizer: Any) -> list[tuple[Any, dict[Any, Any]]]:
        state = own_dict(optimizer).get("state")
        items = list(dict.items(state)) if state is not None and issubclass(type(state), dict) else []
        return [(parameter, dict(each)) for parameter, each in items if type(each) is dict]

    def _weights(self) -> Iterator[tuple[int, str]]:
        """Each parameter and buffer, with the path of its module."""

        def table(module: Any, name: str) -> list[tuple[Any, Any]]:
            found = own_dict(module).get(name)
            return list(dict.items(found)) if found is not None and issubclass(type(found), dict) else []

        modules, seen = self._all(self._torch.nn.Module), set[int]()
        inner = {id(child) for module in modules for _, child in table(module, SUBMODULES)}
        waiting = [(module, "") for module in modules if id(module) not in inner]
        for module, path in waiting:
            if id(module) not in seen and path.count(".") < _DEEPEST:
                seen.add(id(module))
                waiting += ((child, f"{path}.{name}".lstrip(".")) for name, child in table(module, SUBMODULES))
                own = (*table(module, PARAMETERS), *table(module, BUFFERS))
                yield from ((id(tensor), path or type(module).__name__) for _, tensor in own)

    def _label(self, tensor: int, role: str, module: str = "") -> None:
        for block in self._sharing.blocks.get(tensor, ()):
            self.labels.setdefault(block, Label(role, module, tensor))

    def _is_in_a_graph(self, tensor: int) -> bool:
        steps = {step for _, step in self._sharing.graph.referrers.get(tensor, ())}
        return steps == {GRAPH} or any(step == GRAPH for _, step in self._sharing.children[tensor])

    def form_of(self, block: Block) -> tuple[str | None, list[int] | None, bool | None]:
        """The dtype, the shape if a tensor fills the block, and whether that trains."""
        with contextlib.suppress(RuntimeError, TypeError):
            layout = layout_of(self._torch, local_part(self._objects[self.labels[block].tensor]))
            fills = layout.address == block.address and layout.bytes == block.requested
            return layout.dtype, layout.shape if fills else None, layout.trains
        return None, None, None

    def role_of(self, block: Block) -> str:
        return self.labels[block].role if block in self.labels else OTHER

    def roles_in_words(self, blocks: Iterable[Block]) -> str:
        sizes = Counter[str]()
        for block in blocks:
            sizes[self.role_of(block)] += block.size
        notable = [role for role, size in sizes.most_common() if size >= _NOTABLE * sizes.total()]
        return listed(["other tensors" if role == OTHER else role for role in notable]).removeprefix("other ")

    def by_role(self, blocks: Iterable[Block], suffix: str = "") -> list[VariablePart]:
        roles = defaultdict[str, list[Block]](list)
        for block in blocks:
            roles[self.role_of(block)].append(block)
        parts = (VariablePart(role + suffix, "", bytes_of(own), len(own)) for role, own in roles.items())
        return sorted(parts, key=lambda part: -part.bytes)

    def parts(self, at: int, blocks: set[Block]) -> list[VariablePart]:
        """Divide the `blocks` that an object reaches among its items.

        A block that two items reach counts for the first.
        """
        torch, sharing, kind = self._torch, self._sharing, type(self._objects[at])
        if issubclass(kind, (torch.nn.Module, torch.optim.Optimizer)):
            return self.by_role(blocks)
        left, seen, items = set(blocks), {at}, []
        starts = [(child, step) for child, step in sharing.children[at] if step != GRAPH]
        for child, step in [(at, "itself")] * (at in sharing.blocks) + starts:
            found = sharing.blocks[at] if step == "itself" else sharing.reach([child], seen, through_graphs=False)
            if own := left.intersection(found):
                left -= own
                items.append(
                    (bytes_of(own), len(own), "the tensor that it is a view of" if step == "._base" else step, child)
                )
        items.sort(key=lambda item: -item[0])
        parts = [
            VariablePart(step or "an item", type_of(torch, self._objects[child]), size, count)
            for size, count, step, child in items[:MOST_ITEMS]
        ]
        if rest := items[MOST_ITEMS:]:
            size, count = (sum(item[column] for item in rest) for column in (0, 1))  # type: ignore[misc]
            parts.append(VariablePart(f"{len(rest):,} more", "", size, count))
        parts += self.by_role(left, ", through its autograd graph")
        return [] if [part.name for part in parts] == ["itself"] else parts
