"""The controller's clients that pass events on to users' functions."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..analysis.owners import Owners, cells_at
from ..analysis.tables import OWNER_FIELDS, origin_fields
from ..core import PINNED, Action, Rows, select
from ..errors import GpuvizError, say
from ..session.mirror import device_name
from ..session.notes import Notes, Row
from . import controller, delivery
from .identity import launched_rank
from .native import Tracker
from .pipeline import Pipeline

ACTIONS = {action.name.lower(): action for action in Action if action < Action.CUT}
LONGEST_REMOVAL_S = 5


@dataclass(frozen=True, slots=True)
class AllocatorEvent:
    """Fields mean what the columns of `session.allocations()` do. A free carries its allocation's owner."""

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


class Hook:
    """What every kind of hook shares. It keeps names of its own, which only the delivery thread touches."""

    cpu: bool | None = None
    latency = 0.1
    succeeded = False

    def __init__(self, function: Callable[[Any], object]) -> None:
        if not callable(function):
            raise GpuvizError(f"a hook must be callable, not {type(function).__name__}")
        self.removed = False
        self.dropped = 0
        self._function = function
        self._raised = False
        self._names = Notes()
        self._owners = Owners(self._names)
        self._owner_fields: dict[int, dict[str, Any]] = {}

    def open(self) -> None:
        delivery.acquire()

    def begin(self, pipeline: Pipeline) -> None:
        self.notes(pipeline.names.standing_rows())

    def notes(self, rows: list[Row]) -> None:
        if names := [row for row in rows if row[0] in Notes.KEYED or row[0] == "ranges"]:
            delivery.post(lambda: self._learn(names), 0)

    def checkpoint(self, device: int, state: Rows, time: int) -> None: ...
    def events(self, events: Rows, devices: list[int], position: int) -> None: ...
    def collectives(self, rows: Rows) -> None: ...
    def after_drain(self, tracker: Tracker | None) -> None: ...

    def finish(self) -> None:
        delivery.release()

    def fail(self, cause: str) -> None:
        say(f"a hook was removed: {cause}")
        delivery.release()

    def disown(self) -> None:
        self.removed = True

    @property
    def _rank(self) -> int:
        rank = self._names.value("info", "rank")
        return (launched_rank() or 0) if rank is None else rank

    def _learn(self, rows: list[Row]) -> None:
        renames = self._names.renames
        self._names.apply(rows)
        if self._names.renames != renames:
            self._owner_fields = {}

    def _describe(self, owner: int) -> dict[str, Any]:
        if owner not in self._owner_fields:
            self._owner_fields[owner] = {name: field(self._owners[owner]) for name, field in OWNER_FIELDS.items()}
        return self._owner_fields[owner]

    def _post(self, make_events: Callable[[], Iterable[Any]], count: int) -> None:
        def deliver() -> None:
            for event in make_events():
                if self.removed:
                    return
                try:
                    self._function(event)
                except BaseException as error:  # even SystemExit must not end the thread
                    if not self._raised:
                        say(f"a hook raised {error!r}; it stays registered, and its later errors are not shown")
                    self._raised = True

        if count and not delivery.post(deliver, count):
            if not self.dropped:
                say("a hook cannot keep up and is missing events, counted in its handle's `dropped`")
            self.dropped += count


class AllocatorHook(Hook):
    def __init__(self, function: Callable[[AllocatorEvent], object], actions: Iterable[str] | None) -> None:
        super().__init__(function)
        names = list(ACTIONS) if actions is None else [actions] if isinstance(actions, str) else list(actions)
        if unknown := [name for name in names if name not in ACTIONS]:
            raise GpuvizError(f"unknown action {unknown[0]!r}; the actions are {', '.join(ACTIONS)}")
        self._actions = [ACTIONS[name] for name in names]

    def events(self, events: Rows, devices: list[int], position: int) -> None:
        wanted = np.isin(events["action"], self._actions) & (events["device"] != PINNED)
        chosen = select(events, wanted)
        self._post(lambda: self._as_dataclasses(chosen), len(chosen))

    def _as_dataclasses(self, events: Rows) -> Iterable[AllocatorEvent]:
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
                **origin_fields(self._names.origin(origin), device),
                **self._describe(owner),
            )


class Handle:
    """A registered hook. As a `with` block, it removes the hook at the end."""

    def __init__(self, hook: Hook) -> None:
        self._hook = hook
        self._connection = controller.connect(hook)

    @property
    def dropped(self) -> int:
        """Events that the hook missed because it was too slow."""
        return self._hook.dropped

    def remove(self) -> None:
        """Deliver what has already happened, waiting a few seconds at most, then call the hook no more."""
        if not self._hook.removed:
            self._connection.flush()
            delivery.wait(LONGEST_REMOVAL_S)
            self._hook.removed = True
            self._connection.close()

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()
