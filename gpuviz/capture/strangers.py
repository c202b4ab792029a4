"""Finds modules that ran on other threads than the main one, so that the tracker can give them their paths."""

from __future__ import annotations

import gc
import time
from types import ModuleType

from .native import Tracker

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
        # An instance refers to its class. Unlike gc.get_objects(), this takes no reference to any tensor.
        classes, seen = [self._module_class], set()
        while classes:
            kind = classes.pop()
            if kind not in seen:
                seen.add(kind)
                classes += type.__subclasses__(kind)
        running = set(wanted.values())
        candidates = gc.get_referrers(*(kind for kind in seen if id(kind) in running))
        found = {id(candidate): candidate for candidate in candidates if type(candidate) in seen}
        for address in wanted:
            if address in found:
                self._tracker.adopt(found[address])
            else:
                self._tracker.give_up_on(address)
        self._not_before = began + (time.monotonic() - began) / _BUDGET
