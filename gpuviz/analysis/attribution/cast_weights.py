"""Finds the 16-bit copies that autocast makes of 32-bit parameters."""

from __future__ import annotations

from collections import Counter

import numpy as np

from gpuviz.analysis import frameworks
from gpuviz.core.array_types import Blocks
from gpuviz.session.trace import Trace

from .owners import owners_of
from .shapes import tensor_of

_TIED = ""  # Stands for a module that shares the model's largest parameter, as a language model's head does.


def cast_weights(trace: Trace, blocks: Blocks, parameters: dict[int, str]) -> list[int]:
    """The indexes of those copies among `blocks`. `parameters` has the module of each parameter, by its index."""
    shapes: dict[tuple[str, int], list[list[int] | None]] = {}  # By the module, and the size of a copy.
    largest = blocks["requested"][list(parameters)].max(initial=0)
    for index, module in parameters.items():
        label = trace.notes.tensors[int(blocks["address"][index])]
        keys = [module, _TIED] if blocks["requested"][index] == largest else [module]
        for key in keys if label.dtype in (None, "float32") else ():
            shapes.setdefault((key, int(blocks["requested"][index]) // 2), []).append(label.shape)
    owners, has_parameters = owners_of(trace), set(parameters.values())
    # A copy is made just before its line's result, so the next block has the same owner.
    followed = np.append(blocks["owner"][1:] == blocks["owner"][:-1], False)
    candidates = np.flatnonzero(followed & np.isin(blocks["requested"], [size for _, size in shapes]))

    def weights_like(number: int, origin: int, size: int) -> int:
        owner, tensor = owners[number], tensor_of(trace, number, origin, size)
        is_tied = owner.module not in has_parameters and frameworks.LINEAR_LAYER.is_among(owner.stack[-1:])
        known = shapes.get((_TIED if is_tied else owner.module or "?", size), [])
        if tensor.operator is None:
            return len(known) if owner.phase == "forward" else 0
        has_its_shape = tensor.shape is None or any(shape in (None, list(tensor.shape)) for shape in known)
        return len(known) if has_its_shape and tensor.operator == frameworks.CAST else 0

    keys = blocks[["owner", "origin", "requested"]][candidates].tolist()
    most, calls = {key: weights_like(*key) for key in set(keys)}, np.cumsum(~followed)[candidates].tolist()
    # A call copies each weight once, and then its input, which may be of the same size.
    found, copied = [], Counter[tuple[int, int]]()
    for index, (owner, origin, size), call in zip(candidates.tolist(), keys, calls, strict=True):
        if copied[call, size] < most[owner, origin, size]:
            copied[call, size] += 1
            found.append(index)
    return found
