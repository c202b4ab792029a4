"""Finds what varies among the inputs of a model's calls, and measures each call by it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuviz.analysis import frameworks
from gpuviz.core import select
from gpuviz.core.array_types import Integers, Mask
from gpuviz.session.tables.notes import Notes
from gpuviz.session.tables.series import Samples
from gpuviz.session.tables.step_rows import Call

from .shapes import Tensor

TOKENS = "tokens"
_IDS = ("int64", "int32")


class InputSizes(NamedTuple):
    calls: Samples[Call]
    sizes: Integers
    unit: str  # The words that follow a size in a sentence.
    place: int  # The index of the varying tensor among a call's inputs.

    def tensor(self, notes: Notes, index: int) -> Tensor:
        dtype, shape = notes.inputs[int(self.calls["inputs"][index])].tensors[self.place]
        return Tensor(None, str(dtype), tuple(shape))


def calls_like(calls: Samples[Call], module: int, grad: int, training: int) -> Samples[Call]:
    """The calls of that model in those modes, since training and evaluation need different memory for one input."""
    return select(calls, (calls["module"] == module) & (calls["grad"] == grad) & (calls["training"] == training))


def _has_a_table(notes: Notes, model: int) -> bool:
    found = new = {row.number for row in notes.module_facts.values() if row.builtin in frameworks.TABLES}
    while new := {notes.module_facts[number].parent for number in new & notes.module_facts.keys()} - found:
        found = found | new
    return model in found


def _in_full_batches(shapes: Integers) -> Mask:
    """Leave out an epoch's short last batch, which says nothing about how large inputs get."""
    is_full = shapes[:, 0] == shapes[:, 0].max()
    return is_full if 2 * is_full.sum() > len(shapes) else np.ones(len(shapes), bool)


def input_sizes(notes: Notes, calls: Samples[Call]) -> InputSizes | None:
    """Measure one model's calls by their first input tensor that varies. None if no input varies."""
    numbers = [number for number in np.unique(calls["inputs"]).tolist() if number in notes.inputs]
    calls = select(calls, np.isin(calls["inputs"], numbers))
    every, row_of = [notes.inputs[number].tensors for number in numbers], np.searchsorted(numbers, calls["inputs"])
    for place, (dtype, latest) in enumerate(every[row_of[-1]] if len(numbers) > 1 else ()):
        found = [tensors[place][1] if place < len(tensors) else [] for tensors in every]
        distinct = np.array([shape if len(shape) == len(latest) else [0] * len(latest) for shape in found], np.int64)
        if not latest or not (is_known := (distinct.min(axis=1) > 0)[row_of]).any():
            continue
        shapes = distinct[row_of[is_known]]
        shapes = shapes[is_full := _in_full_batches(shapes)]
        if not len(axes := np.flatnonzero((shapes != shapes[0]).any(axis=0))):
            continue
        kept = select(select(calls, is_known), is_full)
        if len(axes) > 1:
            return InputSizes(kept, shapes.prod(axis=1), "elements", place)
        are_ids = dtype in _IDS and len(latest) == 2 and axes[0] == 1 and _has_a_table(notes, int(calls["module"][-1]))
        return InputSizes(kept, shapes[:, axes[0]], TOKENS if are_ids else f"along dimension {axes[0]}", place)
    return None
