"""The memory that each optimizer takes, and a workload with another optimizer in place of the recorded one."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from gpuviz.analysis.attribution import roles
from gpuviz.analysis.prediction.recorded.parameters import Parameter, trainable
from gpuviz.analysis.prediction.recorded.workload import (
    BACKWARD,
    FOREVER,
    NO_PHASE,
    OPTIMIZER,
    PLANNED,
    OptimizerSteps,
    PlannedBlocks,
    Workload,
    steps_from,
)
from gpuviz.core import select
from gpuviz.errors import GpuvizError
from gpuviz.session.tables.rows import OptimizerRow
from gpuviz.units import listed

NAMES = ("sgd", "adamw", "fused", "adamw8bit", "adafactor")
_FUSABLE = ("Adam", "AdamW", "SGD", "Adagrad")
# bitsandbytes keeps a 32-bit scale for each block of elements, and leaves small tensors in 32 bits.
_QUANTISED_BLOCK, _SMALLEST_QUANTISED = 256, 4096


class Needs(NamedTuple):
    """What an optimizer allocates."""

    state: list[int]
    temporaries: list[list[int]]  # Groups of blocks that are live together, one group after another.


def _one_at_a_time(parameters: list[Parameter], copies: int) -> list[list[int]]:
    """A Python loop over the parameters still holds one copy from the previous turn."""
    sizes = [each.bytes for each in parameters]
    return [[before, *[size] * copies] for before, size in zip([1, *sizes], sizes, strict=False)]


def _moments(parameters: list[Parameter], count: int, *, foreach: bool, fused: bool = False) -> Needs:
    sizes = [each.bytes for each in parameters]
    return Needs(sizes * count, [] if fused else [sizes] if foreach else _one_at_a_time(parameters, 2))


def _quantised(parameter: Parameter) -> list[int]:
    count = parameter.elements
    return [4 * count] if count < _SMALLEST_QUANTISED else [count, 4 * math.ceil(count / _QUANTISED_BLOCK)]


def _factored(parameter: Parameter) -> list[int]:
    """Adafactor keeps a mean for each row and each column. Without a shape, the parameter is taken to be square."""
    shape = parameter.shape if parameter.shape is not None else (math.isqrt(parameter.elements),) * 2
    return [parameter.bytes // max(length, 1) for length in shape[-2:]] if len(shape) > 1 else [parameter.bytes]


def needs_of(name: str, parameters: list[Parameter], *, on_gpu: bool) -> Needs:
    """For one of NAMES, with its default options. torch uses foreach only on a GPU."""
    if name == "adamw8bit":
        return Needs([size for each in parameters for size in _quantised(each) * 2], [])
    if name == "adafactor":
        return Needs([size for each in parameters for size in _factored(each)], _one_at_a_time(parameters, 1))
    return Needs([], []) if name == "sgd" else _moments(parameters, 2, foreach=on_gpu, fused=name == "fused")


def recorded_class(workload: Workload) -> str | None:
    """The optimizer's class, as the job noted it or as the optimizer's own file shows it."""
    if rows := workload.trace.notes.optimizers:
        return str(next(reversed(rows.values())).name)
    files = {f"/torch/optim/{name.lower()}.py": name for name in (*_FUSABLE, "RMSprop", "Adamax", "NAdam", "RAdam")}
    numbers = np.unique(workload.blocks["owner"][workload.blocks["phase"] == OPTIMIZER]).tolist()
    lines = (line for number in numbers for line in workload.owner(number).stack)
    return next((name for line in lines for file, name in files.items() if line.file.endswith(file)), None)


def can_be_fused(workload: Workload) -> bool:
    return recorded_class(workload) in (None, *_FUSABLE)


def has_8_bit_twin(workload: Workload) -> bool:
    """Whether bitsandbytes' 8-bit AdamW makes the same updates as the job's optimizer, apart from rounding."""

    def is_like_adamw(row: OptimizerRow) -> bool:
        # Adam adds its weight decay to the gradient, and bitsandbytes never does.
        decays_alike = row.name == "AdamW" or row.options.get("decoupled_weight_decay")
        is_plain = not (row.options.get("amsgrad") or row.options.get("maximize"))
        is_adam = row.package == "torch" and row.name in ("Adam", "AdamW")
        return is_adam and is_plain and bool(decays_alike or not row.options.get("weight_decay"))

    if rows := workload.trace.notes.optimizers:
        return is_like_adamw(next(reversed(rows.values())))
    return recorded_class(workload) in ("Adam", "AdamW")


def recorded_needs(workload: Workload, parameters: list[Parameter]) -> Needs | None:
    """What the job's own optimizer will allocate in its first step. None if it is not one that is known here."""
    name, on_gpu = recorded_class(workload) or "", workload.device >= 0
    row = workload.trace.notes.optimizers.get(name)
    options = row.options if row else {"fused": True}  # The least that it could take.
    fused = bool(options.get("fused")) or bool(row and row.package != "torch")
    foreach = on_gpu if options.get("foreach") is None else bool(options["foreach"])
    if "8bit" in name or name == "Adafactor":
        return needs_of("adamw8bit" if "8bit" in name else "adafactor", parameters, on_gpu=on_gpu)
    if name == "SGD":
        return _moments(parameters, bool(options.get("momentum")), foreach=foreach, fused=True)
    if name == "RMSprop":
        count = 1 + bool(options.get("momentum")) + bool(options.get("centered"))
        return _moments(parameters, count, foreach=foreach, fused=fused)
    if name in ("Adam", "AdamW", "Adamax", "NAdam", "RAdam", "FusedAdam") and (
        not row or row.package != "bitsandbytes"
    ):
        return _moments(parameters, 2 + bool(options.get("amsgrad")), foreach=foreach, fused=fused)
    return None


