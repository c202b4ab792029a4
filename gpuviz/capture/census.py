"""Tells a recording where parameters and optimizer state lie, and whose they are: no allocation's stack does."""

from __future__ import annotations

import contextlib
import time
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from ..session.notes import Notes, Row
from . import clock
from .native import Tracker
from .patches import Patches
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
    """Taken when a new model has run, and again after the next optimizer step."""

    def __init__(self, torch: ModuleType, tracker: Tracker) -> None:
        self._torch, self._tracker = torch, tracker
        self._modules_counted = self._steps_counted = 0
        self._awaits_step = False
        self._not_before = 0.0
        # One search of the heap finds those that exist; later ones announce themselves.
        self._optimizers = list(map(weakref.ref, instances(subclasses(torch.optim.Optimizer))))
        self._patches = Patches()
        self._patches.wrap(torch.optim.Optimizer, "__init__", self._note_optimizer)

    def close(self) -> None:
        self._patches.undo()

    def _note_optimizer(self, original: Callable[..., None], optimizer: Any, *more: Any, **named: Any) -> None:
        original(optimizer, *more, **named)
        self._optimizers = [*(known for known in self._optimizers if known() is not None), weakref.ref(optimizer)]
        self._awaits_step = True

    def run(self, names: Notes, steps: int, *, urgent: bool) -> list[Row]:
        modules, began = len(names.keyed["modules"]), time.monotonic()
        wanted = modules != self._modules_counted or (self._awaits_step and steps != self._steps_counted)
        if not wanted or not (urgent or began >= self._not_before):
            return []
        self._awaits_step = modules != self._modules_counted
        self._modules_counted, self._steps_counted, rows = modules, steps, []
        with contextlib.suppress(RuntimeError, AttributeError, TypeError):  # the job changed something under us
            found, now = self._count(), clock.now()
            rows = [["tensors", address, now, *label] for address, label in found.items() if address]
        self._not_before = began + (time.monotonic() - began) / _BUDGET
        return rows

    def _count(self) -> dict[int | None, tuple[str, str]]:
        found: dict[int | None, tuple[str, str]] = {}
        paths, seen = dict[int, str](), set[int]()
        for tensor, path in (each for model in self._tracker.models() for each in _named_tensors(model, "", seen)):
            found.setdefault(storage_address(self._torch, tensor), ("parameters", paths.setdefault(id(tensor), path)))
        for optimizer in self._optimizers:
            for parameter, state in list(attributes(optimizer()).get("state", {}).items()):
                label = "optimizer state", paths.get(id(parameter), "")
                for tensor in list(state.values()) if isinstance(state, dict) else ():
                    found.setdefault(storage_address(self._torch, tensor), label)
        return found
