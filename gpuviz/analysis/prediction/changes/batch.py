"""Works out how each block grows with the batch, from one recording or from two, and scales a workload by that."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np

from gpuviz.analysis.arrays import distinct_rows, first_places
from gpuviz.analysis.attribution import roles
from gpuviz.analysis.prediction.recorded.parameters import module_classes, shards_in
from gpuviz.analysis.prediction.recorded.workload import (
    BACKWARD,
    FOREVER,
    FORWARD,
    NO_PHASE,
    OPTIMIZER,
    PlannedBlocks,
    Workload,
)
from gpuviz.core import select
from gpuviz.core.array_types import Counts, Indexes, Mask, Sizes
from gpuviz.errors import GpuvizError

_FIXED_ROLES = [roles.PARAMETER, roles.STATE, roles.WORKSPACE, roles.CAST, roles.COMMUNICATION]
# A block's share that grows, and the least and the most that it could be.
_FIXED, _GROWS, _MAY_BE_FIXED, _MAY_GROW = (0, 0, 0), (1, 1, 1), (1, 0, 1), (0, 0, 1)


class _Weights:
    """Tells whether a block could be a parameter's gradient, copy or update, which does not grow with the batch."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._of_module: dict[str, set[tuple[int, tuple[int, ...] | None]]] = defaultdict(set)
        shards = shards_in(workload.trace)  # A gradient is made whole, and only then scattered.
        for parameter in workload.parameters:
            whole = parameter.shape and (parameter.shape[0] * shards, *parameter.shape[1:])
            for module in (parameter.module, ""):
                self._of_module[module] |= {(parameter.bytes, parameter.shape), (parameter.bytes * shards, whole)}
        # A snapshot often begins after the model was built, but its gradients have the same sizes.
        blocks = workload.blocks
        if not workload.parameters:
            self._of_module[""] = {
                (size, None) for size in blocks["requested"][blocks["role"] == roles.GRADIENT].tolist()
            }
        self._tied = {max(self._of_module[""], key=lambda each: each[0], default=(0, None))}
        for path in (path for path, kind in module_classes(workload.trace).items() if kind == "Linear"):
            if all(shape and len(shape) == 1 for _, shape in self._of_module[path]):  # Only its bias is its own.
                self._of_module[path] |= self._tied
        self._has_modules = any(parameter.module for parameter in workload.parameters)

    def _of(self, module: int) -> set[tuple[int, tuple[int, ...] | None]]:
        return self._of_module.get(self._workload.modules[module] if self._has_modules else "") or self._tied

    def largest(self, module: int) -> int:
        return max(size for size, _ in self._of(module))

    def matches(self, module: int, size: int, tensor: int) -> bool:
        shape = self._workload.tensors[tensor].shape
        for weight, own_shape in self._of(module):
            if shape is None or own_shape is None or len(shape) == 1:
                if size in (weight, weight // 2, weight * 2):
                    return True
            elif sorted(n for n in shape if n != 1) == sorted(n for n in own_shape if n != 1):
                return True
        return False


def _recorded_batch(workload: Workload, blocks: PlannedBlocks) -> int | None:
    """The first dimension of the input, if the activations have it too. `blocks` hold no weights."""
    inputs, flat, deep = Counter[int](), Counter[int](), Counter[int]()
    kinds, index = distinct_rows(phase=blocks["phase"], tensor=blocks["tensor"])
    for (phase, tensor), size in zip(kinds.tolist(), np.bincount(index, blocks["requested"]).astype(int), strict=True):
        if (shape := workload.tensors[tensor].shape) and len(shape) >= 2 and phase in (NO_PHASE, FORWARD):
            (inputs if phase == NO_PHASE else flat if len(shape) == 2 else deep)[shape[0]] += size
    activations = deep or flat or inputs
    confirmed = [first for first, _ in inputs.most_common() if activations[first] > activations.total() / 20]
    usual = [first for first, size in activations.items() if size > activations.total() / 2]
    return next(iter(confirmed + usual), None) or None


def _batch_at(workload: Workload, blocks: PlannedBlocks, position: float) -> int | None:
    """An evaluation, or an earlier cell, may use another batch size."""
    starts = workload.forward_starts()
    began = starts[starts <= position].max(initial=0)
    return _recorded_batch(
        workload, select(blocks, (blocks["end"] >= began) & (blocks["start"] <= max(position, began)))
    ) or _recorded_batch(workload, blocks)


def _edges_of_calls(workload: Workload) -> Indexes:
    """The indexes that cut the blocks into passes, each with its inputs. After training, each new input begins one."""
    phases = workload.blocks["phase"]
    phased = np.flatnonzero(phases != NO_PHASE)
    before, after = phased[:-1], phased[1:]
    has_input = (after > before + 1) & (before > np.flatnonzero(phases > FORWARD).max(initial=-1))
    begins = (phases[after] == FORWARD) & ((phases[before] != FORWARD) | has_input)
    return np.concatenate([[0], before[begins] + 1, [len(phases)]])


def _batch_of_each(workload: Workload, telling: Mask, usual: int | None, position: float) -> Counts:
    """The batch size of each block's own pass, or 0. A job is often tried at a small batch before its real one.

    `telling` is a mask of the blocks whose shapes may show it. `usual` is the batch size at `position`.
    """
    blocks, batches = workload.blocks, np.full(len(workload.blocks), usual or 0)
    if not usual:
        return batches
    edges = _edges_of_calls(workload)
    totals = np.add.reduceat(blocks["requested"] * (blocks["phase"] == FORWARD), edges[:-1]).tolist()
    known = np.searchsorted(blocks["start"][edges[:-1]], position, "right") - 1
    by_total = {totals[known]: usual}  # Most passes are alike, so few need their shapes read.
    for total, span in zip(totals, map(slice, edges[:-1], edges[1:]), strict=True):
        if total not in by_total:
            by_total[total] = _recorded_batch(workload, select(blocks[span], telling[span])) or usual
        batches[span] = by_total[total]
    return batches


def _flattened_lengths(workload: Workload) -> dict[int, set[int]]:
    """For each batch size, the lengths that it has when merged with the next dimensions, as it is for a loss."""
    found = defaultdict[int, set[int]](set)
    for shape in {each.shape or () for each in workload.tensors}:
        for end in range(2, len(shape)):
            for batch in shape[:end]:
                found[batch].add(math.prod(shape[:end]))
    return found


def _by_shape(shape: tuple[int, ...], batch: int, flattened: set[int], *, lasts: bool) -> tuple[int, int, int]:
    if not shape or (batch > 1 and shape[0] == 1 and batch not in shape):
        return _FIXED
    if lasts:  # It is either the one batch that every step uses, or a data set or a table.
        return _GROWS if shape[0] == batch else _FIXED
    if shape[0] in flattened and batch > 1:
        return _GROWS
    if batch == 1 and len(shape) <= 2 and 1 not in shape:  # A flattened batch of one looks like a table by position.
        return _MAY_BE_FIXED if shape[0] in flattened else _MAY_GROW
    if batch in shape or len(shape) > 2 and shape[0] > 1:
        return _GROWS if batch > 1 or shape[0] == 1 else _MAY_BE_FIXED
    return _MAY_BE_FIXED if any(size % batch == 0 for size in shape) else _MAY_GROW


def _by_place_in_its_call(workload: Workload) -> Mask:
    """A mask of the blocks whose place tells what they are, where an activation has the size of a weight.

    A forward call ends with its result. A backward call makes one gradient for a weight that trains. Unless that
    is kept, it is the last block of its size that the call frees.
    """
    blocks, training = workload.blocks, {each.module for each in workload.parameters if each.trains}
    module, phase, is_gradient = blocks["module"], blocks["phase"], blocks["role"] == roles.GRADIENT
    is_last = np.append((np.diff(module) != 0) | (np.diff(phase) != 0), True)[: len(blocks)]
    call = np.cumsum(is_last) - is_last
    returns_at = np.append(blocks["start"], FOREVER)[np.flatnonzero(is_last) + 1][call]
    order = np.lexsort((np.where(blocks["end"] < returns_at, -blocks["end"], 0), ~is_gradient))
    kinds = distinct_rows(call=call[order], size=blocks["requested"][order]).row_of
    is_chosen = np.isin(np.arange(len(blocks)), order[first_places(kinds)])
    trains = np.array([path in training for path in workload.modules])[module] | np.isin(module, module[is_gradient])
    is_weights_gradient = (phase == BACKWARD) & is_chosen & trains
    return (module > 0) & (is_weights_gradient | ((phase == FORWARD) & is_last))


def with_growth(workload: Workload, at: float | None = None) -> Workload:
    """Guess from one recording which blocks grow with the batch: those of a pass, unless they match a parameter.

    The workload's batch size is the one in use at position `at`, or else at the peak.
    """
    blocks, weights, at = workload.blocks.copy(), _Weights(workload), at or workload.peak().position
    free = ~np.isin(blocks["role"], _FIXED_ROLES) & (blocks["phase"] != OPTIMIZER)
    starts = blocks["start"][workload.passes()]
    lasts = np.searchsorted(starts, blocks["end"]) - np.searchsorted(starts, blocks["start"], "right") >= 2
    lasts = (blocks["phase"] == NO_PHASE) & (lasts | (blocks["end"] == FOREVER))
    columns = {name: blocks[name] for name in ("module", "requested", "tensor", "phase", "role")}
    columns |= {"lasting": lasts, "is_placed": _by_place_in_its_call(workload), "is_of_loss": workload.made_by_a_loss()}
    kinds, index = distinct_rows(**{name: column[free] for name, column in columns.items()})
    like_weight = np.array([weights.matches(*each) for each in kinds[["module", "requested", "tensor"]].tolist()], bool)
    like_weight &= kinds["is_of_loss"] == 0
    telling = free.copy()
    telling[free] = ~(like_weight & (kinds["phase"] != NO_PHASE))[index]
    batch = _batch_at(workload, select(blocks, telling), at)
    batches = np.zeros(len(kinds), int)
    batches[index] = np.where(lasts, batch or 0, _batch_of_each(workload, telling, batch, at))[free]
    activation_sizes = set(
        kinds["requested"][(kinds["phase"] == FORWARD) & (~like_weight | (kinds["is_placed"] > 0))].tolist()
    )
    saved_sizes = set(kinds["requested"][kinds["role"] == roles.ACTIVATION].tolist())
    flattened = _flattened_lengths(workload)
    in_a_pass = blocks["requested"][blocks["phase"] == FORWARD].sum() / max(len(starts), 1)

    def growth(
        is_like_weight: bool,
        own_batch: int,
        *,
        module: int,
        requested: int,
        tensor: int,
        phase: int,
        role: int,
        lasting: int,
        is_placed: int,
        is_of_loss: int,
    ) -> tuple[int, ...]:
        described = workload.tensors[tensor]
        if is_like_weight and (role == roles.GRADIENT or requested not in activation_sizes | saved_sizes):
            return _MAY_GROW if phase == NO_PHASE and not lasting else _FIXED
        if is_like_weight and is_placed and phase == BACKWARD and requested <= weights.largest(module):
            return _MAY_GROW
        if is_like_weight:  # The sizes match by chance, or it is a weight's gradient on its way to being added.
            return _GROWS if role == roles.ACTIVATION and described.shape is None else _MAY_BE_FIXED
        if is_of_loss and described.shape and described.shape[0] in flattened[own_batch]:
            return _GROWS
        if batch and described.shape is not None and (len(described.shape), described.dtype) != (1, "uint8"):
            return _by_shape(described.shape, own_batch, flattened[own_batch], lasts=bool(lasting))
        if lasting:
            return _MAY_BE_FIXED if requested < in_a_pass / 10 and role != roles.OLDER else _MAY_GROW
        return _GROWS

    shares = [
        growth(is_like_weight, own_batch, **dict(zip(columns, kind, strict=True)))
        for kind, is_like_weight, own_batch in zip(kinds.tolist(), like_weight.tolist(), batches.tolist(), strict=True)
    ]
    for name, column in zip(("linear", "least", "most"), np.array(shares).reshape(-1, 3).T, strict=True):
        blocks[name][free] = column[index]
    return replace(workload, blocks=blocks, batch=batch)


def _blocks_by_site(workload: Workload) -> dict[object, Indexes]:
    """The indexes of each site's blocks, in order. Workspaces are left out, since only one run may have made them."""
    sites, index = workload.sites()
    order = np.argsort(index, kind="stable")
    order = order[workload.blocks["role"][order] != roles.WORKSPACE]
    return dict(zip(sites, np.split(order, np.searchsorted(index[order], np.arange(1, len(sites)))), strict=False))


def _ratio(own: Sizes, other: Sizes) -> float | None:
    """The ratio that most of the bytes which differ have."""
    differ = own != other
    ratios, index = np.unique(np.round(other[differ] / own[differ], 4), return_inverse=True)
    weights = np.bincount(index, own[differ], len(ratios))
    if not len(ratios) or weights.max() < own.sum() / 1000:
        return None
    chosen = np.flatnonzero(differ)[index == weights.argmax()]
    return float(other[chosen].sum() / own[chosen].sum())


def with_growth_from(workload: Workload, also: Workload, ratio: float | None = None) -> tuple[Workload, float]:
    """Measure growth by pairing blocks with those of the same job at another batch. Also returns that one's ratio."""
    theirs, pairs = _blocks_by_site(also), [np.zeros((3, 0), int)]
    growing = workload.blocks["requested"] * workload.blocks["most"]
    unmatched = growing.sum()
    for site, mine in _blocks_by_site(workload).items():
        if (other := theirs.get(site)) is not None and (count := min(len(mine), len(other))):
            unmatched -= growing[mine].sum()
            pairs.append(np.stack([mine[:count], other[:count], np.full(count, len(mine) == len(other))]))
    index, other_index, same_count = np.concatenate(pairs, axis=1)
    own, other = workload.blocks["requested"][index].clip(1), also.blocks["requested"][other_index]
    if not len(own) or unmatched > growing.sum() / 2:
        raise GpuvizError(f"{also.trace.name} does not look like the same job: few of its lines are the same")
    if not (ratio := ratio or _ratio(own, other)):
        raise GpuvizError(f"{also.trace.name} has the same batch size; record the job at another one")
    share = (other / own - 1) / (ratio - 1)
    is_square = np.isclose(other / own, ratio**2, rtol=0.01) & (abs(ratio - 1) > 0.05)
    # If a site's counts differ, a library chose another kernel there, and only a clear result is a true pair.
    is_clear = (own == other) | np.isclose(share, 1, atol=0.001)
    measured = is_clear | is_square | ((same_count == 1) & (share > 0) & (share < 1))
    # The other recording may have run fewer steps, so a measurement also serves the same line's later blocks.
    blocks, known = workload.blocks.copy(), dict[tuple[int, int], tuple[float, float]]()
    keys = blocks[["owner", "requested"]].tolist()
    shares = list(zip(np.where(is_square, 0, share.clip(0, 1)).tolist(), is_square.tolist(), strict=True))
    exact = {int(index[n]): shares[n] for n in np.flatnonzero(measured).tolist()}
    known.update((keys[at], found) for at, found in exact.items())
    for at, key in enumerate(keys):
        if found := exact.get(at) or known.get(key):
            linear, blocks["square"][at] = found
            blocks["linear"][at] = blocks["least"][at] = blocks["most"][at] = linear
    return replace(workload, blocks=blocks), ratio


def scaled(workload: Workload, scale: float, share: str = "linear") -> Workload:
    """The workload at `scale` times the batch. `share` is "least" or "most" for the ends of a range."""
    blocks = workload.blocks.copy()
    factor = 1 + blocks[share] * (scale - 1) + blocks["square"] * (scale**2 - 1)
    blocks["requested"] = np.ceil(np.minimum(blocks["requested"] * factor, 2**50) - 1e-6).clip(1)
    return replace(workload, blocks=blocks)


def smaller_batches(batch: int | None) -> list[float]:
    """The scales worth trying, largest first. Divisors let gradient accumulation keep the same effective batch."""
    if batch is None:
        return [1 / 2**n for n in range(1, 5)]
    divisors = {size for low in range(1, math.isqrt(batch) + 1) if batch % low == 0 for size in (low, batch // low)}
    halves = {batch >> n for n in range(1, batch.bit_length())}
    return [size / batch for size in sorted((divisors | halves) - {batch}, reverse=True)]
