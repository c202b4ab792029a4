"""Saves the models, gradients, optimizers and other tensors of this process, and puts them back after a trial."""

from __future__ import annotations

import gc
import itertools
import weakref
from collections import deque
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

from gpuviz.capture import torch_internals
from gpuviz.capture.referrers.objects import instances, subclasses
from gpuviz.trials.saved_storages import SavedStorages
from gpuviz.units import GIB, counted

_DEEPEST = 4  # L-BFGS keeps lists in a dict in a dict in its attributes.
_LARGEST_CONTAINER = 100_000  # A larger one is data.
_OTHER_TENSORS = GIB  # Tensors outside models are saved up to this size, or the models' own, as an EMA copy needs.
# These wrappers' attributes mirror state in C++ or in a compiler, which restoring them would not restore.
_WRAPPERS = ("torch.distributed.fsdp.fully_sharded", "torch.nn.parallel", "torch._dynamo")


class _Containers:
    """The contents of objects' attributes, and of the dicts, lists and sets in them."""

    def __init__(self, owners: list[Any]) -> None:
        self._saved: dict[int, tuple[Any, list[Any]]] = {}
        for owner in owners:
            self._save(vars(owner), _DEEPEST)

    def _save(self, container: Any, depth: int) -> None:
        is_plain = type(container).__module__ in ("builtins", "collections")
        if not (depth and is_plain and isinstance(container, dict | list | set | deque)):
            return
        if id(container) not in self._saved and len(container) <= _LARGEST_CONTAINER:
            self._saved[id(container)] = (
                container,
                list(container.items() if isinstance(container, dict) else container),
            )
            for value in self._values(container):
                self._save(value, depth - 1)

    def _values(self, container: Any) -> list[Any]:
        contents = self._saved[id(container)][1]
        return [value for _, value in contents] if isinstance(container, dict) else contents

    def values(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self._values(container) for container, _ in self._saved.values())

    def restore(self) -> None:
        for container, contents in self._saved.values():
            container.clear()
            if isinstance(container, dict):
                container.update(dict(contents))
            else:
                container.update(contents) if isinstance(container, set) else container.extend(contents)


class _Gradient(NamedTuple):
    """Enough to make a gradient again. Holding the tensor would keep memory that `zero_grad` frees in a real step."""

    storage: int
    dtype: Any
    device: Any
    layout: tuple[int, Any, Any]  # The offset, shape and strides.


def _stateful_objects(torch: ModuleType) -> list[Any]:
    bases = (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)
    found = instances(set().union(*map(subclasses, (*bases, torch.utils.data.DataLoader))))
    lazy = torch.nn.modules.lazy.LazyModuleMixin  # Its first call changes its class, which cannot be undone.
    return [each for each in found if not type(each).__module__.startswith(_WRAPPERS) and not isinstance(each, lazy)]


class TrainingState:
    def __init__(self, torch: ModuleType) -> None:
        self._torch = torch
        gc.collect()
        self._containers = _Containers(_stateful_objects(torch))
        self._optimizers = weakref.WeakSet(instances(subclasses(torch.optim.Optimizer)))
        with torch_internals.plain_tensor_calls(torch):
            self._save_tensors(instances(subclasses(torch.Tensor)))

    def _storage(self, tensor: Any) -> Any:
        """None for a tensor with no memory of its own. The search finds a wrapper's inner tensors separately."""
        is_plain = isinstance(tensor, self._torch.Tensor) and torch_internals.is_plain_tensor(self._torch, tensor)
        return tensor.untyped_storage() if is_plain and torch_internals.storage_address(self._torch, tensor) else None

    def _save_tensors(self, tensors: list[Any]) -> None:
        is_lazy, in_models = self._torch.nn.parameter.is_lazy, {id(each) for each in self._containers.values()}
        tensors = [each for each in tensors if not is_lazy(each)]
        weights = [
            each
            for each in tensors
            if each.is_leaf and (each.requires_grad or isinstance(each, self._torch.nn.Parameter))
        ]
        gradients = [each.grad for each in weights if each.grad is not None]
        needed = [*weights, *gradients, *(each for each in tensors if id(each) in in_models)]
        storages = self._storages_of(part for each in needed for part in torch_internals.inner_tensors(each))
        budget = max(_OTHER_TENSORS, sum(each.nbytes() for each in storages.values()))
        for key, storage in sorted(self._storages_of(tensors).items(), key=lambda item: item[1].nbytes()):
            if key not in storages and (budget := budget - storage.nbytes()) >= 0:
                storages[key] = storage
        numbers = {key: number for number, key in enumerate(storages)}
        self._saved = SavedStorages(self._torch, list(storages.values()))
        self._storages = list(map(weakref.ref, storages.values()))
        # An update such as `p.data = p.data - step` gives a weight another storage.
        self._weights = [
            (each, each.data if self._storage(each) is not None else None, each.requires_grad) for each in weights
        ]
        self._gradients = [self._describe(each.grad, numbers) for each in weights]
        unsaved = (each for each in tensors if (own := self._storage(each)) is not None and id(own) not in numbers)
        self._unsaved = [(weakref.ref(each), torch_internals.times_changed(each)) for each in unsaved]

    def _storages_of(self, tensors: Any) -> dict[int, Any]:
        return {id(storage): storage for storage in map(self._storage, tensors) if storage is not None}

    def _describe(self, gradient: Any, numbers: dict[int, int]) -> Any:
        if gradient is None or (storage := self._storage(gradient)) is None:
            return gradient.to("cpu", copy=True) if gradient is not None and gradient.is_sparse else gradient
        layout = gradient.storage_offset(), gradient.shape, gradient.stride()
        return _Gradient(numbers[id(storage)], gradient.dtype, gradient.device, layout)

    def _gradient(self, weight: Any, saved: Any, storages: list[Any]) -> Any:
        if not isinstance(saved, _Gradient):
            return saved.to(weight.device) if saved is not None and saved.is_sparse else saved
        if storages[saved.storage] is None:
            storages[saved.storage] = self._torch.UntypedStorage(
                self._saved.size_of(saved.storage), device=saved.device
            )
        return self._torch.empty(0, dtype=saved.dtype, device=saved.device).set_(storages[saved.storage], *saved.layout)

    def restore(self) -> list[str]:
        """Returns a note if something could not be put back."""
        self._containers.restore()
        for made in set(instances(subclasses(self._torch.optim.Optimizer))).difference(self._optimizers):
            vars(made).get("state", {}).clear()  # A trainer keeps the optimizer that it made, and would go on from it.
        with torch_internals.plain_tensor_calls(self._torch):
            for weight, data, requires_grad in self._weights:
                weight.grad = None
                if data is not None:
                    weight.data, weight.requires_grad = data, requires_grad
            storages = [each() for each in self._storages]
            for (weight, _, _), saved in zip(self._weights, self._gradients, strict=True):
                weight.grad = self._gradient(weight, saved, storages)
            for number, storage in enumerate(storages):
                if storage is not None:
                    self._saved.restore(number, storage)
        self._saved.close()
        alive = [(tensor, times) for each, times in self._unsaved if (tensor := each()) is not None]
        changed = sum(torch_internals.times_changed(tensor) != times for tensor, times in alive)
        return [
            f"The trial changed {counted(changed, 'tensor')} outside any model, too large to save and restore."
        ] * bool(changed)
