"""The memory that each optimizer takes, and a workload with another optimizer or with gradient accumulation."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from gpuviz.analysis import frameworks
from gpuviz.analysis.attribution import roles
from gpuviz.analysis.prediction.recorded.models import Weight
from gpuviz.analysis.prediction.recorded.workload import (
    BACKWARD,
    FOREVER,
    OPTIMIZER,
    Insertion,
    Workload,
    free_at,
    new_blocks,
)
from gpuviz.core import select
from gpuviz.errors import GpuvizError
from gpuviz.session.tables.model_rows import OptimizerRow
from gpuviz.units import listed

NAMES = ("sgd", "adamw", "fused", "adamw8bit", "adafactor")
# bitsandbytes keeps a 32-bit scale for each block of elements, and leaves small tensors in 32 bits.
_QUANTISED_BLOCK, _SMALLEST_QUANTISED = 256, 4096


class Needs(NamedTuple):
    """What an optimizer allocates."""

    state: list[int]
    temporaries: list[list[int]]  # Groups of blocks that are live together, one group after another.


def _one_at_a_time(weights: list[Weight], copies: int) -> list[list[int]]:
    """A Python loop over the parameters still holds the previous iteration's temporary."""
    sizes = [each.bytes for each in weights]
    return [[before, *[size] * copies] for before, size in zip([1, *sizes], sizes, strict=False)]


def _moments(weights: list[Weight], count: int, *, foreach: bool, fused: bool = False) -> Needs:
    sizes = [each.bytes for each in weights]
    return Needs(sizes * count, [] if fused else [sizes] if foreach else _one_at_a_time(weights, 2))


def _quantised(weight: Weight) -> list[int]:
    count = weight.elements
    return [4 * count] if count < _SMALLEST_QUANTISED else [count, 4 * math.ceil(count / _QUANTISED_BLOCK)]


