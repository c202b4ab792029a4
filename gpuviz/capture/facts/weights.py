"""Describes a module's own parameters as whole weights, however they are sharded or packed."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from types import ModuleType
from typing import Any

from gpuviz.capture import torch_internals
from gpuviz.capture.referrers.objects import own_dict
from gpuviz.capture.torch_internals import PARAMETERS
from gpuviz.session.tables.model_rows import ParameterFacts


class Weights:
    def __init__(self, torch: ModuleType, modules: list[Any]) -> None:
        self._torch = torch
        self._shards = torch_internals.shards_of_gathered()
        self._flattened: dict[int, dict[str, ParameterFacts]] = defaultdict(dict)  # By the module's id, and the name.
        for module in modules:
            for part in torch_internals.flattened_parameters(own_dict(module)):
                self._flattened[id(part.module)][part.name] = self._describe_part(part)

    def of(self, module: object) -> list[ParameterFacts]:
        flattened = self._flattened.get(id(module), {})
        found = list(flattened.values())
        for name, tensor in list(own_dict(module).get(PARAMETERS, {}).items()):
            if tensor is not None and name not in flattened and name != torch_internals.FLAT_PARAMETER:
                # A nested tensor has no shape, and a tracer's has a symbolic one. They must not hide the others.
                with contextlib.suppress(RuntimeError, TypeError):
                    found.append(self._describe(self._shards.get(id(tensor), tensor)))
        return found

    def _describe(self, tensor: Any) -> ParameterFacts:
        whole = torch_internals.layout_of(self._torch, tensor)
        parts = [torch_internals.layout_of(self._torch, part) for part in self._storing(tensor)] or [whole]
        largest = max(parts, key=lambda part: part.bytes)
        # bitsandbytes packs a 4-bit weight into one column, and keeps its shape beside it.
        unpacked = own_dict(own_dict(tensor).get("quant_state")).get("shape")
        shape = list(unpacked) if isinstance(unpacked, tuple | list) else whole.shape
        if any(type(size) is not int for size in shape):
            raise TypeError("the shape is symbolic")
        size, shards = sum(part.bytes for part in parts), torch_internals.shard_count(tensor)
        return ParameterFacts(largest.address, largest.device, size, largest.dtype, shape, whole.trains, shards)

    def _storing(self, tensor: Any) -> list[Any]:
        """The plain tensors inside a wrapper, such as a DTensor or one of torchao's. A plain tensor has none."""
        if not torch_internals.is_wrapper(self._torch, tensor):
            return []
        inside = [torch_internals.local_part(tensor), *own_dict(tensor).values()]
        tensors = {
            id(each): each for each in inside if issubclass(type(each), self._torch.Tensor) and each is not tensor
        }
        return [part for each in tensors.values() for part in self._storing(each) or [each]]

    def _describe_part(self, part: torch_internals.FlattenedParameter) -> ParameterFacts:
        shard = torch_internals.layout_of(self._torch, part.shard)
        address = shard.address + part.offset * shard.itemsize if shard.address and part.elements else 0
        size = part.elements * shard.itemsize
        return ParameterFacts(address, shard.device, size, shard.dtype, part.shape, part.trains, part.shards)
