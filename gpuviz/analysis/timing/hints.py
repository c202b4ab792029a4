"""What the hints about slow steps share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gpuviz.analysis.attribution.owners import Owner
from gpuviz.units import MILLISECOND

from .steps import Steps
from .typical_step import lengths

FEWEST_STEPS, SHORTEST_STEP = 5, 20 * MILLISECOND  # The times of fewer or shorter steps are mostly noise.
MOST = 0.5  # A cause is named if it explains more than this share of a delay.


class Hint(NamedTuple):
    cause: str
    message: str
    owner: Owner | None = None
    notes: Sequence[str] = ()


def are_enough(steps: Steps) -> bool:
    return len(steps) >= FEWEST_STEPS and lengths(steps).mean() >= SHORTEST_STEP
