"""Finds modules that ran on other threads than the main one, so that the tracker can give them their paths."""

from __future__ import annotations

import time
from types import ModuleType

from .native import Tracker
from .tensors import instances, subclasses

_BUDGET = 0.005  # of the job's time


class StrangerSearch:
    def __init__(self, torch: ModuleType, tracker: Tracker) -> None:
        self._module_class = torch.nn.Module
        self._tracker = tracker
        self._not_before = 0.0

    def run(self, *, urgent: bool) -> None:
        began = time.monotonic()
        wanted = self._tracker.strangers() if urgent or began >= self._not_before else {}
        if not wanted:
            return
        running = set(wanted.values())
        found = {id(each): each for each in instances({k for k in subclasses(self._module_class) if id(k) in running})}
        for address in wanted:
            if address in found:
                self._tracker.adopt(found[address])
            else:
                self._tracker.give_up_on(address)
        self._not_before = began + (time.monotonic() - began) / _BUDGET
