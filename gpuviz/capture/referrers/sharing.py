"""Works out which of the job's variables lead to each block, and so what deleting any of them would free."""

from __future__ import annotations

import bisect
import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from gpuviz.capture import torch_internals
from gpuviz.core import CPU

from .references import GRAPH, References


class Block(NamedTuple):
    address: int
    device: int
    size: int
    requested: int


def bytes_of(blocks: Iterable[Block]) -> int:
    return sum(block.size for block in blocks)


def bits_of(mask: int) -> Iterator[int]:
    while mask:
        yield (lowest := mask & -mask).bit_length() - 1
        mask ^= lowest


class Blocks:
    """The allocator's live blocks. On the CPU, and under an allocator that lists none, each storage stands for one."""

    def __init__(self, torch: ModuleType, *, with_cpu: bool) -> None:
        self._torch, self._with_cpu = torch, with_cpu
        self.listed: list[Block] = []
        self.is_listed = False
        with contextlib.suppress(RuntimeError):
            for segment in torch.cuda.memory_snapshot() if torch.cuda.is_initialized() else ():
                live = (each for each in segment["blocks"] if each["state"] == "active_allocated")
                self.listed += (Block(b["address"], segment["device"], b["size"], b["requested_size"]) for b in live)
            self.is_listed = True
        self.listed.sort()
        self._starts = [block.address for block in self.listed]

    def at(self, address: int) -> Block | None:
        index = bisect.bisect_right(self._starts, address) - 1
        return self.listed[index] if index >= 0 and address < self._starts[index] + self.listed[index].size else None

    def of(self, thing: Any, address: int | None = None) -> list[Block]:
        """The blocks of a tensor or a storage. Its `address`, if known, saves a look at its storage."""
        if address and (block := self.at(address)):
            return [block]
        is_tensor = issubclass(type(thing), self._torch.Tensor)
        storages = torch_internals.storages_of(self._torch, thing) if is_tensor else [thing]
        return [block for storage in storages if (block := self._of_storage(storage))]

    def _of_storage(self, storage: Any) -> Block | None:
        device = storage.device
        if device.type == "cuda" and self.is_listed:
            return self.at(storage.data_ptr())
        if storage.nbytes() and (device.type == "cuda" or (device.type == "cpu" and self._with_cpu)):
            number = CPU if device.type == "cpu" else device.index
            return Block(storage.data_ptr(), number, storage.nbytes(), storage.nbytes())
        return None


class Sharing:
    """The part of a graph that leads to blocks. Objects are given by their ids, and sets of roots as bit masks."""

    def __init__(self, torch: ModuleType, graph: References, blocks: Blocks, roots: Sequence[Sequence[int]]) -> None:
        """A root can be several objects, as the traceback is."""
        self.graph, kinds = graph, (torch.Tensor, torch.UntypedStorage)
        self.blocks: dict[int, list[Block]] = {
            at: found
            for at, thing in graph.objects.items()
            if issubclass(type(thing), kinds) and (found := blocks.of(thing, graph.addresses.get(at)))
        }
        self.children: dict[int, list[tuple[int, str]]] = {at: [] for at in self.blocks}
        waiting = list(self.children)
        for child in waiting:
            for parent, label in graph.referrers.get(child, ()):
                if parent not in self.children:
                    self.children[parent] = []
                    waiting.append(parent)
                self.children[parent].append((child, label))
        self.masks = self._spread(roots)
        by_block = dict.fromkeys(blocks.listed, 0)
        for at, own in self.blocks.items():
            for block in own:
                by_block[block] = by_block.get(block, 0) | self.masks[at]
        self.groups = defaultdict[tuple[int, int], list[Block]](list)  # By device, and the roots that lead to them.
        for block, mask in by_block.items():
            self.groups[block.device, mask].append(block)

    def _parents_first(self, starts: Iterable[int]) -> list[int]:
        order, seen = [], set[int]()
        path = [(0, iter([(start, "") for start in starts]))]
        while path:
            if (child := next((at for at, _ in path[-1][1] if at not in seen), None)) is None:
                order.append(path.pop()[0])
            else:
                seen.add(child)
                path.append((child, iter(self.children[child])))
        return order[-2::-1]

    def _spread(self, roots: Sequence[Sequence[int]]) -> Counter[int]:
        masks = Counter[int]()
        for bit, objects in enumerate(roots):
            for at in filter(self.children.__contains__, objects):
                masks[at] |= 1 << bit
        order, has_changed = self._parents_first(masks), True
        while has_changed:  # Only a cycle needs another pass.
            has_changed = False
            for parent in order:
                for child, _ in self.children[parent]:
                    if masks[parent] & ~masks[child]:
                        masks[child], has_changed = masks[child] | masks[parent], True
        return masks

    def prefer_others_to(self, mask: int) -> None:
        """Count those roots only for the blocks that no other root leads to."""
        for device, own in [key for key in self.groups if key[1] & mask and key[1] & ~mask]:
            self.groups[device, own & ~mask] += self.groups.pop((device, own))

    def freed_with(self, mask: int) -> list[Block]:
        """The blocks that are freed if all those roots are deleted."""
        return [block for (_, own), blocks in self.groups.items() if own and not own & ~mask for block in blocks]

    def reach(self, starts: Iterable[int], seen: set[int], *, through_graphs: bool) -> list[Block]:
        """The blocks that those objects lead to, by way of none in `seen`. The objects on the way are added to it."""
        found, waiting = list[Block](), [at for at in starts if at in self.children]
        while waiting:
            if (at := waiting.pop()) not in seen:
                seen.add(at)
                found += self.blocks.get(at, ())
                waiting += (child for child, label in self.children[at] if through_graphs or label != GRAPH)
        return found

    def in_cycles(self) -> int:
        """The roots whose objects would outlive them until the next garbage collection."""
        referrers = Counter(child for children in self.children.values() for child, _ in children)
        waiting = [at for at in self.children if not referrers[at]]
        for at in waiting:
            for child, _ in self.children[at]:
                referrers[child] -= 1
                waiting += [] if referrers[child] else [child]
        mask = 0
        for at in +referrers:
            mask |= self.masks[at]
        return mask
