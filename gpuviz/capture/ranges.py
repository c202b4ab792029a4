"""Spans of time that the job names: `gpuviz.mark`, `gpuviz.step` and notebook cells."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterator

from gpuviz.environment import is_launched
from gpuviz.errors import GpuvizError
from gpuviz.session.tables.rows import Note, Range, Thinned
from gpuviz.session.tables.step_rows import Step

from . import clock

MOST_WAITING = 1 << 17
LONGEST_NAME = 500

# Notes from the job's threads wait here. It is None while nothing is watching. Under `gpuviz run` the recording starts
# only when torch is imported, so marks that come earlier wait for that.
outbox: deque[Note] | None = deque() if is_launched() else None
dropped = 0  # Marks that came while the outbox was full.
_numbers = itertools.count()
# The tracker's own way to end a step, while it runs. It keeps these steps in order with an optimizer's.
end_step: Callable[[], None] | None = None
make_own_calls: Callable[[bool], None] | None = None  # The tracker's switch behind `own_calls`, while it runs.
after_step: Callable[[], None] | None = None  # A trial counts the job's steps with this.


def begin(kind: str, name: int | str) -> Range:
    post(span := Range(next(_numbers), kind, name, clock.now(), None))
    return span


def end(span: Range) -> None:
    post(span._replace(end=clock.now()))


def post(*notes: Note) -> None:
    if (queue := outbox) is not None:
        queue.extend(notes)


def take() -> list[Note]:
    """Empty the outbox. A range that has both begun and ended in it is returned once."""
    global dropped
    waiting = [outbox.popleft() for _ in range(len(outbox))] if outbox else []
    spans = {note.number: note for note in waiting if isinstance(note, Range)}
    lost, dropped = dropped, 0
    notes = [*(note for note in waiting if not isinstance(note, Range)), *spans.values()]
    return [*notes, Thinned(clock.now(), "marks", lost)] if lost else notes


@contextlib.contextmanager
def own_calls() -> Iterator[None]:
    """The copies and waits that this thread makes meanwhile are gpuviz's, and are not recorded as the job's."""
    switch = make_own_calls or (lambda on: None)
    switch(True)
    try:
        yield
    finally:
        switch(False)


def _is_compiling() -> bool:
    compiler = sys.modules.get("torch.compiler")
    return compiler is not None and compiler.is_compiling()


def step() -> None:
    """End a step, in a loop that has no optimizer. It does nothing with no recording."""
    if _is_compiling():
        return
    if through_tracker := end_step:
        through_tracker()
    elif len(outbox or ()) < MOST_WAITING:
        post(Step(now := clock.now(), now))
    if after_step:
        after_step()


class mark(contextlib.ContextDecorator):
    """A named range on the timeline, as a `with` block or a decorator. It does nothing with no recording."""

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise GpuvizError(f"a mark's name must be a string, not {type(name).__name__}")
        self._name = name
        self._open: list[Range] = []

    def _recreate_cm(self) -> mark:  # A decorated function may run on several threads at once.
        return mark(self._name)

    def __enter__(self) -> None:
        global dropped
        if _is_compiling():  # Under torch.compile, reading the clock would break the graph.
            return
        if len(outbox or ()) < MOST_WAITING:
            self._open.append(begin("mark", self._name[:LONGEST_NAME]))
        else:
            dropped += 1

    def __exit__(self, *exception: object) -> None:
        if self._open:
            end(self._open.pop())
