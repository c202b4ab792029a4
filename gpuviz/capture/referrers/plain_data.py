"""Tells that a batch of objects leads to no tensor, as a corpus does, with no Python-level work for each object."""

from __future__ import annotations

import functools
import gc
import itertools
import operator
from collections import deque
from collections.abc import Iterator, Sequence
from types import CodeType, ModuleType
from typing import Any

import numpy as np

from .objects import has_native

LEAVES = (str, bytes, int, float, bool, type(None), complex, CodeType, ModuleType, type, np.generic)
CONTAINERS = (list, tuple, dict, deque, set, frozenset)
_DEEPEST, _MOST_AT_ONCE = 6, 1 << 17
_HEAP_TYPE, _IMMUTABLE_TYPE, _HAS_REFERENCES = 1 << 9, 1 << 8, 1 << 14  # CPython's flags of a type.


def base_container(kind: type) -> Any:
    return next((base for base in CONTAINERS if issubclass(kind, base)), None)


def _is_written_in_python(kind: type) -> bool:
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def _of_kinds(things: Sequence[Any], kinds: set[type]) -> Iterator[Any]:
    return itertools.compress(things, map(kinds.__contains__, map(type, things)))


class PlainData:
    def __init__(self, torch: ModuleType) -> None:
        self._tensors = torch.Tensor, torch.UntypedStorage
        self._shape_of = functools.cache(self._work_out_shape)

    def _work_out_shape(self, kind: type) -> Any:
        """The container or array that it is, `object` for a plain instance, None for a leaf, and otherwise `Any`."""
        if issubclass(kind, self._tensors) or has_native(kind, "next_functions"):
            return Any
        if issubclass(kind, np.ndarray):
            return np.ndarray
        if issubclass(kind, LEAVES) or not kind.__flags__ & _HAS_REFERENCES:
            return None
        return base_container(kind) or (object if all(map(_is_written_in_python, kind.__mro__[:-1])) else Any)

    def is_all(self, things: Sequence[Any]) -> bool:
        """Whether none of the objects leads to a tensor.

        False also if they are too deep or too many to check cheaply.
        """
        for _ in range(_DEEPEST):
            by_shape: dict[Any, set[type]] = {}
            for kind in {kind for kind, _ in itertools.groupby(things, type)}:
                by_shape.setdefault(self._shape_of(kind), set()).add(kind)
            by_shape.pop(None, None)
            arrays = _of_kinds(things, by_shape.pop(np.ndarray)) if np.ndarray in by_shape else ()
            if Any in by_shape or any(map(operator.attrgetter("hasobject"), map(np.ndarray.dtype.__get__, arrays))):
                return False
            if not by_shape:
                return True
            sized = (shape for shape in by_shape if shape is not object)
            if sum(sum(map(shape.__len__, _of_kinds(things, by_shape[shape]))) for shape in sized) > _MOST_AT_ONCE:
                return False
            things = gc.get_referents(*_of_kinds(things, set().union(*by_shape.values())))
        return False
