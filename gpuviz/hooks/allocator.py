"""The hook that calls a user's function for each allocator event."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from gpuviz.analysis.attribution.owners import cells_at
from gpuviz.analysis.report.tables.columns import origin_fields
from gpuviz.core import PINNED, Action, select
from gpuviz.core.array_types import Events
from gpuviz.errors import GpuvizError
from gpuviz.session.file.mirror import device_name

from .hook import Hook

ACTIONS = {action.name.lower(): action for action in Action if action < Action.CUT}


@dataclass(frozen=True, slots=True)
class AllocatorEvent:
    """The fields match the columns of `session.allocations()`. A free has the owner of the block's allocation."""

    action: str
    time: int
    rank: int
    device: str
    address: int | None
    size: int
    requested: int
    stream: int | None
    pool: str | None
    thread: int | None
    file: str | None
    line: int | None
    function: str | None
    module: str | None
    phase: str | None
    cell: int | None
    stack: str | None


class AllocatorHook(Hook):
    def __init__(self, function: Callable[[AllocatorEvent], object], actions: Iterable[str] | None) -> None:
        super().__init__(function)
        names = list(ACTIONS) if actions is None else [actions] if isinstance(actions, str) else list(actions)
        if unknown := [name for name in names if name not in ACTIONS]:
            raise GpuvizError(f"unknown action {unknown[0]!r}; the actions are {', '.join(ACTIONS)}")
        self._actions = [ACTIONS[name] for name in names]

    def events(self, events: Events, devices: list[int], position: int) -> None:
        wanted = np.isin(events["action"], self._actions) & (events["device"] != PINNED)
        chosen = select(events, wanted)
        self._post(lambda: self._as_dataclasses(chosen), len(chosen))

    def _as_dataclasses(self, events: Events) -> Iterable[AllocatorEvent]:
        fields = events[["action", "time", "device", "address", "size", "requested", "owner", "origin"]].tolist()
        rank = self._rank
        for row, cell in zip(fields, cells_at(self._names, events["time"]).tolist(), strict=True):
            action, time, device, address, size, requested, owner, origin = row
            yield AllocatorEvent(
                action=Action(action).name.lower(),
                time=time,
                rank=rank,
                device=device_name(device),
                address=None if action in (Action.OOM, Action.SNAPSHOT) else address,
                size=size or requested,
                requested=requested,
                cell=None if cell < 0 else cell,
                **origin_fields(self._names.origins.get(origin), device),
                **self._describe(owner),
            )
