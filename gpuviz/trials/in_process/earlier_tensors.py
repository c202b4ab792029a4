"""Copies a job's CPU models for a trial, since a recording sees no CPU tensor that is older than it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any

from gpuviz.capture import torch_internals
from gpuviz.capture.referrers.objects import attributes, instances, subclasses


def _held_by_models(torch: ModuleType) -> list[Any]:
    """Parameters, gradients, buffers and optimizers' state."""
    tables = [
        attributes(module).get(name, {})
        for module in instances(subclasses(torch.nn.Module))
        for name in (torch_internals.PARAMETERS, torch_internals.BUFFERS)
    ]
    for optimizer in instances(subclasses(torch.optim.Optimizer)):
        tables += [each for each in attributes(optimizer).get("state", {}).values() if isinstance(each, dict)]
    held = [each for table in tables for each in table.values() if isinstance(each, torch.Tensor)]
    held = [each for each in held if each.is_leaf and not torch.nn.parameter.is_lazy(each)]
    return list({id(each): each for each in (*held, *(each.grad for each in held if each.grad is not None))}.values())


def copy_into_view(torch: ModuleType, seen: Collection[int]) -> Callable[[], None]:
    """Returns a function that undoes the copy. `seen` has the addresses that a running recording knows already."""
    copies: dict[int, Any] = {}
    originals = []
    with torch_internals.plain_tensor_calls(torch):
        for tensor in _held_by_models(torch):
            address = torch_internals.is_plain_tensor(torch, tensor) and torch_internals.storage_address(torch, tensor)
            if address and address not in seen and tensor.is_cpu and not (tensor.is_quantized or tensor.is_inference()):
                if address not in copies:
                    copies[address] = tensor.untyped_storage().clone()
                originals.append((weakref.ref(tensor), tensor.data))
                layout = tensor.storage_offset(), tensor.shape, tensor.stride()
                tensor.data = tensor.new_empty(0).set_(copies[address], *layout)

    def undo() -> None:
        for reference, data in originals:
            if (tensor := reference()) is not None and tensor.device == data.device:
                tensor.data = data

    return undo
