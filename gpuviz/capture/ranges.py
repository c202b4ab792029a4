"""Named spans of time: `gpuviz.mark`, and notebook cells."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections import deque

from gpuviz.errors import GpuvizError
from gpuviz.session.rows import Note, Range

from . import clock

outbox: deque[Note] | None = None  # Notes from the job's threads wait here. It is None while nothing is watching.
_numbers = itertools.count()


def begin(kind: str, name: int | str) -> Range:
    post(span := Range(next(_numbers), kind, name, clock.now(), None))
    return span


def end(span: Range) -> None:
    post(span._replace(end=clock.now()))


def post(*notes: Note) -> None:
    if (queue := outbox) is not None:
        queue.extend(notes)


def _is_compiling() -> bool:
    compiler = sys.modules.get("torch.compiler")
    return compiler is not None and compiler.is_compiling()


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
        if not _is_compiling():  # Under torch.compile, reading the clock would break the graph.
            self._open.append(begin("mark", self._name))

    def __exit__(self, *exception: object) -> None:
        if self._open:
            end(self._open.pop())
