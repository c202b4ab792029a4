"""Notes each module of the job's models when they have first run, and again whatever has changed."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from gpuviz.capture import clock, process_changes
from gpuviz.capture.native.tracker import Tracker
from gpuviz.capture.pipeline import Pipeline
from gpuviz.capture.source import Source
from gpuviz.diagnostics import optional
from gpuviz.session.tables.model_rows import Census, ModuleFacts
from gpuviz.session.tables.rows import Note
from gpuviz.throttle import Throttle

from .modules import Describer, children_of

# The share of the job's time to spend on new models, and on looking for changes in the others.
_BUDGET, _BUDGET_FOR_CHANGES = 0.002, 0.0002
_BUDGET_FOR_SEARCHES = 0.005  # For searches other than those at an OOM or at the end.
_LARGEST_HEAP = 30_000_000  # In Python's blocks. A search of that many holds the GIL for about a second.


def _outermost(modules: list[Any]) -> list[Any]:
    inner = {id(child) for module in modules for child in children_of(module) if child is not module}
    return [module for module in modules if id(module) not in inner]


def _naming(pipeline: Pipeline) -> int:
    """It rises when a module first runs, and when a model is wrapped."""
    return len(pipeline.names.modules) + pipeline.names.renames


def _last_census(pipeline: Pipeline) -> list[int] | None:
    return next((census.models for census in reversed(pipeline.names.censuses.values())), None)


class ModelFacts(Source):
    def __init__(self, torch: ModuleType, tracker: Tracker, read_names: Callable[[Pipeline], None]) -> None:
        """`read_names` passes on the names that the tracker has given since its last drain."""
        self._torch, self._tracker, self._read_names = torch, tracker, read_names
        self._for_searches = Throttle(_BUDGET_FOR_SEARCHES)
        self._for_new, self._for_changes = Throttle(_BUDGET), Throttle(_BUDGET_FOR_CHANGES)
        self._names_seen = self._calls_seen = self._ooms_counted = self._calls_counted = 0

    def drain(self, pipeline: Pipeline, *, urgent: bool) -> None:
        must_count = pipeline.wants_census or pipeline.ooms != self._ooms_counted
        may_count = pipeline.calls != self._calls_counted and self._for_searches.due
        takes_census = urgent and (must_count or may_count)
        has_new = _naming(pipeline) != self._names_seen and (urgent or self._for_new.due)
        may_have_changed = pipeline.calls != self._calls_seen and (urgent or self._for_changes.due)
        if not (takes_census or has_new or may_have_changed) or process_changes.is_off("module_references"):
            return
        if takes_census:
            pipeline.wants_census, self._ooms_counted, self._calls_counted = False, pipeline.ooms, pipeline.calls
        self._calls_seen, notes = pipeline.calls, list[Note]()
        everything = self._search_heap() if takes_census else None
        # The job keeps running meanwhile, and may change a model while it is being read.
        with self._for_new.running(), self._for_changes.running(), optional("describing models"):
            rows = self._describe(everything)
            notes += (row for row in rows if pipeline.names.module_facts.get(row.number) != row)
            models, last = [row.number for row in rows if not row.parent], _last_census(pipeline)
            if everything is not None and (must_count or models != last):
                notes.append(Census(clock.now(), models))
        self._read_names(pipeline)
        self._names_seen = _naming(pipeline)
        pipeline.note(notes)

    def _search_heap(self) -> list[Any] | None:
        if process_changes.is_off("heap_scans") or sys.getallocatedblocks() > _LARGEST_HEAP:
            return None
        process_changes.applied("heap_scans")
        with self._for_searches.running():
            return self._tracker.modules_in_heap()

    def _describe(self, everything: list[Any] | None) -> list[ModuleFacts]:
        for model in _outermost(everything or [module for _, module in self._tracker.numbered_modules()]):
            self._tracker.number_rest(model)
        numbered = sorted(self._tracker.numbered_modules(), key=lambda pair: pair[0])
        modules = [module for _, module in numbered]
        describer = Describer(self._torch, {id(module): number for number, module in numbered}, modules)
        return describer.rows(_outermost(modules))
