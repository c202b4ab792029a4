"""Sees each DataLoader start its workers, so that their memory and the batches that its thread pins get its line."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from gpuviz.capture import torch_internals
from gpuviz.capture.patches import Patches
from gpuviz.capture.pipeline import Pipeline
from gpuviz.core import PINNED
from gpuviz.core.array_types import Events
from gpuviz.diagnostics import optional

_MOST_REMEMBERED = 1024  # Workers, and threads. A loader starts new ones in each epoch.


class Workers(NamedTuple):
    pids: list[int]
    owner: int  # It stands for the line that started them, and is 0 if that is unknown.


def _with_newest(known: dict[int, Any], added: dict[int, Any]) -> dict[int, Any]:
    """A new dictionary, since other threads read the old one."""
    return dict([*known.items(), *added.items()][-_MOST_REMEMBERED:])


class Loaders:
    def __init__(self, torch: ModuleType, current_owner: Callable[[], int] | None) -> None:
        self._current_owner = current_owner
        self.workers: dict[int, Workers] = {}  # By pid.
        self._owner_of_thread: dict[int, int] = {}
        self._patches = Patches("loader_workers")
        self._patches.wrap(torch_internals.loader_iterator_with_workers(torch), "__init__", self._start)

    def close(self) -> None:
        self._patches.undo()

    def _start(self, original: Callable[..., None], iterator: Any, *arguments: Any, **named: Any) -> None:
        original(iterator, *arguments, **named)
        with optional("noting a DataLoader's workers"):
            pids, thread = torch_internals.workers_and_pinning_thread(iterator)
            owner = self._current_owner() if self._current_owner else 0
            self.workers = _with_newest(self.workers, dict.fromkeys(pids, Workers(pids, owner)))
            if thread and owner:
                self._owner_of_thread = _with_newest(self._owner_of_thread, {thread: owner})

    def claim_pinned(self, pipeline: Pipeline, events: Events) -> None:
        """Give the loader's line to what its thread pinned. That thread's own stack has no line of the job's."""
        if not (owners := self._owner_of_thread):
            return
        pinned = np.flatnonzero((events["device"] == PINNED) & (events["owner"] != 0))
        for number in np.unique(origins := events["origin"][pinned]).tolist():
            if (origin := pipeline.names.origins.get(number)) and origin.thread in owners:
                events["owner"][pinned[origins == number]] = owners[origin.thread]