def makes_copies(workload: Workload) -> bool:
    """Whether the optimizer's step takes memory besides its state, as a fused one does not."""
    blocks = workload.blocks
    copies = blocks["requested"][(blocks["phase"] == OPTIMIZER) & (blocks["role"] != roles.STATE)]
    return bool(copies.sum() > sum(each.bytes for each in trainable(workload.parameters)) / 2)


def step_blocks(needs: Needs, start: float, end: float, origin: int, *, with_state: bool) -> PlannedBlocks:
    """The blocks of one optimizer step between those positions."""
    groups = [needs.state if with_state else [], *needs.temporaries]
    blocks = np.zeros(sum(map(len, groups)), PLANNED)
    group = np.repeat(np.arange(len(groups)), list(map(len, groups)))
    blocks["requested"] = [max(size, 1) for sizes in groups for size in sizes]
    blocks["start"] = start + (end - start) * group / len(groups)
    blocks["end"] = blocks["done"] = np.where(group, start + (end - start) * (group + 0.5) / len(groups), FOREVER)
    blocks["role"] = np.where(group, roles.TEMPORARY, roles.STATE)
    blocks["phase"], blocks["origin"] = OPTIMIZER, origin
    return blocks


def optimizer_steps(workload: Workload) -> OptimizerSteps:
    """Where each step begins and ends. In a snapshot, those are the runs of the optimizer's blocks."""
    if len(workload.steps):
        return workload.steps
    edges = np.flatnonzero(np.diff(np.concatenate([[0], workload.blocks["phase"] == OPTIMIZER, [0]]).astype(int)))
    firsts, ends = edges.reshape(-1, 2).T
    return steps_from(workload.blocks["start"][firsts] - 0.1, workload.blocks["start"][ends - 1] + 0.1)


def _updated(workload: Workload, step_at: float) -> list[Parameter]:
    """The parameters that train. Where the recording does not say, the gradients at a step show their sizes."""
    gradients = select(workload.blocks, workload.live_at(step_at) & (workload.blocks["role"] == roles.GRADIENT))
    if any(each.trains is not None for each in workload.parameters) or not len(gradients):
        return trainable(workload.parameters)
    return [Parameter(size) for size in gradients["requested"][::-1].tolist()]