def _factored(weight: Weight) -> list[int]:
    """Adafactor keeps a mean for each row and each column. Without a shape, the parameter is taken to be square."""
    shape = weight.shape if weight.shape is not None else (math.isqrt(weight.elements),) * 2
    return [weight.bytes // max(length, 1) for length in shape[-2:]] if len(shape) > 1 else [weight.bytes]


def needs_of(name: str, weights: list[Weight], *, on_gpu: bool) -> Needs:
    """For one of NAMES, with its default options. torch uses foreach only on a GPU."""
    if name == "adamw8bit":
        return Needs([size for each in weights for size in _quantised(each) * 2], [])
    if name == "adafactor":
        return Needs([size for each in weights for size in _factored(each)], _one_at_a_time(weights, 1))
    return Needs([], []) if name == "sgd" else _moments(weights, 2, foreach=on_gpu, fused=name == "fused")


def recorded(workload: Workload) -> list[OptimizerRow]:
    """The job's optimizers. A snapshot shows only the class, by the file that its step is in."""
    if rows := workload.trace.notes.optimizers:
        here = {each.address for each in workload.models.weights}
        return [row for row in rows.values() if row.parameters is None or not here.isdisjoint(row.parameters)]
    numbers = np.unique(workload.blocks["owner"][workload.blocks["phase"] == OPTIMIZER]).tolist()
    lines = [line for number in numbers for line in workload.owner(number).stack]
    found = [name for name, code in frameworks.OPTIMIZER_CODE.items() if code.is_among(lines)]
    return [OptimizerRow(name, "torch", {}) for name in found[:1]]


def updated_by(row: OptimizerRow | None, weights: list[Weight]) -> list[Weight]:
    own = None if row is None or row.parameters is None else set(row.parameters)
    return [each for each in weights if each.trains and (own is None or each.address in own)]


def can_be_fused(workload: Workload) -> bool:
    return all(row.package == "torch" and row.name in frameworks.FUSABLE_OPTIMIZERS for row in recorded(workload))


def has_8_bit_twin(workload: Workload) -> bool:
    """Whether bitsandbytes' 8-bit AdamW makes the same updates as the job's optimizer, apart from rounding."""

    def is_like_adamw(row: OptimizerRow) -> bool:
        # Adam adds its weight decay to the gradient, and bitsandbytes never does.
        decays_alike = row.name == "AdamW" or row.options.get("decoupled_weight_decay")
        is_plain = not (row.options.get("amsgrad") or row.options.get("maximize"))
        is_adam = row.package == "torch" and row.name in ("Adam", "AdamW")
        return is_adam and is_plain and bool(decays_alike or not row.options.get("weight_decay"))

    is_sharded = any(each.shards > 1 for each in workload.models.weights)  # bitsandbytes takes no DTensor.
    return bool(rows := recorded(workload)) and all(map(is_like_adamw, rows)) and not is_sharded


def first_needs(row: OptimizerRow, weights: list[Weight], *, on_gpu: bool) -> Needs | None:
    """What the optimizer will allocate in its first step. None if gpuviz has no model of it."""
    name, options = row.name, row.options
    fused = bool(options.get("fused")) or row.package != "torch"
    foreach = on_gpu if options.get("foreach") is None else bool(options["foreach"])
    if row.package == "bitsandbytes":
        is_8_bit = options.get("optim_bits") == 8 or "8bit" in name
        return needs_of("adamw8bit", weights, on_gpu=on_gpu) if is_8_bit else None
    if name == "Adafactor":
        return needs_of("adafactor", weights, on_gpu=on_gpu)
    if name == "SGD":
        return _moments(weights, bool(options.get("momentum")), foreach=foreach, fused=True)
    if name == "RMSprop":
        count = 1 + bool(options.get("momentum")) + bool(options.get("centered"))
        return _moments(weights, count, foreach=foreach, fused=fused)
    if name in frameworks.TWO_MOMENT_OPTIMIZERS:
        return _moments(weights, 2 + bool(options.get("amsgrad")), foreach=foreach, fused=fused)
    return None


def step_blocks(needs: Needs, before: int, origin: int) -> Insertion:
    groups = [needs.state, *needs.temporaries]
    blocks = new_blocks([max(size, 1) for sizes in groups for size in sizes], roles.STATE, OPTIMIZER, origin=origin)
    counts = list(map(len, groups))
    is_brief = blocks["start"] >= len(needs.state)
    blocks["role"][is_brief] = roles.TEMPORARY
    free_at(blocks, is_brief, np.repeat(np.cumsum(counts), counts)[is_brief])
    return Insertion(before, blocks, is_brief)


def _updated(workload: Workload, step_end: int) -> list[Weight]:
    """Where the recording does not say which weights train, the gradients at a step show their sizes."""
    weights = [each for each in workload.models.weights if each.is_here]
    gradients = select(workload.blocks, workload.live_at(step_end) & (workload.blocks["role"] == roles.GRADIENT))
    if workload.models.is_coarse and not workload.trace.notes.optimizers and len(gradients):
        return list(map(Weight, gradients["requested"][::-1].tolist()))
    rows: list[OptimizerRow | None] = [*recorded(workload)] or [None]
    return list(dict.fromkeys(weight for row in rows for weight in updated_by(row, weights)))


def _with_tables_in_32_bits(workload: Workload, weights: list[Weight]) -> list[Weight]:
    """The Hugging Face Trainer keeps embeddings' state in 32 bits, which equals the 8-bit state of a weight four times
    as large.
    """
    modules = (module for root in workload.models.roots for module in root.tree if module.builtin == "Embedding")
    tables = {weight.address for module in modules for weight in module.weights}
    return [each._replace(bytes=4 * each.bytes) if each.address in tables else each for each in weights]


def with_optimizer(workload: Workload, name: str) -> Workload:
    if name not in NAMES:
        raise GpuvizError(f"optimizer: {name!r} cannot be modelled; choose from {listed(NAMES)}")
    blocks, ends, is_state = workload.blocks, workload.step_ends().tolist(), workload.blocks["role"] == roles.STATE
    if name == "fused" and not can_be_fused(workload):
        raise GpuvizError(f"optimizer: {listed([row.name for row in recorded(workload)])} has no fused form")
    if not ends:
        raise GpuvizError("optimizer: this recording holds no optimizer step")
    if name == "fused":
        return workload.with_blocks(select(blocks, is_state | (blocks["phase"] != OPTIMIZER)))
    if not (weights := _updated(workload, ends[-1])):
        raise GpuvizError("optimizer: this recording does not show which parameters train")
    if name == "adamw8bit" and frameworks.trainer_of(workload.trace.notes) == "transformers":
        weights = _with_tables_in_32_bits(workload, weights)
    needs, origin = needs_of(name, weights, on_gpu=workload.device >= 0), int(blocks["origin"].max())
    # The state is live throughout, as it is in every step but the first.
    is_first = len(ends) > 1 and not (is_state & (blocks["phase"] != OPTIMIZER)).any()
    added = [step_blocks(needs._replace(temporaries=[]), ends[0] if is_first else 0, origin)]
    added += [step_blocks(needs._replace(state=[]), end, origin) for end in ends]
    return workload.with_inserted(select(blocks, ~is_state & (blocks["phase"] != OPTIMIZER)), added)


def accumulating(workload: Workload) -> Workload:
    """Model gradient accumulation: an earlier pass's gradients stay live, and each new gradient is added and freed at
    once.
    """
    blocks, earlier = workload.blocks.copy(), []
    starts = workload.passes().tolist()
    for first, end in zip(starts, [*starts[1:], len(blocks)], strict=False):
        own = blocks[first:end]
        is_gradient = (own["role"] == roles.GRADIENT) & (own["phase"] == BACKWARD)
        if is_gradient.any():
            is_copied = is_gradient | np.isin(own["role"], (roles.ACTIVATION, roles.TEMPORARY))
            is_copied &= own["start"] <= own["start"][is_gradient][-1]
            earlier.append(Insertion(first, own[is_copied], ~is_gradient[is_copied]))
            # Such a loop clears its gradients before its first pass, even if this one did so just before backward().
            copy = earlier[-1].blocks
            free_at(copy, (copy["end"] > end) & (copy["end"] != FOREVER), end)
            free_at(own, is_gradient, own["start"][is_gradient] + 1)
    return workload.with_inserted(blocks, earlier)
