"""Looks up the operator, dtype and shape of a block, and puts them into words."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gpuviz.analysis import frameworks
from gpuviz.analysis.arrays import distinct_rows
from gpuviz.core.array_types import Blocks, Indexes
from gpuviz.session.tables.rows import DEFAULT_ORIGIN
from gpuviz.session.tables.versions import Table
from gpuviz.session.trace import Trace
from gpuviz.terminal import as_unicode

from .labels import labels_of
from .owners import owners_of

_NEARLY_ALL = 0.95  # An owner is shown with one dtype and shape if those have this share of its bytes.


class Tensor(NamedTuple):
    """What a block holds. Each field is None if it is unknown."""

    operator: str | None = None
    dtype: str | None = None
    shape: tuple[int, ...] | None = None

    @property
    def form(self) -> str:
        """For example `float32 [8, 1024]`. It is empty if neither part is known."""
        return " ".join(filter(None, [self.dtype, None if self.shape is None else str(list(self.shape))]))

    @property
    def text(self) -> str:
        return " from ".join(filter(None, [self.form, self.operator]))

    @property
    def elements(self) -> int | None:
        return None if self.shape is None else math.prod(self.shape)


def _tensor(operator: object, dtype: object, shape: Iterable[int] | None) -> Tensor:
    names = (None if name is None else as_unicode(str(name)) for name in (operator, dtype))
    return Tensor(next(names), next(names), None if shape is None else tuple(map(int, shape)))


def size_of(dtype: str, shape: Iterable[int]) -> int:
    """The bytes of one element. A dtype's name gives its bits, as in bfloat16, except for bool."""
    return math.prod(shape) * int(re.findall(r"\d+", f"{dtype} 8")[0]) // 8


def _from_generated_code(trace: Trace, owner: int, requested: int) -> Tensor:
    """Inductor allocates without an operator, but its line spells out the shape."""
    described = owners_of(trace)[owner]
    lines = described.generated_lines
    # In a file with no shapes, every block of a compiled backward pass has the forward pass's first line.
    is_own_line = lines and (described.phase != "backward" or trace.notes.shapes)
    if is_own_line and (found := frameworks.INDUCTOR_BUFFER.match(lines[-1].text or "")):
        shape = list(map(int, re.findall(r"\d+", found[1])))
        return _tensor(None, found[2], shape) if size_of(found[2], shape) == requested else Tensor()
    return Tensor()


def _is_made_in(trace: Trace, owner: int, code: frameworks.Code) -> bool:
    last = owners_of(trace)[owner].stack[-2:]  # Before Python 3.12, a comprehension has its own frame.
    return code.is_among(last)


def _gathered_weight(trace: Trace, requested: int) -> Tensor:
    """FSDP2 frees and refills a gathered weight's storage with no operator, so use its first allocation's shape."""

    def by_size() -> dict[int, Tensor]:
        found, rows = defaultdict[int, set[Tensor]](set), trace.notes.shapes.values()
        gathering = {n for n in {row.owner for row in rows} if _is_made_in(trace, n, frameworks.FSDP_FIRST_GATHER)}
        for row in rows:
            if row.owner in gathering:
                found[row.requested].add(_tensor(None, row.dtype, row.shape))
        return {size: forms.pop() for size, forms in found.items() if len(forms) == 1}

    return trace.cache.get(_gathered_weight, by_size, reads=Table.SHAPES | Table.NAMES).get(requested, Tensor())


def tensor_of(trace: Trace, owner: int, origin: int, requested: int) -> Tensor:
    """What the tracker learnt about the allocations with these fields."""
    notes = trace.notes
    number = notes.shape_numbers.get((owner, notes.origins.get(origin, DEFAULT_ORIGIN).turn, requested))
    if number is None:
        is_gathered = _is_made_in(trace, owner, frameworks.FSDP_LATER_GATHER)
        return _gathered_weight(trace, requested) if is_gathered else _from_generated_code(trace, owner, requested)
    row = notes.shapes[number]
    return _tensor(row.operator, row.dtype, row.shape)


def tensors_of(trace: Trace, blocks: Blocks) -> tuple[list[Tensor], Indexes]:
    """The different tensors among these blocks, and each block's index into them."""
    keys, index = distinct_rows(owner=blocks["owner"], origin=blocks["origin"], requested=blocks["requested"])
    tensors = [tensor_of(trace, *key) for key in keys.tolist()]
    for at, label in labels_of(trace, blocks).items():
        if label.shape is not None:
            tensors.append(_tensor(tensors[index[at]].operator, label.dtype, label.shape))
            index[at] = len(tensors) - 1
    return tensors, index


def forms_by_owner(trace: Trace, blocks: Blocks) -> dict[int, Counter[str]]:
    """Each owner's bytes by dtype and shape. Blocks whose form is unknown are left out."""
    found = defaultdict[int, Counter[str]](Counter)
    if trace.notes.shapes or trace.notes.tensors or trace.notes.compiled:
        tensors, index = tensors_of(trace, blocks)
        pairs, pair_of = np.unique(blocks["owner"].astype(np.int64) * len(tensors) + index, return_inverse=True)
        for pair, size in zip(pairs.tolist(), np.bincount(pair_of, blocks["size"]).tolist(), strict=True):
            if form := tensors[pair % len(tensors)].form:
                found[pair // len(tensors)][form] += int(size)
    return found


def main_tensor(trace: Trace, blocks: Blocks) -> str:
    """The dtype and shape that take most of these blocks' bytes, with a remark if there are others too."""
    tensors, index = tensors_of(trace, blocks)
    sizes = Counter[str]()
    for tensor, size in zip(tensors, np.bincount(index, blocks["size"], len(tensors)).tolist(), strict=True):
        if size:
            sizes[tensor.form] += size
    form, size = next(iter(sizes.most_common(1)), ("", 0))
    return f"{form} and others" if form and size < _NEARLY_ALL * sizes.total() else form
