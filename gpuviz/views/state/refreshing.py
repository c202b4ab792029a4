"""Keeps a costly result, such as the findings, as fresh as a share of one core allows."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

Value = TypeVar("Value")

_UNNOTICED_S = 0.1
_SHARE_AT_MILESTONES = 0.25


class Progress(NamedTuple):
    """How far a recording has come."""

    time: int  # Its last activity, on the selected rank's clock.
    detail: object  # Changes with anything that is recorded.
    milestone: object  # Changes when a result must refresh at once: at an OOM, or when the job goes idle.
    is_final: bool


class _Entry(NamedTuple, Generic[Value]):
    question: object
    progress: Progress
    value: Value


class Refreshed(Generic[Value]):
    """While the recording grows, the result is refreshed within `share`, and at least every `longest` seconds."""

    def __init__(self, share: float, longest: float = float("inf")) -> None:
        self._share, self._longest = share, longest
        self._entry: _Entry[Value] | None = None
        self._cost = self._ended = 0.0

    def get(self, question: object, progress: Progress, compute: Callable[[], Value]) -> tuple[Value, int | None]:
        """The result and, if the recording has moved on since, the time up to which it holds."""
        if self._entry is None or self._entry.question != question or self._is_due(self._entry.progress, progress):
            began = time.thread_time()
            self._entry = _Entry(question, progress, compute())
            self._cost, self._ended = time.thread_time() - began, time.monotonic()
        _, then, value = self._entry
        return value, then.time if then.time < progress.time else None

    def _is_due(self, then: Progress, now: Progress) -> bool:
        if then == now:
            return False
        waited = time.monotonic() - self._ended
        if now.is_final or waited >= min(self._cost / self._share, self._longest):
            return True
        return then.milestone != now.milestone and (
            self._cost < _UNNOTICED_S or waited >= self._cost / _SHARE_AT_MILESTONES
        )