def with_optimizer(workload: Workload, name: str) -> Workload:
    if name not in NAMES:
        raise GpuvizError(f"optimizer: {name!r} cannot be modelled; choose from {listed(NAMES)}")
    blocks, steps, recorded = workload.blocks, optimizer_steps(workload), recorded_class(workload)
    if not len(steps):
        raise GpuvizError("optimizer: this recording holds no optimizer step")
    is_state = blocks["role"] == roles.STATE
    others = select(blocks, ~is_state & (blocks["phase"] != OPTIMIZER))
    if name == "fused":
        if not can_be_fused(workload):
            raise GpuvizError(f"optimizer: {recorded} has no fused form")
        return workload.with_blocks(others, select(blocks, is_state))
    if not (parameters := _updated(workload, steps["start"][-1])):
        raise GpuvizError("optimizer: this recording does not show which parameters train")
    needs, origin = needs_of(name, parameters, on_gpu=workload.device >= 0), int(blocks["origin"][-1])
    added = [step_blocks(needs, start, end, origin, with_state=not n) for n, (start, end) in enumerate(steps.tolist())]
    # A later step than the recording holds, or one before it, would find the state there already.
    if len(steps) == 1 or blocks["start"][is_state].min(initial=FOREVER) < steps["start"][0]:
        added[0]["start"][added[0]["role"] == roles.STATE] = 0
    return workload.with_blocks(others, *added)


def passes_per_step(workload: Workload, until: float) -> int | None:
    """How many batches the last whole step before that position accumulated. None if there was no such step."""
    ends = optimizer_steps(workload)["end"]
    began_here = len(workload.trace.notes.steps.rows) <= len(ends)
    edges = np.append([-FOREVER] * began_here, ends[ends <= until + 1])
    phased = select(workload.blocks, workload.blocks["phase"] != NO_PHASE)
    backward_starts = select(phased, np.diff((phased["phase"] == BACKWARD).astype(int), prepend=0) > 0)
    steps = np.searchsorted(edges, backward_starts["start"])
    if not len(whole := steps[(steps > 0) & (steps < len(edges))]):
        return None
    # Backward passes from different lines are parts of one batch's loss, as a GAN's real and fake ones are.
    owners = backward_starts["owner"][steps == whole[-1]]
    return int((owners == owners[0]).sum())


def _pass_before(one_pass: PlannedBlocks) -> PlannedBlocks:
    """A copy of a pass, squeezed in just before it. Its gradients stay, and split the space that it frees."""
    copy = select(one_pass, np.isin(one_pass["role"], (roles.ACTIVATION, roles.TEMPORARY, roles.GRADIENT))).copy()
    began, ended = one_pass["start"][0], one_pass["start"][-1] + 1
    for name in ("start", "end", "done"):
        changes = (copy["role"] != roles.GRADIENT) | (copy[name] < ended)
        copy[name][changes] = np.interp(copy[name][changes], [began, ended], [began - 0.015, began - 0.01])
    return copy


def accumulating(workload: Workload) -> Workload:
    """With gradient accumulation, the gradients are there throughout a pass, and each new one is soon added to them."""
    blocks, starts = workload.blocks.copy(), workload.passes()
    in_backward = np.flatnonzero(blocks["role"] == roles.GRADIENT)
    if not len(in_backward) or not len(starts):
        return workload
    first = starts[max(np.searchsorted(starts, in_backward[-1]) - 1, 0)]
    gradients = in_backward[in_backward >= first]
    kept = _pass_before(blocks[first : gradients[-1] + 1])
    blocks["end"][gradients] = blocks["done"][gradients] = blocks["start"][gradients] + 1e-4
    older = in_backward[in_backward < first]
    blocks["end"][older] = blocks["done"][older] = np.minimum(blocks["end"][older], blocks["start"][first] - 0.02)
    return workload.with_blocks(blocks, kept)
