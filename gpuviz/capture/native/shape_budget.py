"""Tells the tracker how much to watch operators, from which it learns shapes (shim/shapes/shapes.h)."""

from __future__ import annotations

import time

from gpuviz.capture.pipeline import Pipeline
from gpuviz.capture.source import Source

from .tracker import Tracker


class ShapeBudget(Source):
    """Time earns a little more watching, with which the tracker checks that its shapes still hold."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker, self._topped_up_at = tracker, time.monotonic()

    def drain(self, pipeline: Pipeline, *, urgent: bool) -> None:
        earlier, self._topped_up_at = self._topped_up_at, time.monotonic()
        self._tracker.top_up_shape_budget(self._topped_up_at - earlier)

    def close(self) -> None:
        self._tracker.set_shapes(False)
