"""Tells a recording where parameters and optimizer state lie, and whose they are: no allocation's stack does."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from ..session.notes import Notes, Row
from . import clock
from .tensors import attributes, instances, storage_address, subclasses

_BUDGET = 0.002  # of the job's time
_DEEPEST = 200


def _named_tensors(module: object, path: str, seen: set[int]) -> Iterator[tuple[Any, str]]:
    if id(module) in seen or path.count(".") > _DEEPEST:
        return
    seen.add(id(module))
    own = attributes(module)
    for tensor in (*own.get("_parameters", {}).values(), *own.get("_buffers", {}).values()):
        yield tensor, path or type(module).__name__
    for name, child in list(own.get("_modules", {}).items()):
        yield from _named_tensors(child, f"{path}.{name}" if path else name, seen)


class Census:
    """Taken when a new model has run, and again after its first optimizer step."""

    def __init__(self, torch: ModuleType) -> None:
        self._torch = torch
        self._modules = self._modules_counted = self._steps_counted = 0
        self._awaits_step = False
        self._not_before = 0.0

    def run(self, names: Notes, steps: int, *, urgent: bool) -> list[Row]:
        modules, began = len(names.keyed["modules"]), time.monotonic()
        settled, self._modules = modules == self._modules, modules
        stepped = steps != self._steps_counted
        wanted = modules != self._modules_counted or (self._awaits_step and stepped)
        if not wanted or not (urgent or (settled and began >= self._not_before)):
            return []
        self._awaits_step = modules != self._modules_counted
        self._modules_counted, self._steps_counted, rows = modules, steps, []
        with contextlib.suppress(RuntimeError, AttributeError, TypeError):  # the job changed something under us
            now, found = clock.now(), self._count()
            rows = [["tensors", address, now, *label] for address, label in found.items()]
        self._not_before = began + (time.monotonic() - began) / _BUDGET
        return rows

    def _count(self) -> dict[int, tuple[str, str]]:
        torch = self._torch
        module_kinds = subclasses(torch.nn.Module)
        everything = instances(module_kinds | subclasses(torch.optim.Optimizer))
        modules = [thing for thing in everything if type(thing) in module_kinds]
        children = {id(child) for module in modules for child in attributes(module).get("_modules", {}).values()}
        found: dict[int | None, tuple[str, str]] = {}
        paths, seen = dict[int, str](), set[int]()
        for root in (module for module in modules if id(module) not in children):
            for tensor, path in _named_tensors(root, "", seen):
                found.setdefault(storage_address(torch, tensor), ("parameters", paths.setdefault(id(tensor), path)))
        for optimizer in (thing for thing in everything if type(thing) not in module_kinds):
            for parameter, state in list(attributes(optimizer).get("state", {}).items()):
                for tensor in list(state.values()) if isinstance(state, dict) else ():
                    found.setdefault(storage_address(torch, tensor), ("optimizer state", paths.get(id(parameter), "")))
        return {address: label for address, label in found.items() if address}
