"""The Python interface to the allocator model in model.h and simulation.h."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import _gpuviz_core
import numpy as np

from . import LEVEL
from .array_types import Events, Levels

UNLIMITED = 1 << 60


def segment_size(request: int, large_segment: int) -> int:
    """The size of the segment that the allocator asks the driver for when no cached block is large enough."""
    return _gpuviz_core.segment_size(request, large_segment)


class Ties(IntEnum):
    """Which of two free blocks of equal size the allocator takes. It depends on torch's version."""

    LOWEST_ADDRESS = 0
    OLDEST_BLOCK = 1
    OLDEST_SEGMENT = 2


class Rules(NamedTuple):
    """The fields of Settings in model.h, and then of Original in simulation.h."""

    expandable: bool
    max_split: int
    max_non_split_rounding: int
    large_segment: int
    divisions: tuple[int, ...]
    collect_above: float
    process_limit: int
    device_limit: int
    same_layout: bool
    ties: Ties
    pressure_above: int


class Outcome(NamedTuple):
    peak_allocated: int
    peak_reserved: int
    retries: int
    ooms: int
    last_oom_at: int
    levels: Levels


class Simulation:
    def __init__(self, rules: Rules, lane_of_origin: list[int]) -> None:
        self._native = _gpuviz_core.Simulation(*rules, lane_of_origin)

    def restore(self, state: Events, time: int) -> None:
        self._native.restore(np.ascontiguousarray(state).view(np.uint8), time)

    def feed(self, events: Events, device: int, until: int) -> None:
        self._native.feed(np.ascontiguousarray(events).view(np.uint8), device, until)

    def finish(self) -> Outcome:
        return Outcome._make([*self._native.finish(), self._native.levels().view(LEVEL)])
