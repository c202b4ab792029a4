"""Changes a workload into that of one rank among several under FSDP2, at the same batch for each.

Each repeated layer is a unit, and so is the rest of each model. A unit's weights are gathered into one buffer, and
copied out of it for as long as the unit runs. Its gradients are copied into one buffer, which is scattered.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpuviz.analysis import frameworks
from gpuviz.analysis.attribution import roles
from gpuviz.analysis.prediction.recorded.models import Models, Module, Weight, distinct
from gpuviz.analysis.prediction.recorded.workload import (
    BACKWARD,
    FOREVER,
    FORWARD,
    NO_PHASE,
    OPTIMIZER,
    PLANNED,
    PlannedBlocks,
    Workload,
    free_at,
)
from gpuviz.core import select
from gpuviz.core.array_types import Indexes, Mask
from gpuviz.errors import GpuvizError

_WORTH_A_UNIT = 0.02  # The least share of a model's weights that a group of layers must hold.
# The origins of blocks on FSDP's own streams, whose segments no other block can use.
GATHER_STREAM, SCATTER_STREAM = -1, -2
# The order of FSDP's work between two of the job's allocations.
_RESHARD, _SCATTER, _SCATTERED, _GATHER, _COPY_OUT, _PREFETCH, _REQUEST = range(7)
_SLOTS = 8


class _Turn(NamedTuple):
    """One unit's part of a forward or backward pass. A root unit's turn spans those of its layers."""

    unit: Module
    start: int
    end: int


def layer_groups(model: Module) -> list[list[Module]]:
    """The outermost groups of sibling modules of one class.

    An encoder and a decoder are replaced by their own layers.
    """
    uses = Counter(weight.address for module in model.tree for weight in module.weights if weight.address)

    def can_be_a_unit(module: Module, *, is_listed: bool) -> bool:
        """FSDP gathers a unit's weights when it is called, so no other module may use them."""
        own = Counter(weight.address for each in module.tree for weight in each.weights if weight.address)
        is_called = not module.is_container and (is_listed or bool(module.children))
        return is_called and bool(module.all_weights) and all(uses[key] == count for key, count in own.items())

    def groups_in(parent: Module) -> Iterator[list[Module]]:
        is_list, kinds = parent.is_container or parent.builtin == "Sequential", defaultdict[str, list[Module]](list)
        for child in parent.children:
            kinds[child.kind].append(child)
        for siblings in kinds.values():
            inner = [group for each in siblings for group in groups_in(each)]
            units = [each for each in siblings if can_be_a_unit(each, is_listed=is_list)]
            is_large = sum(_bytes(each.all_weights) for each in units) > least
            yield from [units] if len(units) > 1 and is_large and (is_list or not inner) else inner

    least = _bytes(model.all_weights) * _WORTH_A_UNIT
    return list(groups_in(model))


def chosen_models(workload: Workload) -> list[Module]:
    """The outermost modules that the job calls, since FSDP gathers nothing for one that only holds them.

    A frozen one with no repeated layers would gain nothing, since it would always be gathered whole.
    """
    called = {workload.models[number] for number in np.unique(workload.calls["module"]).tolist()}
    models = []
    for root in workload.models.roots:
        models += [each for each in root.tree if each in called and called.isdisjoint(each.lineage[:-1])] or [root]
    return [each for each in models if each.all_weights and (each.trains or layer_groups(each))]


def _runs(index: Indexes, *keys: Indexes | Mask) -> list[Indexes]:
    """Split positions wherever one of the keys changes."""
    changes = np.any([np.diff(key[index]) != 0 for key in keys], axis=0)
    return np.split(index, np.flatnonzero(changes) + 1) if len(index) else []


def _spread(blocks: PlannedBlocks) -> PlannedBlocks:
    """The same blocks, renumbered to leave free positions before each for FSDP's allocations."""
    spread = blocks.copy()
    spread["start"] = blocks["start"] * _SLOTS + _REQUEST
    for name in ("end", "done"):
        spread[name] = np.minimum(blocks[name] * _SLOTS, FOREVER)
    return spread


def _at(position: int, slot: int) -> int:
    return min(position * _SLOTS + slot, FOREVER)


