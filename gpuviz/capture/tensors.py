"""Looks at the job's objects without running any of its code."""

from __future__ import annotations

import gc
from types import ModuleType
from typing import Any


def subclasses(base: type) -> set[type]:
    found, waiting = set(), [base]
    while waiting:
        if (kind := waiting.pop()) not in found:
            found.add(kind)
            waiting += type.__subclasses__(kind)
    return found


def instances(kinds: set[type]) -> list[Any]:
    """An instance refers to its class. Unlike gc.get_objects(), this takes no reference to any tensor."""
    return [candidate for candidate in gc.get_referrers(*kinds) if type(candidate) in kinds]


def attributes(thing: object) -> dict[str, Any]:
    try:
        found = object.__getattribute__(thing, "__dict__")
    except Exception:
        return {}
    return dict(found) if type(found) is dict else {}


def storage_address(torch: ModuleType, tensor: Any) -> int | None:
    """None for what has no memory of its own: a meta, fake, sparse or wrapper tensor."""
    kind = type(tensor)
    if kind.__name__ == "DTensor":
        return storage_address(torch, getattr(tensor, "_local_tensor", None))
    if not issubclass(kind, torch.Tensor) or kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return None
    base = torch._C.TensorBase
    try:
        with torch._C.DisableTorchFunction():
            address = base.data_ptr(tensor)
            return address - base.storage_offset(tensor) * base.element_size(tensor) if address else None
    except RuntimeError:
        return None
