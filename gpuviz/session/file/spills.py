"""Raw events that the native thread wrote while Python was stuck. Ordinary records replace them as Python recovers."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpuviz.core import Action, select
from gpuviz.core.array_types import Events, Indexes, Mask


class Spills:
    def __init__(self) -> None:
        self._batches: list[tuple[Events, Indexes]] = []  # Events, and the position of each in the tracker's ring.
        self._spilled_to = self._written_to = self._still_to_write = 0
        self.changed = True  # Whether `unwritten` may have a new answer.

    def add(self, events: Events, wanted: Mask, end: int) -> None:
        """`end` is the ring's position after the events. The native thread may write an event more than once."""
        positions = np.arange(end - len(events), end)
        wanted = wanted & (events["action"] < Action.CUT) & (positions >= self._spilled_to)
        self._batches.append((select(events, wanted), positions[wanted]))
        self._spilled_to, self.changed = max(self._spilled_to, end), True

    def note_record(self, meta: dict[str, Any]) -> None:
        """Ordinary records hold the events before their `position`, except for the last `still_to_write` of them."""
        self.changed |= bool(self._batches)
        if "position" in meta:
            self._written_to, self._still_to_write = meta["position"], meta.get("still_to_write", 0)
        if not self._still_to_write:
            self._batches = [
                (events, positions) for events, positions in self._batches if (positions[-1:] >= self._written_to).any()
            ]

    def unwritten(self) -> Events | None:
        """The spilled events that follow the last ordinary record, if there are any."""
        self.changed = False
        if not self._batches or self._spilled_to < self._written_to:
            return None
        events, positions = (np.concatenate(column) for column in zip(*self._batches, strict=True))
        first = max(int(np.searchsorted(positions, self._written_to)) - self._still_to_write, 0)
        return events[first:] if first < len(events) else None
