"""Notes the address and module of each parameter and each piece of optimizer state, which no stack can tell."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from gpuviz.capture import clock
from gpuviz.capture.pipeline import Pipeline
from gpuviz.capture.referrers.objects import attributes, instances, subclasses
from gpuviz.capture.source import Source
from gpuviz.capture.torch_internals import BUFFERS, PARAMETERS, SUBMODULES, storage_address
from gpuviz.diagnostics import optional
from gpuviz.session.rows import TensorRow
from gpuviz.throttle import Throttle

from .tracker import Tracker

_BUDGET = 0.002  # The share of the job's time to spend on this.
_DEEPEST = 200


def _named_tensors(module: object, path: str, seen: set[int]) -> Iterator[tuple[Any, str]]:
    if id(module) in seen or path.count(".") > _DEEPEST:
        return
    seen.add(id(module))
    own = attributes(module)
    for tensor in (*own.get(PARAMETERS, {}).values(), *own.get(BUFFERS, {}).values()):
        yield tensor, path or type(module).__name__
    for name, child in list(own.get(SUBMODULES, {}).items()):
        yield from _named_tensors(child, f"{path}.{name}" if path else name, seen)


class _Optimizers:
    """Finds the job's optimizers by searching the heap. Wrapping their constructor would break torch.compile."""

    def __init__(self, base: type) -> None:
        self._base = base
        self._found: list[weakref.ref[Any]] = []
        self._most_references = 0
        self.current()  # The first search is done now, before the job's steps are under way.

    def _references(self) -> int:
        """Each instance holds a reference to its class, so this number rises when an optimizer is made."""
        return sum(map(sys.getrefcount, subclasses(self._base)))

    @property
    def may_have_changed(self) -> bool:
        return self._references() > self._most_references or any(each() is None for each in self._found)

    def current(self) -> list[Any]:
        if self.may_have_changed:
            self._most_references = self._references()
            self._found = list(map(weakref.ref, instances(subclasses(self._base))))
        return [each() for each in self._found]


class ParameterLabels(Source):
    """Labels tensors when a new model has run, and again after the first step of a new model or optimizer."""

    def __init__(self, torch: ModuleType, tracker: Tracker) -> None:
        self._torch, self._tracker = torch, tracker
        self._modules_labelled = self._steps_seen = 0
        self._awaits_step = False
        self._throttle = Throttle(_BUDGET)
        self._optimizers = _Optimizers(torch.optim.Optimizer)

    def drain(self, pipeline: Pipeline, *, urgent: bool) -> None:
        if not (urgent or self._throttle.due):
            return
        modules = len(pipeline.names.modules)
        new_model, stepped = modules != self._modules_labelled, pipeline.steps != self._steps_seen
        self._modules_labelled, self._steps_seen = modules, pipeline.steps
        if not new_model and not (stepped and (self._awaits_step or self._optimizers.may_have_changed)):
            return
        self._awaits_step = new_model
        # The job keeps running meanwhile, and may change a model or an optimizer while it is being read.
        with self._throttle.running(), optional("labelling parameters"):
            found, now = self._labels(), clock.now()
            pipeline.note([TensorRow(address, now, *label) for address, label in found.items() if address])

    def _labels(self) -> dict[int | None, tuple[str, str]]:
        """The role and module of each tensor, by its address."""
        found: dict[int | None, tuple[str, str]] = {}
        paths, seen = dict[int, str](), set[int]()
        for tensor, path in (each for model in self._tracker.models() for each in _named_tensors(model, "", seen)):
            found.setdefault(storage_address(self._torch, tensor), ("parameters", paths.setdefault(id(tensor), path)))
        for optimizer in self._optimizers.current():
            for parameter, state in list(attributes(optimizer).get("state", {}).items()):
                label = "optimizer state", paths.get(id(parameter), "")
                for tensor in list(state.values()) if isinstance(state, dict) else ():
                    found.setdefault(storage_address(self._torch, tensor), label)
        return found
