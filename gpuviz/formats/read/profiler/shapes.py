"""Works out a block's operator, dtype and shape from the operators that enclose its event in a profiler trace.

A trace holds only each operator's inputs. So a shape is given for the operators whose result follows from those, and
only if it accounts for the block's size.
"""

from __future__ import annotations

import contextlib
import json
import math
from typing import Any

import numpy as np

from gpuviz.units import MIB

Event = dict[str, Any]
Described = tuple[str | None, str | None, tuple[int, ...] | None]  # The operator, the dtype and the shape.

# Each dtype's name in a trace, its number in an operator's arguments, and its size.
_DTYPES = {
    "uint8": ("unsigned char", 0, 1), "int8": ("signed char", 1, 1), "int16": ("short int", 2, 2),
    "int32": ("int", 3, 4), "int64": ("long int", 4, 8), "float16": ("c10::Half", 5, 2), "float32": ("float", 6, 4),
    "float64": ("double", 7, 8), "bool": ("bool", 11, 1), "bfloat16": ("c10::BFloat16", 15, 2),
}  # fmt: skip
_BY_NAME = {name: dtype for dtype, (name, _, _) in _DTYPES.items()}
_BY_NUMBER = {str(number): dtype for dtype, (_, number, _) in _DTYPES.items()}
_ITEM_SIZES = {dtype: size for dtype, (_, _, size) in _DTYPES.items()}
_ONLY_ALLOCATE = ("aten::empty", "aten::new_empty", "aten::resize_")
_DTYPE_ARGUMENT = {"aten::empty": 1, "aten::empty_strided": 2}
_PRODUCTS = {"aten::mm": 0, "aten::bmm": 0, "aten::addmm": 1, "aten::baddbmm": 1}  # Where the two factors begin.
_ELEMENTWISE = {
    f"aten::{name}"
    for name in (
        *("add", "sub", "mul", "div", "neg", "pow", "exp", "log", "sqrt", "rsqrt", "sin", "cos", "tanh", "sigmoid"),
        *("gelu", "silu", "clamp_min", "_softmax", "_log_softmax", "threshold_backward", "gelu_backward"),
        *("silu_backward", "tanh_backward", "sigmoid_backward", "_softmax_backward_data", "_log_softmax_backward_data"),
    )
}


def _result(operator: Event) -> tuple[str | None, list[int] | None]:
    name, arguments = operator["name"], operator.get("args", {})
    dims, types, values = (arguments.get(key) or [] for key in ("Input Dims", "Input type", "Concrete Inputs"))
    tensors = [(shape, _BY_NAME[kind]) for shape, kind in zip(dims, types, strict=False) if kind in _BY_NAME and shape]
    if name in _DTYPE_ARGUMENT and values:
        return _BY_NUMBER.get(values[_DTYPE_ARGUMENT[name]] or "6"), json.loads(values[0])  # The default is float32.
    if name == "aten::resize_" and values:
        return _BY_NAME.get(types[0]), json.loads(values[1])
    if name in _PRODUCTS and dims:
        left, right = dims[_PRODUCTS[name] :][:2]
        return _BY_NAME.get(types[0]), [*left[:-1], right[-1]]
    if name in _ELEMENTWISE and len(dtypes := [*{dtype for _, dtype in tensors}]) == 1 and "float" in dtypes[0]:
        return dtypes[0], list(np.broadcast_shapes(*(shape for shape, _ in tensors)))
    return None, None


def describe(enclosing: list[Event], size: int, *, on_gpu: bool) -> Described:
    """`enclosing` are the ranges around the block's event, outermost first. A GPU's `size` has been rounded up."""
    operators = [event for event in enclosing if event["name"].startswith("aten::")]
    if not operators:
        return None, None, None
    working = [event for event in operators if not event["name"].startswith(_ONLY_ALLOCATE)] or operators[:1]
    with contextlib.suppress(ValueError, TypeError, LookupError):  # Old traces write their arguments in other ways.
        dtype, shape = _result(operators[-1])
        if dtype and shape is not None and len(shape) <= 12:
            needed = math.prod(sizes := tuple(map(int, shape))) * _ITEM_SIZES[dtype]
            if 0 <= size - needed <= (0 if not on_gpu else MIB + 511 if needed > MIB else 511):
                return working[-1]["name"], dtype, sizes
    return working[-1]["name"], None, None
