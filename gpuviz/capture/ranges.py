"""Named spans of time: `gpuviz.mark`, and notebook cells."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections import deque
from typing import Any

from ..errors import GpuvizError
from ..session.notes import Row
from . import clock

outbox: deque[Row] | None = None  # the controller's, while there is one
_numbers = itertools.count()


def begin(kind: str, name: Any) -> Row:
    row = ["ranges", next(_numbers), kind, name, clock.now()]
    post([*row, None])
    return row


def end(row: Row) -> None:
    post([*row, clock.now()])


def post(row: Row) -> None:
    if (queue := outbox) is not None:
        queue.append(row)


def _is_compiling() -> bool:
    compiler = sys.modules.get("torch.compiler")
    return compiler is not None and compiler.is_compiling()


class mark(contextlib.ContextDecorator):
    """A named range on the timeline, as a `with` block or a decorator. It does nothing with no recording."""

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise GpuvizError(f"a mark's name must be a string, not {type(name).__name__}")
        self._name = name
        self._open: list[Row] = []

    def _recreate_cm(self) -> mark:  # a decorated function may run on several threads at once
        return mark(self._name)

    def __enter__(self) -> None:
        if not _is_compiling():  # or it would break the graph
            self._open.append(begin("mark", self._name))

    def __exit__(self, *exception: object) -> None:
        if self._open:
            end(self._open.pop())
