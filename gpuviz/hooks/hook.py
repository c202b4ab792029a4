"""What every kind of hook shares: being a client of the controller, and calling the user's function safely."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from gpuviz.analysis.attribution.owners import Owners
from gpuviz.analysis.report.tables.columns import OWNER_FIELDS
from gpuviz.capture import controller
from gpuviz.capture.native.tracker import Tracker
from gpuviz.capture.outcome import Ending
from gpuviz.capture.pipeline import Pipeline
from gpuviz.core.array_types import Events
from gpuviz.diagnostics import explain
from gpuviz.environment import launched_rank
from gpuviz.errors import GpuvizError
from gpuviz.session.file.collectives import Calls
from gpuviz.session.tables.notes import Notes
from gpuviz.session.tables.rows import KeyedNote, Note, Range
from gpuviz.terminal import say

from . import delivery

LONGEST_REMOVAL_S = 5


class Hook:
    """A hook keeps its own copy of the recording's names, so that the delivery thread can read them with no lock."""

    cpu: bool | None = None
    shapes: bool | None = False
    nccl = False
    latency = 0.1
    ending = Ending()

    def __init__(self, function: Callable[[Any], object]) -> None:
        if not callable(function):
            raise GpuvizError(f"a hook must be callable, not {type(function).__name__}")
        self.removed = False
        self.dropped = 0
        self._function = function
        self._raised = False
        self._names = Notes(most_marks=0)
        self._owners = Owners(self._names)
        self._owner_fields: dict[int, dict[str, Any]] = {}

    def open(self) -> None:
        delivery.acquire()

    def begin(self, pipeline: Pipeline) -> None:
        self.notes(pipeline.names.for_new_recording())

    def notes(self, notes: Sequence[Note]) -> None:
        if names := [note for note in notes if isinstance(note, KeyedNote | Range)]:
            delivery.post(lambda: self._learn(names), 0)

    def checkpoint(self, device: int, state: Events, time: int) -> None: ...
    def events(self, events: Events, devices: list[int], position: int) -> None: ...
    def collectives(self, rows: Calls) -> None: ...
    def after_drain(self, tracker: Tracker | None) -> None: ...
    def before_exec(self, program: str, environment: Mapping[Any, Any]) -> None: ...
    def inspect_job(self, oom: BaseException | None) -> None: ...
    def after_uncaught_oom(self) -> None: ...

    def finish(self) -> None:
        delivery.release()

    def fail(self, cause: str) -> None:
        say(f"a hook was removed: {cause}")
        delivery.release()

    def disown(self) -> None:
        self.removed = True

    @property
    def _rank(self) -> int:
        return self._names.info.get("rank", launched_rank() or 0)

    def _learn(self, notes: Sequence[Note]) -> None:
        renames = self._names.renames
        self._names.apply(notes)
        if self._names.renames != renames:
            self._owner_fields = {}

    def _describe(self, owner: int) -> dict[str, Any]:
        if owner not in self._owner_fields:
            self._owner_fields[owner] = {name: field(self._owners[owner]) for name, field in OWNER_FIELDS.items()}
        return self._owner_fields[owner]

    def _post(self, make_events: Callable[[], Iterable[Any]], count: int) -> None:
        """Queue `count` events. They are built on the delivery thread, so that the controller is not held up."""

        def deliver() -> None:
            for event in make_events():
                if self.removed:
                    return
                try:
                    self._function(event)
                except BaseException as error:  # Even SystemExit must not end the thread.
                    if not self._raised:
                        say(f"a hook raised {explain(error)}; it stays registered, and its later errors are not shown")
                    self._raised = True

        if count and not delivery.post(deliver, count):
            if not self.dropped:
                say("a hook cannot keep up and is missing events, counted in its handle's `dropped`")
            self.dropped += count


class Handle:
    """A registered hook. As a `with` block, it removes the hook at the end."""

    def __init__(self, hook: Hook) -> None:
        self._hook = hook
        self._connection = controller.connect(hook)

    @property
    def dropped(self) -> int:
        """How many events the hook missed because it was too slow."""
        return self._hook.dropped

    def remove(self) -> None:
        """Deliver what has already happened, waiting a few seconds at most, and then stop calling the hook."""
        if not self._hook.removed:
            self._connection.flush()
            delivery.wait(LONGEST_REMOVAL_S)
            self._hook.removed = True
            self._connection.close()

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()
