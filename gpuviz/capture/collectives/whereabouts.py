"""Samples where a rank's main thread is. If the rank fails to join a collective, that says what it did instead."""

from __future__ import annotations

import sys
import threading
import traceback
from collections import deque

from gpuviz.capture import outcome
from gpuviz.session.tables.facts import InfoRow, info_rows
from gpuviz.units import SECOND

Stack = list[tuple[str, int, str]]
_FRAMES_KEPT, _STAYS_KEPT = 40, 4
_SAMPLE_EVERY = SECOND
_SHORTEST_STAY = 4 * SECOND


def _main_thread_stack() -> Stack:
    frame, stack = sys._current_frames().get(threading.main_thread().ident or 0), Stack()
    while frame and len(stack) < _FRAMES_KEPT:
        stack.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return stack[::-1]


def _own_lines(stack: Stack) -> Stack:
    """A rank that stays at one line of its own may go round and round inside a library."""
    return [frame for frame in stack if "/lib/python3" not in frame[0] and "-packages/" not in frame[0]] or stack


class Whereabouts:
    """A file keeps only the latest sample, so the last few long stays at one line are noted as well."""

    def __init__(self) -> None:
        self._stack = Stack()
        self._since = self._sampled_at = 0
        self._stays: deque[tuple[int, int, Stack]] = deque(maxlen=_STAYS_KEPT)
        self._error: str | None = None

    def sample(self, now: int) -> list[InfoRow]:
        if now - self._sampled_at < _SAMPLE_EVERY:
            return []
        stack, notes = _main_thread_stack(), list[InfoRow]()
        if _own_lines(stack) != _own_lines(self._stack):
            if self._sampled_at - self._since >= _SHORTEST_STAY:
                self._stays.append((self._since, self._sampled_at, self._stack))
                notes += info_rows(stays=list(self._stays))
            self._since = now
        self._stack, self._sampled_at = stack, now
        # A process can take long to exit, and its error would otherwise be noted only then.
        notes += self.raised(now, outcome.uncaught_error())
        return notes + info_rows(where=(now, stack), where_since=self._since)

    def raised(self, now: int, error: BaseException | None) -> list[InfoRow]:
        """Notes on an error that the rank is giving up for, and its line. There are none if it was noted before."""
        text = outcome.ending_with(error).error
        if error is None or text is None or text == self._error:
            return []
        self._error, frames = text, list(traceback.walk_tb(error.__traceback__))[-_FRAMES_KEPT:]
        self._stays.append((now, now, [(f.f_code.co_filename, line or 0, f.f_code.co_name) for f, line in frames]))
        return info_rows(raised=(now, text), stays=list(self._stays))