class _Buffers:
    """The blocks that FSDP adds, at the positions that `_spread` leaves free."""

    def __init__(self, workload: Workload) -> None:
        self._blocks, self._added = workload.blocks, list[tuple[int, ...]]()

    def add(self, size: int, start: int, end: int, stream: int | None = None, role: int = roles.COMMUNICATION) -> None:
        beside = self._blocks[min(start // _SLOTS, len(self._blocks) - 1)]
        origin = beside["origin"] if stream is None else stream
        self._added += [(size, start, end, end, origin, role, beside["call"])] * (size > 0)

    def gather(self, turns: list[tuple[int, int]], end: int, *, is_backward: bool) -> None:
        """Add the all-gather buffers.

        `turns` are each unit's position and bytes. In the forward pass, a buffer lives until the next one is copied
        out. In the backward pass, it is prefetched one unit early.
        """
        starts = [start for start, _ in turns]
        for (start, size), before, after in zip(turns, [None, *starts], [*starts[1:], end], strict=False):
            if is_backward:
                first = _at(start, _GATHER) if before is None else _at(before, _PREFETCH)
                self.add(size, first, _at(start, _PREFETCH), GATHER_STREAM)
            else:
                self.add(size, _at(start, _GATHER), _at(after, _PREFETCH), GATHER_STREAM)

    def among(self, blocks: PlannedBlocks) -> PlannedBlocks:
        added = np.zeros(len(self._added), PLANNED)
        columns = np.array(self._added, np.int64).reshape(-1, 7).T
        for name, column in zip(("requested", "start", "end", "done", "origin", "role", "call"), columns, strict=True):
            added[name] = column
        added["phase"] = self._blocks["phase"][np.minimum(added["start"] // _SLOTS, len(self._blocks) - 1)]
        added["phase"][np.isin(added["role"], (roles.GRADIENT, roles.TEMPORARY))] = BACKWARD
        added["phase"][added["phase"] == OPTIMIZER] = BACKWARD
        return np.concatenate([blocks, added])


def _bytes(weights: list[Weight], *, only_trained: bool = False) -> int:
    return sum(each.bytes for each in weights if each.trains or not only_trained)


class _Sharding:
    """Adds FSDP's work for one model that was recorded whole."""

    def __init__(self, workload: Workload, model: Module, gpus: int, buffers: _Buffers, blocks: PlannedBlocks) -> None:
        """`blocks` come from `_spread`. Their gradients are changed in place."""
        self._workload, self._model, self._gpus, self._buffers, self._blocks = workload, model, gpus, buffers, blocks
        layers = [layer for group in layer_groups(model) for layer in group]
        self._units = {module.number: unit for unit in (model, *layers) for module in unit.tree}
        self._weights = {unit: list[Weight]() for unit in (model, *layers)}
        self._holders = defaultdict[int, list[int]](list)  # A tied weight belongs to several modules.
        for module in model.tree:
            for weight in module.weights:
                self._holders[weight.address or id(weight)].append(module.number)
        for weight in model.all_weights:
            self._weights[self._units[self._holders[weight.address or id(weight)][0]]].append(weight)
        numbers, index = np.unique(workload.blocks["module"], return_inverse=True)
        self._unit_of = np.array([self._units.get(each, Module()).number for each in numbers.tolist()], int)[index]
        older = select(workload.blocks, (blocks["role"] == roles.GRADIENT) & (blocks["phase"] == NO_PHASE))
        self._gradient_ends = dict.fromkeys(self._weights, int(older["end"].max(initial=0)))

    def _passes(self) -> Iterator[tuple[bool, _Turn, list[_Turn]]]:
        """For each pass: whether it is a backward pass, the root unit's turn, and its layers' turns."""
        blocks, models = self._workload.blocks, self._workload.models
        phase = blocks["phase"]
        for run in _runs(
            np.flatnonzero(np.isin(phase, (FORWARD, BACKWARD))), phase, blocks["call"] * (phase == FORWARD)
        ):
            if not len(own := run[self._unit_of[run] > 0]):
                continue
            inside, is_backward = own[self._unit_of[own] != self._model.number], bool(phase[run[0]] == BACKWARD)
            layers = [_Turn(models[self._unit_of[r[0]]], r[0], r[-1] + 1) for r in _runs(inside, self._unit_of)]
            whole = run if is_backward else own  # A loss is often a module of its own, inside the model's call.
            yield is_backward, _Turn(self._model, whole[0], whole[-1] + 1), layers

    def add(self) -> None:
        gathered_since, has_layers = None, False
        for is_backward, whole, layers in self._passes():
            turns = [(each.start, _bytes(self._weights[each.unit])) for each in layers]
            for (start, size), layer in zip(turns, layers, strict=True):
                self._buffers.add(size, _at(start, _COPY_OUT), _at(layer.end, _RESHARD))
            # The model's own weights stay gathered until its backward pass is over.
            is_gathered, has_layers = gathered_since is not None, has_layers or bool(layers)
            own = 0 if is_gathered or is_backward else _bytes(self._weights[self._model])
            gathered_since = gathered_since if is_gathered else whole.start
            if self._gpus > 1:
                self._buffers.gather([(whole.start, own), *turns], whole.end, is_backward=is_backward)
            if is_backward:
                self._hold_the_rest(gathered_since, whole.end)
                self._scatter([*layers, whole])
                gathered_since = None
        self._hold_the_rest(gathered_since, FOREVER)
        if not self._unit_of.any():  # The model has not run yet, but must gather at least this much.
            largest, end = max(map(_bytes, self._weights.values())), len(self._blocks)
            self._buffers.add(largest * (self._gpus > 1), _at(end, _GATHER), FOREVER, GATHER_STREAM)
            self._buffers.add(largest, _at(end, _COPY_OUT), FOREVER)
        elif len(self._weights) > 1 and not has_layers:
            raise GpuvizError("gpus: this recording does not show when each layer runs; record the job uncompiled")

    def _hold_the_rest(self, since: int | None, until: int) -> None:
        if since is not None:
            self._buffers.add(_bytes(self._weights[self._model]), _at(since, _COPY_OUT), _at(until, _RESHARD))

    def _gradients_in(self, turn: _Turn) -> Indexes:
        """A copy that autograd makes may be in no module."""
        within = slice(turn.start, turn.end)
        is_own = np.isin(self._unit_of[within], (turn.unit.number, 0))
        is_own &= (self._unit_of[within] > 0) | (self._blocks["module"][within] == 0)
        return turn.start + np.flatnonzero(is_own & (self._blocks["role"][within] == roles.GRADIENT))

    def _scatter(self, turns: list[_Turn]) -> None:
        """A unit's full gradients live until its backward ends, and its reduce-scatter buffer until the next unit's
        ends.
        """
        last_turns = sorted({turn.unit: turn for turn in turns}.values(), key=lambda turn: turn.end)
        ends, step_ends = [turn.end for turn in last_turns], np.append(self._workload.step_ends() + 1, FOREVER)
        for turn, following in zip(last_turns, [*ends[1:], None], strict=True):
            size, done = _bytes(self._weights[turn.unit], only_trained=True), _at(turn.end, _SCATTERED)
            recorded = self._gradients_in(turn)
            if not len(recorded):
                self._add_whole_gradients(turn)
            free_at(self._blocks, recorded, done)
            self._blocks["role"][recorded] = roles.TEMPORARY
            until = _at(turn.end, _GATHER) if following is None else _at(following, _SCATTER)
            self._buffers.add(size, _at(turn.end, _SCATTER), until)
            if self._gradient_ends[turn.unit] > turn.end:  # This gradient is added to an earlier pass's.
                self._buffers.add(size // self._gpus, done, done + 1, SCATTER_STREAM)
                continue
            cleared = self._workload.blocks["end"][recorded].max(initial=0) or step_ends[step_ends > turn.end][0]
            self._gradient_ends[turn.unit] = cleared
            self._buffers.add(size // self._gpus, done, _at(cleared, _RESHARD), SCATTER_STREAM, roles.GRADIENT)

    def _add_whole_gradients(self, turn: _Turn) -> None:
        """Add full gradients where the recorded pass freed each after adding it to another or to DDP's bucket."""
        modules = self._blocks["module"][turn.start : turn.end].tolist()
        last = dict(zip(modules, range(turn.start + 1, turn.end + 1), strict=True))
        for weight in (each for each in self._weights[turn.unit] if each.trains):
            made = _at(max(last.get(each, turn.end) for each in self._holders[weight.address or id(weight)]), _RESHARD)
            self._buffers.add(weight.bytes, made, _at(turn.end, _SCATTERED), role=roles.TEMPORARY)


def recorded_shards(workload: Workload) -> int | None:
    """The number of ranks over which the job already shards with FSDP2. None if it does not."""
    notes, most = workload.trace.notes, max((each.shards for each in workload.models.weights), default=1)
    if any(frameworks.has_run(notes, code) for code in (frameworks.FSDP_FIRST_GATHER, frameworks.FSDP_LATER_GATHER)):
        return workload.trace.world_size if workload.models.is_coarse else most
    if most > 1 or frameworks.has_run(notes, frameworks.FSDP):
        raise GpuvizError("gpus: this job shards its weights already, but no FSDP2 all-gather of them was recorded")
    return None


def _add_missing_gathers(workload: Workload, buffers: _Buffers) -> None:
    """On one rank FSDP copies each unit's weights out with no buffer in between."""
    codes, blocks = (frameworks.FSDP_FIRST_GATHER, frameworks.FSDP_LATER_GATHER), workload.blocks
    is_copy = workload.made_by(lambda owner: any(code.is_among(owner.stack) for code in codes))
    others = np.cumsum(~workload.made_by(lambda owner: frameworks.FSDP_BUFFERS.is_among(owner.stack)))
    for run in _runs(np.flatnonzero(np.isin(blocks["phase"], (FORWARD, BACKWARD))), blocks["phase"]):
        units = _runs(run[is_copy[run]], others)
        turns = [(int(unit[0]), int(blocks["requested"][unit].sum())) for unit in units]
        is_backward = bool(blocks["phase"][run[0]] == BACKWARD)
        buffers.gather([(int(run[0]), 0)] * is_backward + turns, int(run[-1]), is_backward=is_backward)


def _with_shards(models: Models, chosen: list[Module], share: float, gpus: int) -> Models:
    """The optimizers' models read the weights' sizes from here."""
    shards = {
        weight: weight._replace(bytes=math.ceil(weight.bytes * share), shards=gpus)
        for model in chosen
        for module in model.tree
        for weight in module.weights
    }

    def copied(module: Module, parent: Module | None) -> Module:
        weights = [shards.get(each, each) for each in module.weights]
        copy = replace(module, weights=[each._replace() for each in weights], parent=parent)
        copy.children = [copied(child, copy) for child in module.children]
        return copy

    return Models((each for root in models.roots for each in copied(root, None).tree), is_coarse=models.is_coarse)


def _split(workload: Workload, chosen: list[Module]) -> Mask:
    """A mask of the blocks that are sharded: the parameters, and all that the optimizer allocates."""
    blocks = workload.blocks
    sizes = [each.bytes for each in distinct(weight for model in chosen for weight in model.all_weights)]
    is_weight = (blocks["role"] == roles.PARAMETER) & np.isin(blocks["requested"], sizes)
    return (
        is_weight
        | (blocks["role"] == roles.STATE)
        | (blocks["phase"] == OPTIMIZER) & (blocks["role"] != roles.WORKSPACE)
    )


def sharded(workload: Workload, gpus: int) -> Workload:
    """A job that uses FSDP2 already keeps its own units and dtypes. Any other gets those of `lines_to_shard`."""
    if not (chosen := chosen_models(workload)):
        raise GpuvizError("gpus: this recording does not show the weights of a model that could be sharded")
    blocks, buffers, shards = _spread(workload.blocks), _Buffers(workload), recorded_shards(workload)
    is_split, is_gradient = _split(workload, chosen), blocks["role"] == roles.GRADIENT
    if shards:
        # FSDP makes each shard from a whole weight, which it frees at once.
        is_split &= (blocks["role"] != roles.PARAMETER) | (
            workload.blocks["end"] > workload.passes().min(initial=FOREVER)
        )
        is_split |= is_gradient
        if shards == 1 < gpus:
            _add_missing_gathers(workload, buffers)
    elif workload.models.is_coarse and not any(model.children for model in chosen):
        raise GpuvizError("gpus: this recording names no modules, so it does not show which layers to gather")
    else:
        for model in chosen:
            _Sharding(workload, model, gpus, buffers, blocks).add()
        is_split |= is_gradient & (blocks["phase"] == NO_PHASE)
    share = (shards or 1) / gpus
    blocks["requested"][is_split] = np.ceil(blocks["requested"][is_split] * share)
    is_bucket = workload.made_by(lambda owner: frameworks.DDP_BUCKETS.is_among(owner.stack[-1:]))
    models = _with_shards(workload.models, chosen, share, gpus)
    return workload.with_blocks(buffers.among(select(blocks, ~is_bucket)), models=models)
