"""Finds the modules that ran outside the main thread, so that the tracker can name them by their paths.

The tracker knows such a module only by its address, so the heap is searched for the object at that address.
"""

from __future__ import annotations

from types import ModuleType

from gpuviz.capture.pipeline import Pipeline
from gpuviz.capture.referrers.objects import scan_for, subclasses
from gpuviz.capture.source import Source
from gpuviz.throttle import Throttle

from .tracker import Tracker

_BUDGET = 0.005  # The share of the job's time to spend on this.


class ThreadModules(Source):
    def __init__(self, torch: ModuleType, tracker: Tracker) -> None:
        self._module_class = torch.nn.Module
        self._tracker = tracker
        self._throttle = Throttle(_BUDGET)

    def drain(self, pipeline: Pipeline, *, urgent: bool) -> None:
        if not (urgent or self._throttle.due) or not (unnamed := self._tracker.unnamed_modules()):
            return
        with self._throttle.running():
            running = set(unnamed.values())
            classes = {kind for kind in subclasses(self._module_class) if id(kind) in running}
            found = {id(module): module for module in scan_for(classes)}
            for address in unnamed:
                if address in found:
                    self._tracker.name_module(found[address])
                else:
                    self._tracker.forget_module(address)
