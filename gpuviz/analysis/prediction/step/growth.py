"""Tells whether memory was rising over the steps before an OOM."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuviz.analysis.attribution import roles
from gpuviz.analysis.prediction.recorded.workload import Workload
from gpuviz.core.array_types import Indexes
from gpuviz.units import KIB

_STEPS_COMPARED, _FEWEST_STEPS = 8, 3
_SLOWEST_GROWTH = 64 * KIB


class Growth(NamedTuple):
    per_step: int  # The growth of the memory that is kept from step to step.
    peak_per_step: int
    is_kv_cache: bool


def kept_growth(workload: Workload, starts: Indexes, *, inputs_vary: bool) -> Growth | None:
    """How fast the memory that is kept between steps rose, if it rose in each of the last ones."""
    blocks, edges = workload.blocks, starts[1:][-_STEPS_COMPARED:].tolist()  # Memory always rises in the first step.
    kept = list(map(workload.handed_to, edges))
    levels = np.array([blocks["requested"][mask].sum() for mask in kept])
    if len(edges) < _FEWEST_STEPS or np.diff(levels).min() < _SLOWEST_GROWTH:
        return None
    rate, peaks = int(np.median(np.diff(levels))), [workload.peak(*edges[:2]).bytes, workload.peak(*edges[-2:]).bytes]
    at_first, at_last = [
        blocks["requested"][mask & (blocks["role"] == roles.KV_CACHE)].sum() for mask in (kept[0], kept[-1])
    ]
    is_kv_cache = bool(at_last - at_first > (levels[-1] - levels[0]) / 2)
    if inputs_vary and not is_kv_cache and kept[-1].sum() <= kept[-2].sum():  # Only the last step's results are kept.
        return None
    rate = int(at_last - at_first) // (len(edges) - 1) if is_kv_cache else rate
    return Growth(rate, max((peaks[1] - peaks[0]) // (len(edges) - 2), rate), is_kv_cache)
