"""Finishes a first step that ran out of memory, from the layers that ran and the parameters of those that did not."""

from __future__ import annotations

import itertools
from collections import Counter

import numpy as np

from gpuviz.analysis.attribution import roles
from gpuviz.analysis.prediction.changes import optimizers
from gpuviz.analysis.prediction.changes.checkpointing import recomputes
from gpuviz.analysis.prediction.recorded.parameters import Parameter, layer_in, layer_sizes, module_classes, trainable
from gpuviz.analysis.prediction.recorded.workload import (
    BACKWARD,
    FOREVER,
    FORWARD,
    OPTIMIZER,
    PLANNED,
    PlannedBlocks,
    Workload,
    free_at,
    steps_from,
)
from gpuviz.analysis.prediction.step.logits import logits_of
from gpuviz.core import select
from gpuviz.core.array_types import Indexes, Mask
from gpuviz.units import counted


class Draft:
    """The failed step, with its remaining parts added one after another.

    With `as_floor`, only what must still come is added. Otherwise it is also what probably will.
    """

    def __init__(self, workload: Workload, first: int, *, as_floor: bool) -> None:
        """The step's first block has the index `first`."""
        self._workload, self._first, self._as_floor = workload, first, as_floor
        self._blocks, self._steps = workload.blocks.copy(), workload.steps
        self._now = workload.last_position + 1
        self._origin = int(workload.blocks["origin"][-1])
        self.assumptions: list[str] = []
        self.guessed = 0.0  # The bytes that were added for layers unlike any that finished.
        self._gradients, self._next_backward_at = np.zeros(0, int), FOREVER
        self._logits = logits_of(workload, self._in_step(FORWARD))
        # The Hugging Face Trainer drops the logits before the backward pass, and its AdamW is fused.
        files = {frame.file for frame in workload.trace.notes.frames.values()}
        self._under_trainer = any(file.endswith("/transformers/trainer.py") for file in files)
        failed_in = workload.owner(workload.blocks["owner"][-1]).stack
        self._under_generate = any(line.function == "generate" for line in failed_in)

    def finished(self) -> Workload:
        return self._workload.with_blocks(self._blocks, steps=self._steps)

    def finished_at_most(self) -> Workload:
        """Many loops call zero_grad() just before backward(), and a first step cannot show whether this one does."""
        blocks = self._blocks.copy()
        free_at(blocks, self._gradients, self._next_backward_at - 0.1)
        return self._workload.with_blocks(blocks, steps=self._steps)

    def begin_at(self, first: int) -> None:
        """Take the blocks from that earlier index on into the step too."""
        self._first = first

    def _later(self, room: float = 1) -> float:
        self._now += room
        return self._now

    def _append(self, blocks: PlannedBlocks) -> None:
        self._blocks = np.concatenate([self._blocks, blocks])

    def _block(self, size: float, role: int, phase: int, module: int, *, grows: bool) -> PlannedBlocks:
        block = np.zeros(1, PLANNED)
        block[["requested", "start", "end", "done"]] = size, self._later(), FOREVER, FOREVER
        block[["role", "phase", "module", "origin"]] = role, phase, module, self._origin
        block[["linear", "least", "most"]] = grows, grows, grows
        return block

    def _in_step(self, phase: int) -> Mask:
        return (np.arange(len(self._blocks)) >= self._first) & (self._blocks["phase"] == phase)

    def add_remaining_layers(self) -> None:
        """Each repeats a finished layer of its class."""
        classes, sizes = module_classes(self._workload.trace), layer_sizes(self._workload.parameters)
        layer_of, forward = self._workload.layers_of(self._blocks), self._in_step(FORWARD)
        failed = layer_of[-1]
        finished = [layer for layer in dict.fromkeys(layer_of[forward]) if layer and layer != failed]
        models = finished or [failed]  # Where even the first layer failed, each has at least the part of it that ran.
        scale, added = 1.0, 0

        def kind(layer: str) -> str:
            return classes.get(layer) or layer.rpartition(".")[0]

        # A decoder that has not begun may be given far fewer tokens than the encoder was.
        decoder = self._logits.unbegun_decoder if self._logits and self._as_floor else None
        known = itertools.takewhile(lambda path: path != decoder, classes)
        for layer in (path for path in known if path == layer_in(path) and path not in models):
            if not (alike := [other for other in models if kind(other) == kind(layer)]):
                continue
            twins = [other for other in alike if sizes[other] == sizes[layer]]
            # The latest layer's result is still live even if it is not saved, so the one before is the better model.
            source = (twins or [other for other in alike if sizes[other] == sizes[alike[-1]]])[-2:][0]
            made = self._workload.blocks[forward & (layer_of == source)]
            if source == models[-1] and self._as_floor and len(made) > 1:
                free_at(made, -1, made["start"][-1] + 0.5)
            if layer == failed:
                so_far = np.flatnonzero(forward & (layer_of == failed) & (self._workload.blocks["end"] == FOREVER))
                free_at(self._blocks, so_far, self._later())
            least, most = sizes[layer].activations_over(sizes[source])
            # The first layer of a stage still works partly at the size of the stage before.
            before, scale = scale, least if self._as_floor else most
            of_activations = scale if self._as_floor else max(scale, min(before, 2 * scale))
            self._repeat(made, source, layer, of_activations, sizes[layer].bytes / (sizes[source].bytes or 1) or 1)
            if not (twins and finished):
                self.guessed += of_activations * made["requested"][made["end"] == FOREVER].sum()
            added += 1
        self.assumptions += [f"{counted(added, 'more layer')} like those that ran"] if added else []

    def _repeat(self, made: PlannedBlocks, source: str, layer: str, of_activations: float, of_weights: float) -> None:
        """Add the blocks that `source` made once more, for `layer`, with their sizes multiplied by those factors."""
        copy, workload = select(made, made["role"] != roles.WORKSPACE), self._workload
        first, last = made["start"][[0, -1]]
        shift = self._later() - first
        copy["start"] += shift
        free_at(
            copy, slice(None), np.where(copy["end"] == FOREVER, FOREVER, np.minimum(copy["end"], last + 0.5) + shift)
        )
        copy["requested"] = copy["requested"] * np.where(copy["linear"] > 0, of_activations, of_weights)
        paths = [layer + workload.modules[number].removeprefix(source) for number in copy["module"].tolist()]
        copy["module"], copy["tensor"] = list(map(workload.module_number, paths)), 0
        self._append(copy)
        self._later(last - first + 1)

    def _is_32_bit(self) -> bool:
        table = max(self._workload.parameters, key=lambda each: each.bytes)
        return table.shape is not None and table.bytes == 4 * table.elements and roles.CAST not in self._blocks["role"]

    def add_logits_and_loss(self) -> None:
        """Cross entropy's backward pass holds three tensors of the logits' shape at once."""
        layer_of = self._workload.layers_of(self._blocks)
        if not (logits := self._logits) or (layer_of[self._in_step(BACKWARD)] != "").any():
            return
        if self._as_floor and logits.unbegun_decoder:
            return
        count, blocks = logits.elements, self._blocks
        if recomputes(self._workload):  # No graph holds the layers' cast weights, so they end with the forward pass.
            free_at(
                blocks, (blocks["role"] == roles.CAST) & (blocks["end"] == FOREVER) & (layer_of != ""), self._later()
            )
        is_32_bit = self._is_32_bit()
        width = 4 if logits.is_upcast or is_32_bit or not self._as_floor else 2
        made = (np.arange(len(blocks)) >= self._first) & (blocks["end"] == FOREVER) & (layer_of == "")
        free_at(blocks, made & (blocks["requested"] >= 1.8 * count) & (blocks["linear"] > 0), self._later())
        module = self._workload.module_number(logits.head)
        held = (
            []
            if self._as_floor or self._under_trainer
            else [self._block(count * (4 if is_32_bit else 2), roles.ACTIVATION, FORWARD, module, grows=True)]
        )
        parts = [self._block(count * width, roles.ACTIVATION, FORWARD, module, grows=True)]
        parts += [self._block(count * width, roles.TEMPORARY, BACKWARD, module, grows=True) for _ in range(2)]
        added = np.concatenate([*held, *parts])
        free_at(added, slice(None), self._later())
        self._append(added)
        self.assumptions.append("the logits and their loss")

    def add_logits_for_inference(self) -> None:
        """Most jobs then make a 32-bit tensor of their shape. Neither is certain, as the last token's may be enough."""
        if not self._logits or self._as_floor or self._under_generate:
            return
        head, modules = self._workload.module_number(self._logits.head), self._workload.blocks["module"][self._first :]
        if head in modules and head != modules[-1]:
            return
        widths = [4] if head in modules else [4 if self._is_32_bit() else 2, 4]
        for width in widths:
            self._append(self._block(self._logits.elements * width, roles.TEMPORARY, FORWARD, head, grows=True))
        free_at(self._blocks, slice(-len(widths), None), self._later())
        self.assumptions.append("the logits")

    def _to_train(self) -> list[Parameter]:
        parameters = self._workload.parameters
        return [] if self._as_floor and all(each.trains is None for each in parameters) else trainable(parameters)

    def _add_workspaces(self) -> Indexes:
        """cuBLAS takes one workspace for the forward pass's thread, and one for the backward pass's.

        From torch 2.15 each matmul has a temporary workspace. They are modelled as one block, whose index is returned
        so that the caller can free it.
        """
        blocks, workload, first_added = self._blocks, self._workload, len(self._blocks)
        of_that_size = np.isin(blocks["requested"], roles.WORKSPACE_SIZES[:2])
        seen = of_that_size & (blocks["role"] == roles.WORKSPACE)
        if are_brief := (workload.trace.notes.version_of("torch") or (0, 0)) >= (2, 15):
            free_at(blocks, seen & (blocks["end"] == FOREVER), workload.last_position + 0.5)
        if not self._as_floor and workload.device >= 0 and "Linear" in module_classes(workload.trace).values():
            sizes = blocks["requested"][seen | (of_that_size & (blocks["role"] == roles.OLDER))].tolist()
            size = max(sizes, default=roles.WORKSPACE_SIZES[0])
            for _ in range(1 if are_brief else 2 - len(sizes)):
                self._append(self._block(size, roles.WORKSPACE, BACKWARD, 0, grows=False))
        return np.arange(first_added, len(self._blocks) if are_brief else 0)

    def add_backward(self) -> None:
        """Saved blocks are freed from last to first, and each module's gradients are made as it is reached."""
        brief_workspaces = self._add_workspaces()
        blocks, workload = self._blocks, self._workload
        live = (blocks["end"] == FOREVER) & (blocks["role"] != roles.WORKSPACE)
        is_gradient = self._in_step(BACKWARD) & (blocks["linear"] == 0)
        free_at(blocks, passing := live & self._in_step(BACKWARD) & ~is_gradient, self._later())
        blocks["role"][passing] = roles.TEMPORARY
        existing = Counter(
            blocks["requested"][live & (blocks["role"] == roles.GRADIENT) & (blocks["linear"] == 0)].tolist()
        )
        waiting: dict[int, list[int]] = {}
        for parameter in self._to_train()[::-1]:
            existing[parameter.bytes] -= 1
            if existing[parameter.bytes] < 0:
                waiting.setdefault(workload.module_number(parameter.module), []).append(parameter.bytes)
        forward = np.flatnonzero(self._in_step(FORWARD) & (blocks["role"] != roles.WORKSPACE))
        layer_of, added = self._workload.layers_of(self._blocks), [blocks[:0]]
        recomputed = (
            0.5 if recomputes(workload) and not self._as_floor else 0
        )  # About half of a layer's blocks are saved.
        for layer, run in itertools.groupby(forward[::-1].tolist(), layer_of.__getitem__):
            indexes = list(run)
            if layer and recomputed:
                size = recomputed * blocks["requested"][indexes].sum()
                added.append(self._block(size, roles.TEMPORARY, BACKWARD, blocks["module"][indexes[0]], grows=True))
                free_at(added[-1], 0, self._later())
            for index in indexes:
                size, module, grows = blocks[["requested", "module", "linear"]][index].tolist()
                added += [
                    self._block(each, roles.GRADIENT, BACKWARD, module, grows=False) for each in waiting.pop(module, ())
                ]
                if live[index] and grows and not self._as_floor:  # Most saved blocks have a gradient of their size.
                    added.append(self._block(size, roles.TEMPORARY, BACKWARD, module, grows=True))
                    free_at(added[-1], 0, self._later())
                if live[index]:
                    free_at(blocks, index, self._later())
        added += [
            self._block(size, roles.GRADIENT, BACKWARD, module, grows=False)
            for module, sizes in waiting.items()
            for size in sizes
        ]
        free_at(blocks, brief_workspaces, self._later())
        self._append(np.concatenate(added))
        if self._to_train():
            self.assumptions.append("the gradients")

    def _state_to_come(self, whole: list[int], *, has_stepped: bool) -> list[int]:
        """After a step, more state comes only if layers were unfrozen. If there is none, it is kept somewhere else."""
        older = self._blocks[: self._first]
        live = older["requested"][(older["role"] == roles.STATE) & (older["end"] == FOREVER)].tolist()
        if has_stepped and (self._as_floor or not live or sum(live) > 0.9 * sum(whole)):
            return []
        return list((Counter(whole) - Counter(live)).elements())

    def add_optimizer_and_next_step(self) -> None:
        """The second step is the first one that has the optimizer's state beside its activations."""
        workload, blocks = self._workload, self._blocks
        has_stepped = (
            len(workload.steps) > 0
            or (blocks["role"][: self._first] == roles.STATE).sum() > len(workload.parameters) / 2
        )
        in_optimizer = self._in_step(OPTIMIZER)
        parameters = trainable(workload.parameters) if in_optimizer.any() else self._to_train()
        if in_optimizer.any() and all(each.trains is None for each in workload.parameters):
            gradients = (blocks["role"] == roles.GRADIENT) & (blocks["end"] == FOREVER)
            parameters = [Parameter(size) for size in blocks["requested"][gradients].tolist()]
        needs = optimizers.recorded_needs(workload, parameters)
        may_have_one = workload.trace.notes.optimizers or not workload.trace.notes.models  # Old files note neither.
        if needs is None and may_have_one and not self._as_floor and not has_stepped:
            needs = optimizers.needs_of(
                "fused" if self._under_trainer else "adamw", parameters, on_gpu=workload.device >= 0
            )
            self.assumptions.append("AdamW's state, since the optimizer's own is unknown")
        elif needs:
            needs = needs._replace(state=self._state_to_come(needs.state, has_stepped=has_stepped))
            self.assumptions += [f"{optimizers.recorded_class(workload)}'s state"] if needs.state else []
        free_at(blocks, in_optimizer & (blocks["end"] == FOREVER), self._later())
        blocks["role"][in_optimizer] = roles.TEMPORARY  # The update that failed is drafted afresh, with its state.
        start, end = self._later(), self._later()
        self._append(
            optimizers.step_blocks(needs or optimizers.Needs([], []), start, end, self._origin, with_state=True)
        )
        blocks = self._blocks
        gradients = (blocks["role"] == roles.GRADIENT) & (blocks["end"] == FOREVER)
        free_at(blocks, gradients, self._later())
        step = np.delete(blocks, np.flatnonzero(in_optimizer))[self._first :]
        again = select(step, step["end"] != FOREVER)
        shift = self._later() - step["start"].min()
        for name in ("start", "end", "done"):
            again[name] += shift
        if len(in_backward := again["start"][again["phase"] == BACKWARD]) and not self._under_trainer:
            self._gradients, self._next_backward_at = np.flatnonzero(gradients), float(in_backward.min())
        self._append(again)
        self._steps = np.concatenate([self._steps, steps_from([start, start + shift], [end, end + shift])])
