"""Turns the tracker's own events into rows of `steps`, `calls` and `fetches`. core/event.h says what they hold."""

from __future__ import annotations

import time

import numpy as np

from gpuviz.core import Action
from gpuviz.core.array_types import Events
from gpuviz.session.tables.rows import Note, Thinned
from gpuviz.session.tables.step_rows import Call, Fetch, Step

_UNKNOWN = 255
# Each row costs the job a few microseconds of the GIL, so a flood of calls or fetches is thinned as it arrives.
_ROWS_A_SECOND, _MOST_SAVED_UP = 100, 10_000
_NEWEST_KEPT, _NEWEST_KEPT_IF_WANTED = 32, 4096  # Of each drain.


class _Ration:
    def __init__(self, table: str) -> None:
        self._table = table
        self._saved_up, self._counted_at = float(_MOST_SAVED_UP), time.monotonic()

    def thinned(self, events: Events, newest: int) -> tuple[Events, list[Thinned]]:
        """The newest events that fit in the budget, after the largest or longest of the others."""
        now = time.monotonic()
        self._saved_up = min(self._saved_up + (now - self._counted_at) * _ROWS_A_SECOND, _MOST_SAVED_UP)
        budget = max(int(self._saved_up), newest)
        self._saved_up, self._counted_at = max(self._saved_up - len(events), 0), now
        if (first := len(events) - budget) <= 1:
            return events, []
        largest = int(events["requested"][:first].argmax())
        removed = int((events["action"][:first] != Action.CALL_AUTOCAST).sum()) - 1
        return events.take([largest, *range(first, len(events))]), [
            Thinned(int(events["time"][first]), self._table, removed)
        ]


class RingRows:
    def __init__(self) -> None:
        self._calls, self._fetches = _Ration("calls"), _Ration("fetches")
        self._last_calls: dict[int, Call] = {}  # By module, in the last batch that had any.

    def among(self, events: Events, *, are_wanted: bool) -> list[Note]:
        """Pick the rows out of these events.

        More of the newest are kept if they `are_wanted`: at an OOM, or while a reader waits.
        """
        if not len(own := events.take(np.flatnonzero(events["action"] >= Action.STEP))):
            return []
        own = own.take(own["time"].argsort(kind="stable"))
        is_step, is_fetch = own["action"] == Action.STEP, own["action"] == Action.FETCH
        newest = _NEWEST_KEPT_IF_WANTED if are_wanted else _NEWEST_KEPT
        calls, thinned_calls = self._calls.thinned(own.compress(~is_step & ~is_fetch), newest)
        fetches, thinned_fetches = self._fetches.thinned(own.compress(is_fetch), newest)
        steps = own.compress(is_step)[["time", "requested", "size", "address"]].tolist()
        waits = fetches[["time", "requested", "owner", "origin", "size", "flags"]].tolist()
        return [
            *(
                Step(end, end - length, None if passes < 0 else passes, blocked - 1 if blocked else None)
                for end, length, passes, blocked in steps
            ),
            *(Fetch(end, end - length, *rest) for end, length, *rest in waits),
            *self._rows_of_calls(calls),
            *thinned_calls,
            *thinned_fetches,
        ]

    def _rows_of_calls(self, events: Events) -> list[Call]:
        rows: list[Call] = []
        places: dict[int, int] = {}  # Of each module's last row.
        fields = ["action", "time", "owner", "origin", "requested", "size", "divisions", "flags"]
        for action, at, module, inputs, elements, grad, autocast, training in events[fields].tolist():
            if action == Action.CALL:
                places[module] = len(rows)
                grad, training = (None if mode == _UNKNOWN else mode for mode in (grad, training))
                rows.append(
                    Call(at, module, inputs or None, elements if elements >= 0 else None, grad, autocast, training)
                )
            elif module in places:
                rows[places[module]] = rows[places[module]]._replace(autocast=autocast)
            elif earlier := self._last_calls.get(module):
                rows.append(earlier._replace(autocast=autocast))
        if places:
            self._last_calls = {module: rows[place] for module, place in places.items()}
        return rows
