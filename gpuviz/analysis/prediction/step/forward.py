"""Estimates the rest of a first forward pass, from the weights of the modules that have not run."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from gpuviz.analysis import frameworks
from gpuviz.analysis.attribution import roles
from gpuviz.analysis.prediction.changes.checkpointing import KEPT_WITHOUT_AUTOGRAD, recomputed
from gpuviz.analysis.prediction.recorded.batches import main_call
from gpuviz.analysis.prediction.recorded.models import Module
from gpuviz.analysis.prediction.recorded.workload import BACKWARD, FOREVER, FORWARD, free_at
from gpuviz.core import select
from gpuviz.core.array_types import Indexes
from gpuviz.units import counted

from .draft import Draft, Level
from .outputs import Operator, Output, next_output, operator_of

# Each constant has three figures: for the lower bound, the likely step, and the upper bound.
_SHARE_OF_A_GUESS = (0.75, 1, 1.75)  # For a module unlike any that ran. The lower bound counts only convolutions.
_COPIES_IN_A_LOSS = (3, 3, 4.5)  # Copies of the logits. Cross entropy's backward pass holds three.
_COPIES_IN_INFERENCE = (0, 1, 2.5)
_UNSEEN_WORK = (0, 0, 0.15)  # For code with no weights, as a share of what the pass keeps.
_REST_OF_A_LOOP = (0, 0, 2)  # As a multiple of what the loop has kept so far.
_MOST_KEPT_BY_A_LINE = 16  # In one call of one module. More than this means a loop.
# How many output-sized tensors a module saves for backward: usually, and if only a norm follows it.
_USUAL_SAVED, _FEWEST_SAVED = 3, 2


class _Run(NamedTuple):
    """The blocks from one module's first to the next module's first, including the code between the two."""

    module: Module
    start: int
    end: int


class RestOfForward:
    def __init__(self, draft: Draft, *, trained: list[Module]) -> None:
        """`trained` are the models that this step trains, whether or not it has called them yet."""
        self._draft, self._level, self._trained = draft, draft.level, trained
        workload = self._workload = draft.workload
        self._runs: dict[int, list[_Run]] = defaultdict(list)  # By the module's form.
        self._open: dict[Module, int] = {}  # The modules that were running at the OOM, and where each began.
        self._closed: dict[Module, int] = {}  # The same for the modules that had returned.
        self._outputs: list[Output] = []
        self._repeated = self._guessed = 0
        self._second_input = 0, 1.0  # Where a decoder begins, and its tokens as a share of the encoder's positions.
        forward = np.flatnonzero(draft.in_step(FORWARD) & (draft.blocks["module"] > 0))
        self._follow(forward)
        self._ran = {each.operator.module for each in self._outputs}
        calls = workload.calls[draft.blocks["call"][forward]]
        numbers = [n for n in dict.fromkeys(calls["module"][::-1].tolist()) if workload.models[n].all_weights]
        self._called = [workload.models[number] for number in numbers]  # The latest first.
        self._call, inputs = workload.calls[call := main_call(workload, draft.now)], workload.inputs_of(call)
        # The different sizes of its inputs of token ids. A table that has not run is given the last, as a decoder's is.
        alike = (each for each in inputs if (each.dtype, len(each.shape or ())) == ("int64", 2))
        self._tokens = list(dict.fromkeys(each.elements or 1 for each in alike))
        refused = workload.owner(draft.blocks["owner"][-1])
        self._is_in_a_call = refused.phase == "forward" and refused.call_site is not None
        self._skips_logits = frameworks.SKIPS_LOGITS.is_among(refused.stack)
        self._recomputes = bool((recomputed(workload) & draft.in_step(FORWARD)).any())
        kept = select(draft.blocks, draft.in_step(FORWARD) & draft.live)
        self._kept = float((kept["requested"] * kept["linear"]).sum())
        seen = sum(each.elements for each in self._outputs)
        self._saved_per_element = self._kept / seen if seen and self._call["grad"] else None

    def _follow(self, forward: Indexes) -> None:
        """Find where each module with weights began and ended, and the output of each that has a matrix."""
        blocks, models = self._draft.blocks, self._workload.models
        turns = np.flatnonzero((np.diff(blocks["module"][forward]) != 0) | (np.diff(blocks["call"][forward]) != 0)) + 1
        call, last = 0, 0
        for turn in np.split(forward, turns) if len(forward) else ():
            module, start = models[blocks["module"][turn[0]]], int(turn[0])
            running = [each for each in module.lineage if each.all_weights]
            is_new_call, call = blocks["call"][start] != call, blocks["call"][start]
            if running and (is_new_call or running[-1] not in self._open):
                for each in [each for each in self._open if is_new_call or each not in running]:
                    self._closed[each] = self._open.pop(each)
                    self._runs[each.form].append(_Run(each, self._closed[each], last + 1 if is_new_call else start))
                for each in running:
                    self._open.setdefault(each, start)
                if is_new_call:  # This call may run them again.
                    called = models[self._workload.calls["module"][call]]
                    self._closed = {each: at for each, at in self._closed.items() if called not in each.lineage}
            last = int(turn[-1])
            results = turn[(blocks["end"][turn] > last + 1) & (blocks["linear"][turn] > 0)]
            if len(results) and not module.children and (operator := operator_of(module)):
                self._outputs.append(self._output(operator, int(results[-1])))

    def _output(self, operator: Operator, position: int) -> Output:
        size, number = self._draft.blocks[["requested", "tensor"]][position].tolist()
        shape, elements = self._workload.tensors[number].shape, self._workload.tensors[number].elements
        features = (
            shape[-1] if shape and not operator.kernel and operator.module.builtin != "Linear" else operator.outputs
        )
        return Output(operator, (elements or size / self._itemsize(operator, position)) / max(features, 1))

    def _itemsize(self, operator: Operator, position: int = -1) -> int:
        """The item size of the operator's output, in the call that was running at that position."""
        bits = self._workload.calls["autocast"][self._draft.blocks["call"][position]]
        return int(bits) // 8 if bits > 0 and not operator.is_table else max(operator.itemsize, 2)

    def _repeat(self, module: Module, twin: _Run) -> None:
        """Replace the module's partial run with a copy of a matching module's blocks."""
        draft = self._draft
        if module in self._open:
            draft.free((draft.blocks["start"] >= self._open[module]) & (draft.blocks["role"] != roles.WORKSPACE))
        made = draft.blocks[twin.start : twin.end]
        made = select(made, (made["role"] != roles.WORKSPACE) & (made["phase"] == FORWARD))
        numbers = {old.number: new.number for old, new in zip(twin.module.tree, module.tree, strict=False)}
        if twin.start < self._second_input[0]:
            made["requested"] = made["requested"] * (1 + made["linear"] * (self._second_input[1] - 1))
        made["module"], made["call"] = [numbers.get(number, number) for number in made["module"].tolist()], 0
        # The last matching module's output is live in any case, as the next one's input.
        if len(self._runs[module.form]) == 1 and (self._level is Level.LOWER_BOUND or not self._call["grad"]):
            free_at(made, np.flatnonzero(made["linear"] > 0)[-1:], twin.end)
        added = draft.append(made)
        outlives_it = added[(made["end"] > twin.end) & (made["end"] < FOREVER)]  # As the next layer's input does.
        free_at(draft.blocks, outlives_it, draft.now + 1)
        self._repeated += 1

    def _twin(self, module: Module) -> _Run | None:
        """Find a module of the same form that ran.

        The lower bound trusts only a sibling, since other layers may get other inputs.
        """
        is_layer = (module.children or not module.builtin) and not module.is_container
        runs = self._runs[module.form] if is_layer else []
        runs = [each for each in runs if self._level is not Level.LOWER_BOUND or each.module.parent is module.parent]
        so_far = len(self._workload.blocks) - self._open.get(module, len(self._workload.blocks))
        runs = [each for each in runs if 2 * (each.end - each.start) > so_far]  # Otherwise it took a shorter path.
        if runs and self._level is Level.HIGHEST:
            return max(runs, key=lambda each: self._draft.blocks["requested"][each.start : each.end].sum())
        return runs[-2:][0] if runs else None

    def _next_output(self, operator: Operator) -> Output:
        output = next_output(operator, self._outputs)
        return Output(operator, self._tokens[-1]) if self._second_input[0] else output

    def _guess(self, operator: Operator, *, saves: bool) -> None:
        draft, number, itemsize = self._draft, operator.module.number, self._itemsize(operator)
        if operator.is_table and self._tokens and not self._second_input[0]:
            self._second_input = draft.now, self._tokens[-1] / self._outputs[-1].positions
        self._outputs.append(output := self._next_output(operator))
        self._guessed += 1
        if self._level is Level.LOWER_BOUND and not (operator.kernel and saves and self._saved_per_element):
            return
        elements = output.elements * self._level.pick(*_SHARE_OF_A_GUESS)
        if saves and itemsize < operator.itemsize:
            draft.add([each.bytes / 2 for each in operator.module.weights], roles.CAST, FORWARD, number, grows=False)
        brief = draft.add(
            [elements * itemsize] * self._level.pick(0, 1, 2), roles.TEMPORARY, FORWARD, number, grows=True
        )
        saved = elements * max(self._saved_per_element or _USUAL_SAVED * itemsize, itemsize * (not self._recomputes))
        if self._level is Level.LOWER_BOUND or operator.is_table:
            saved = min(saved, elements * itemsize * _FEWEST_SAVED)
        parts = max(round(saved / (elements * itemsize)), 1) if elements and saves else 0
        draft.add([saved / max(parts, 1)] * parts, roles.ACTIVATION, FORWARD, number, grows=True)
        draft.free(brief)

    def _finish(self, module: Module, head: Module | None, *, saves: bool) -> None:
        if not module.all_weights or module is head or (module in self._closed and not module.is_container):
            return
        if twin := self._twin(module):
            self._repeat(module, twin)
            return
        start = self._open.get(module, self._draft.now)
        if module not in self._open and self._outputs and (operator := operator_of(module)):
            self._guess(operator, saves=saves)
        for child in sorted(module.children, key=lambda each: each not in self._open):
            self._finish(child, head, saves=saves)
        if not saves:  # Only its result outlives it.
            own = self._draft.live & (self._draft.blocks["start"] >= start)
            self._draft.free(np.flatnonzero(own & ~np.isin(self._draft.blocks["role"], KEPT_WITHOUT_AUTOGRAD))[:-1])
        self._runs[module.form].append(_Run(module, start, self._draft.now))
        self._closed[module] = start

    def _head(self, model: Module) -> tuple[Operator | None, Operator | None]:
        """The operator whose output goes into the loss, and any embedding with a row for each of its outputs."""
        operators = [each for each in map(operator_of, model.tree) if each]
        tables = {each.inputs: each for each in operators if each.is_table}
        others = [each for each in operators if not each.is_table and not each.module.children]
        # A layer's width may equal an embedding's length by chance, but a head is the only module of its form.
        forms = [each.module.form for each in others]
        single = [each for each in others if forms.count(each.module.form) == 1]
        heads = [each for each in single if each.outputs in tables and each.inputs == tables[each.outputs].outputs]
        head = max(heads, key=lambda each: each.outputs) if heads else next(iter(others[-1:]), None)
        return head, tables[head.outputs] if head and heads else None

    def _add_loss(self, head: Operator, table: Operator | None, *, trains: bool) -> None:
        draft, level = self._draft, self._level
        known = [each for each in self._outputs if each.operator.module is head.module]
        # A decoder whose embedding has not run may be given far fewer tokens than the encoder was.
        tokens = [each for each in self._outputs if table and each.operator == table and table.module in self._ran]
        if level is Level.LOWER_BOUND and not (table and (known or tokens)) or self._skips_logits:
            return
        elements = (known or tokens or [self._next_output(head)])[-1].positions * head.outputs
        itemsize, began = self._itemsize(head), self._open.get(head.module, self._closed.get(head.module, draft.now))
        # Under autocast a loss is computed in 32 bits, and most other losses cast to that.
        notes = self._workload.trace.notes
        width = (
            4
            if level > Level.LOWER_BOUND
            or self._call["autocast"] > 0
            or frameworks.has_run(notes, frameworks.HUB_MODEL)
            else itemsize
        )
        copies = level.pick(*(_COPIES_IN_A_LOSS if trains else _COPIES_IN_INFERENCE))
        # The Hugging Face Trainer drops the logits themselves before the backward pass.
        own = itemsize * level.pick(False, frameworks.trainer_of(notes) != "transformers", True)
        made = draft.live & (draft.blocks["start"] >= began) & (draft.blocks["linear"] > 0)
        missing = elements * (own + copies * width) - draft.blocks["requested"][made].sum()
        parts = max(round(missing / max(elements * width, 1)), 1)
        added = draft.add([missing / parts] * parts, roles.TEMPORARY, FORWARD, head.module.number, grows=True)
        draft.free(added)
        if table:
            draft.blocks["tensor"][added] = len(self._workload.tensors) - 1
        draft.assumptions += ["the logits and their loss"] if table and missing > 0 else []

    def _add_rest_of_a_loop(self) -> None:
        draft, blocks = self._draft, self._workload.blocks
        # A backward pass that keeps this many is building its own graph, for a second derivative.
        is_looped = (blocks["owner"] == blocks["owner"][-1]) | ((blocks["phase"] == BACKWARD) & (blocks["linear"] > 0))
        kept = np.flatnonzero(is_looped & self._workload.live_at(len(blocks) - 1))
        if self._trained and len(kept := kept[kept >= draft.first]) > _MOST_KEPT_BY_A_LINE:
            so_far = select(blocks, (blocks["start"] >= kept[0]) & (blocks["linear"] > 0) & draft.live[: len(blocks)])
            for _ in range(self._level.pick(*_REST_OF_A_LOOP)):
                draft.append(so_far)
            draft.assumptions.append("a loop whose length is unknown")

    def add(self) -> None:
        draft, level, trains = self._draft, self._level, bool(self._trained)
        has_gradients = (draft.in_step(BACKWARD) & (draft.blocks["role"] == roles.GRADIENT)).any()
        in_backward = draft.in_step(BACKWARD).any()
        if level is Level.HIGHEST and (refused := draft.blocks[-1])["linear"]:  # The next operator has a result too.
            draft.free(draft.add([refused["requested"]], roles.TEMPORARY, int(refused["phase"]), grows=True))
        self._add_rest_of_a_loop()
        for model in self._called[:1] if not has_gradients else ():
            (head, table), saves = self._head(model), trains and bool(self._call["grad"])
            if self._is_in_a_call:
                self._finish(model, head and head.module, saves=saves)
            if head and self._outputs:
                self._add_loss(head, table, trains=saves)
        self._closed |= dict.fromkeys(self._called, 0)
        for model in self._workload.models.roots if self._outputs and not in_backward else ():
            saves = model in self._trained
            if model not in self._closed and level >= (Level.LIKELY if saves else Level.HIGHEST):
                self._add_model(model, saves=saves)
        if not in_backward:
            kept = select(draft.blocks, draft.in_step(FORWARD) & draft.live)
            unseen = (kept["requested"] * kept["linear"]).sum() * level.pick(*_UNSEEN_WORK)
            draft.add([unseen / 4] * 4, roles.ACTIVATION, FORWARD, grows=True)
        layers = [f"{counted(self._repeated, 'more layer')} like those that ran"] * bool(self._repeated)
        guesses = [f"{counted(self._guessed, 'module')} sized from the weights"] * bool(self._guessed)
        draft.assumptions[:0] = [*layers, *guesses]

    def _add_model(self, model: Module, *, saves: bool) -> None:
        """Add a model that the step has not called, or has not finished calling. Unless it trains, it saves nothing."""
        self._open = {}
        head, table = self._head(model)
        head = None if head and any(each in self._closed for each in head.module.lineage) else head
        self._finish(model, head and head.module, saves=saves)
        if head:
            self._add_loss(head, table, trains=saves)
