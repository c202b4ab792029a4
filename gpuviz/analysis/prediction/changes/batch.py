"""Works out how each block grows with the batch, from one recording, and scales a workload by that."""

from __future__ import annotations

import functools
from dataclasses import replace

import numpy as np

from gpuviz.analysis.arrays import distinct_rows, first_places
from gpuviz.analysis.attribution import roles
from gpuviz.analysis.prediction.recorded.models import Weight
from gpuviz.analysis.prediction.recorded.workload import BACKWARD, FOREVER, FORWARD, NO_PHASE, OPTIMIZER, Workload
from gpuviz.core.array_types import Mask

_FIXED_ROLES = [roles.PARAMETER, roles.GRADIENT, roles.STATE, roles.WORKSPACE, roles.CAST, roles.COMMUNICATION]
# A block's share that grows, and the least and the most that it could be.
_FIXED, _GROWS, _MAY_BE_FIXED, _MAY_GROW = (0, 0, 0), (1, 1, 1), (1, 0, 1), (0, 0, 1)
_LARGEST_REQUEST = 2**50


def _like_weights(workload: Workload) -> Mask:
    """A mask of the blocks that could be a copy or a gradient of one of their module's weights."""
    blocks, models = workload.blocks, workload.models
    # A snapshot often begins after the model was built, but its gradients have the same sizes.
    every = models.weights or list(map(Weight, blocks["requested"][blocks["role"] == roles.GRADIENT].tolist()))

    def sides(shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(sorted(side for side in shape if side != 1))

    @functools.cache
    def forms(module: int) -> tuple[set[object], set[int], bool]:
        weights = models[module].all_weights if models[module].parent else every
        sizes = {int(each.bytes * part * bits) for each in weights for part in (1, each.shards) for bits in (0.5, 1, 2)}
        return {sides(each.shape) for each in weights if each.shape}, sizes, all(each.shape for each in weights)

    def matches(module: int, size: int, tensor: int) -> bool:
        (shapes, sizes, has_shapes), shape = forms(module), workload.tensors[tensor].shape
        return sides(shape) in shapes if shape and len(shape) > 1 and has_shapes else size in sizes

    kinds, index = distinct_rows(module=blocks["module"], size=blocks["requested"], tensor=blocks["tensor"])
    return np.array([matches(*kind) for kind in kinds.tolist()], bool)[index]


def _weights_turn(workload: Workload) -> Mask:
    """A mask that picks one block of each size in a module's call: the weight's gradient, or else the last block.

    In the forward pass, that is the module's output. In the backward pass, it is the weight's gradient before
    accumulation.
    """
    blocks = workload.blocks
    turn = np.cumsum((np.diff(blocks["module"], prepend=0) != 0) | (np.diff(blocks["phase"], prepend=0) != 0))
    order = np.lexsort((-blocks["start"], blocks["role"] != roles.GRADIENT))
    kinds = distinct_rows(turn=turn[order], size=blocks["requested"][order]).row_of
    return np.isin(blocks["start"], order[first_places(kinds)])


def with_growth(workload: Workload) -> Workload:
    """Judge from one recording which blocks grow with the batch. Those that could be either widen the range."""
    blocks, calls, passes = workload.blocks.copy(), workload.call_starts(), workload.passes()
    phase, like_weight, is_picked = blocks["phase"], _like_weights(workload), _weights_turn(workload)
    inputs = {each.shape for number in np.unique(blocks["call"]) for each in workload.inputs_of(number) if each.shape}
    leading = {shape[0] for shape in inputs}
    shapes = [each.shape for each in workload.tensors]
    is_shaped, is_input, leads_like_input, is_shared = np.array(
        [
            (shape is not None, shape in inputs, (shape or (0,))[0] in leading, (shape or (1,))[0] == 1)
            for shape in shapes
        ]
    )[blocks["tensor"]].T
    outlasts_passes = np.searchsorted(passes, blocks["end"]) - np.searchsorted(passes, blocks["start"], "right") >= 2
    lasts = outlasts_passes | ((blocks["end"] == FOREVER) & (blocks["start"] < calls.max(initial=0)))
    is_forward = phase == FORWARD
    # A weight and an activation both have this size. Only the block's position tells which it is.
    is_either = like_weight & np.isin(blocks["requested"], blocks["requested"][is_forward & (is_picked | ~like_weight)])
    trains = np.isin(blocks["module"], [m.number for root in workload.models.roots for m in root.tree if m.weights])
    rules = [
        (np.isin(blocks["role"], _FIXED_ROLES) | (phase == OPTIMIZER) | (blocks["role"] < 0), _FIXED),
        (is_input & (phase == NO_PHASE), _GROWS),
        (like_weight & (~is_either | (phase == NO_PHASE) & lasts), _FIXED),
        (like_weight & (phase == BACKWARD) & is_picked & trains, _MAY_GROW),
        (like_weight & (blocks["role"] != roles.ACTIVATION), _MAY_BE_FIXED),
        # The block is a table, a data set, or a single batch that every step reuses.
        ((phase == NO_PHASE) & lasts & leads_like_input, _MAY_BE_FIXED),
        ((phase == NO_PHASE) & lasts, _MAY_GROW),
        # A tensor with a first dimension of 1 is most often one that all samples share, such as a mask.
        (is_shaped & is_shared & bool(leading) & (1 not in leading), _MAY_GROW),
        (outlasts_passes, _MAY_BE_FIXED),
    ]
    rule = np.select([mask for mask, _ in rules], range(len(rules)), len(rules))
    blocks["linear"], blocks["least"], blocks["most"] = np.array([*(shares for _, shares in rules), _GROWS])[rule].T
    return replace(workload, blocks=blocks)


def scaled(workload: Workload, scale: float, share: str = "linear") -> Workload:
    """The workload at `scale` times the batch. `share` is "least" or "most" for the ends of a range."""
    blocks = workload.blocks.copy()
    factor = 1 + blocks[share] * (scale - 1) + blocks["square"] * (scale**2 - 1)
    blocks["requested"] = np.ceil(np.minimum(blocks["requested"] * factor, _LARGEST_REQUEST).round(6))
    return replace(workload, blocks=blocks)
