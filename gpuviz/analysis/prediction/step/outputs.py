"""Sizes the output of a module that has not run, from its weights and from the outputs of those that have."""

from __future__ import annotations

import math
from typing import NamedTuple

from gpuviz.analysis import frameworks
from gpuviz.analysis.prediction.recorded.models import Module


class Operator(NamedTuple):
    """What a module's weights say about its work."""

    module: Module
    inputs: int  # Features or channels.
    outputs: int
    kernel: tuple[int, ...]  # Empty unless it is a convolution.
    itemsize: int

    @property
    def is_table(self) -> bool:
        return self.module.builtin in frameworks.TABLES

    @property
    def width(self) -> int:
        return self.outputs if self.kernel else min(self.inputs, self.outputs)


class Output(NamedTuple):
    operator: Operator
    positions: float  # Its tokens, pixels or nodes, over the whole batch.

    @property
    def elements(self) -> float:
        return self.positions * self.operator.outputs


def operator_of(module: Module) -> Operator | None:
    """None if it has no matrix of its own."""
    matrices = [(each.shape, each.itemsize) for each in module.weights if each.shape and len(each.shape) > 1]
    if not matrices or not all(math.prod(shape) for shape, _ in matrices):
        return None
    (rows, columns, *kernel), itemsize = matrices[0]
    if module.builtin in frameworks.TABLES or module.builtin in frameworks.TRANSPOSED_CONVOLUTIONS:
        return Operator(module, rows, columns, tuple(kernel), itemsize)
    if module.builtin in ("Linear", *frameworks.CONVOLUTIONS):
        return Operator(module, columns, rows, tuple(kernel), itemsize)
    # Nothing says which side of another module's matrix is its output, so it is taken to be the longer.
    return Operator(module, min(rows, columns), sum(max(shape[-2:]) for shape, _ in matrices), (), itemsize)


def next_output(operator: Operator, earlier: list[Output]) -> Output:
    """Estimate the output, with as many positions as the most similar earlier operator had.

    A convolutional model halves each side of its image as it doubles its width, and the other way round.
    """
    last, most = earlier[-1], max(each.positions for each in earlier)
    sides = max(len(each.operator.kernel) for each in earlier)
    alike = [each for each in earlier if bool(each.operator.kernel) == bool(operator.kernel)]
    if operator.is_table or not (alike := [each for each in alike if not each.operator.is_table]):
        # Nothing like it has run. After a convolution, its input is at most the last one's output.
        fits_the_last = min(last.positions, last.elements / operator.inputs)
        return Output(operator, fits_the_last if last.operator.kernel and not operator.is_table else most)

    def difference(other: Output) -> tuple[bool, float]:
        widening = operator.outputs * other.operator.inputs / (operator.inputs * other.operator.outputs)
        return other.operator.kernel != operator.kernel, abs(math.log(widening))

    like = min(reversed(alike), key=difference)
    if operator.module.builtin in frameworks.TRANSPOSED_CONVOLUTIONS:
        most = last.positions * 2**sides
    return Output(operator, min(like.positions * (like.operator.width / operator.width) ** sides, most))
