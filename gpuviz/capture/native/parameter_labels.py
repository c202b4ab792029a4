"""Notes what no stack can tell: each model's modules, its parameters, and each optimizer's options and state."""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from gpuviz.capture import clock
from gpuviz.capture.pipeline import Pipeline
from gpuviz.capture.referrers.objects import attributes, scan_for, subclasses
from gpuviz.capture.source import Source
from gpuviz.capture.torch_internals import (
    BUFFERS,
    PARAMETERS,
    SUBMODULES,
    form_of,
    layout_of,
    local_part,
    shards_of_gathered,
    storage_address,
)
from gpuviz.diagnostics import optional
from gpuviz.session.tables.model_rows import ModelRow, OptimizerRow, TensorRow
from gpuviz.session.tables.notes import Notes
from gpuviz.session.tables.rows import Note
from gpuviz.throttle import Throttle

from .tracker import Tracker

_BUDGET = 0.002  # The share of the job's time to spend on this.
_DEEPEST = 200


def _named_modules(module: object, path: str, seen: set[int]) -> Iterator[tuple[str, object]]:
    if module is None or id(module) in seen or path.count(".") > _DEEPEST:
        return
    seen.add(id(module))
    yield path, module
    for name, child in list(attributes(module).get(SUBMODULES, {}).items()):
        yield from _named_modules(child, f"{path}.{name}" if path else name, seen)


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple):
        return len(value) <= 4 and all(map(_is_plain, value))
    return value is None or type(value) in (bool, int) or (type(value) is float and math.isfinite(value))


def _describe_optimizer(torch: ModuleType, optimizer: object) -> OptimizerRow:
    addresses: list[int] = []
    options: dict[str, object] = {}
    for group in list(attributes(optimizer).get("param_groups", ())):
        own = {str(name): value for name, value in list(group.items()) if _is_plain(value)}
        options |= {name: value for name, value in own.items() if not options.get(name)}
        addresses += (layout_of(torch, local_part(tensor)).address for tensor in list(group.get("params", ())))
    # bitsandbytes keeps these outside the groups. The Trainer makes its 8-bit AdamW as `AdamW(optim_bits=8)`.
    outside = {"optim_bits": attributes(attributes(optimizer).get("args")), "is_paged": attributes(optimizer)}
    options |= {name: holder[name] for name, holder in outside.items() if name in holder and _is_plain(holder[name])}
    package = type(optimizer).__module__.partition(".")[0]
    return OptimizerRow(type(optimizer).__name__, package, options, list(filter(None, addresses)))


def _by_class(optimizers: list[OptimizerRow]) -> list[OptimizerRow]:
    """A class has one row, with the parameters of all its optimizers."""
    rows: dict[str, OptimizerRow] = {}
    for row in optimizers:
        earlier = rows.get(row.name, row).parameters or []
        rows[row.name] = row._replace(parameters=sorted({*earlier, *(row.parameters or ())}))
    return list(rows.values())


class _Optimizers:
    """Finds the job's optimizers by searching the heap. Wrapping their constructor would break torch.compile."""

    def __init__(self, base: type) -> None:
        self._base = base
        self._found: list[weakref.ref[Any]] = []
        self._references_then: dict[int, int] = {}
        self.current()  # The first search is done now, before the job's steps are under way.

    def _references(self) -> dict[int, int]:
        """Each instance holds a reference to its class, so that class's number rises when an optimizer is made.

        The base class is left out, since our own callers hold references to it for a while.
        """
        return {id(kind): sys.getrefcount(kind) for kind in subclasses(self._base) - {self._base}}

    @property
    def may_have_changed(self) -> bool:
        has_risen = any(count > self._references_then.get(kind, 0) for kind, count in self._references().items())
        return has_risen or any(each() is None for each in self._found)

    def current(self) -> list[Any]:
        if self.may_have_changed:
            self._references_then = self._references()
            self._found = list(map(weakref.ref, scan_for(subclasses(self._base))))
        return [each() for each in self._found]


class ParameterLabels(Source):
    """Labels tensors when a new model has run, after the first step of a new model or optimizer, and at a census."""

    def __init__(self, torch: ModuleType, tracker: Tracker) -> None:
        self._torch, self._tracker = torch, tracker
        self._modules_labelled = self._steps_seen = self._endings_seen = 0
        self._awaits_step = False
        self._throttle = Throttle(_BUDGET)
        self._optimizers = _Optimizers(torch.optim.Optimizer)

    def drain(self, pipeline: Pipeline, *, urgent: bool) -> None:
        if not (urgent or self._throttle.due):
            return
        modules = len(pipeline.names.modules)
        new_model, stepped = modules != self._modules_labelled, pipeline.steps != self._steps_seen
        self._modules_labelled, self._steps_seen = modules, pipeline.steps
        endings = len(pipeline.names.fatal) + len(pipeline.names.censuses)
        ended, self._endings_seen = endings != self._endings_seen, endings
        if not new_model and not ended and not (stepped and (self._awaits_step or self._optimizers.may_have_changed)):
            return
        self._awaits_step = new_model
        # The job keeps running meanwhile, and may change a model or an optimizer while it is being read.
        with self._throttle.running(), optional("labelling parameters"):
            pipeline.note(self._labels(pipeline.names))

    def _labels(self, known: Notes) -> list[Note]:
        tensors: list[tuple[Any, str, str]] = []  # Each with its role and module.
        seen, models = set[int](), dict[str, ModelRow]()
        for model in self._tracker.models():
            modules, name = list(_named_modules(model, "", seen)), type(model).__name__
            row = ModelRow(
                name,
                [(path, type(module).__name__) for path, module in modules[1:]],
                attributes(model).get("training") is True,
            )
            # One model of each class is noted. Of a teacher and its student, it is the one that trains.
            if row.modules and (row.training or name not in models):
                models[name] = row
            for path, module in modules:
                own = (attributes(module).get(kind, {}).values() for kind in (PARAMETERS, BUFFERS))
                tensors += [(tensor, "parameters", path or name) for group in own for tensor in list(group)]
        if shards := shards_of_gathered():
            tensors = [(shards.get(id(tensor), tensor), role, path) for tensor, role, path in tensors]
        rows: list[Note] = [row for name, row in models.items() if known.models.get(name) != row]
        paths = {id(tensor): path for tensor, _, path in reversed(tensors)}
        # A wrapper, such as accelerate's, has no state of its own.
        optimizers = [each for each in self._optimizers.current() if "state" in attributes(each)]
        described = _by_class([_describe_optimizer(self._torch, optimizer) for optimizer in optimizers])
        rows += [row for row in described if known.optimizers.get(row.name) != row]
        for optimizer in optimizers:
            for parameter, state in list(attributes(optimizer)["state"].items()):
                values = list(state.values()) if isinstance(state, dict) else ()
                tensors += [(tensor, "optimizer state", paths.get(id(parameter), "")) for tensor in values]
        found = {storage_address(self._torch, entry[0]): entry for entry in reversed(tensors)}
        forms = [(at, role, path, form_of(self._torch, tensor)) for at, (tensor, role, path) in found.items() if at]
        now = clock.now()
        return [*rows, *(TensorRow(address, now, role, path, *form) for address, role, path, form in forms)]
