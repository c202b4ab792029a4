"""Tells whether memory was rising over the steps before an OOM, and whether larger inputs were the reason."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from gpuviz.analysis.attribution import roles
from gpuviz.analysis.prediction.recorded.workload import FORWARD, Workload
from gpuviz.core.array_types import Indexes
from gpuviz.units import KIB

_STEPS_COMPARED = 8
_SLOWEST_GROWTH = 64 * KIB


class Growth(NamedTuple):
    per_step: int  # Of what is kept from step to step.
    peak_per_step: int
    is_kv_cache: bool


def _compared(starts: Indexes) -> Indexes:
    """The first step is left out, since memory always rises in it."""
    return starts[1:][-_STEPS_COMPARED:]


def inputs_grow(workload: Workload, starts: Indexes) -> bool:
    """Whether most forward lines asked for more in each step, as they do in a loop that tries ever larger batches."""
    if len(edges := _compared(starts)) < 3:
        return False
    blocks = workload.blocks
    steps = [step[step["phase"] == FORWARD] for step in (blocks[a:b] for a, b in itertools.pairwise(edges))]
    asked = np.array([np.bincount(step["owner"], step["requested"], blocks["owner"].max() + 1) for step in steps])
    return bool((2 * (np.diff(asked, axis=0) > 0).sum(axis=1) > (asked[1:] > 0).sum(axis=1)).all())


def kept_growth(workload: Workload, starts: Indexes, *, has_growing_inputs: bool) -> Growth | None:
    """How fast the memory that is kept between steps rose, if it rose in each of the last ones."""
    blocks = workload.blocks
    edges = blocks["start"][_compared(starts)]
    kept = [workload.live_at(position - 0.01) for position in edges.tolist()]
    levels = np.array([blocks["requested"][mask].sum() for mask in kept])
    if len(edges) < 3 or np.diff(levels).min() < _SLOWEST_GROWTH:
        return None
    if has_growing_inputs and kept[-1].sum() <= kept[-2].sum():  # Only the last step's results are kept.
        return None
    rate, peaks = int(np.median(np.diff(levels))), [workload.peak(*edges[:2]).bytes, workload.peak(*edges[-2:]).bytes]
    at_first, at_last = [
        blocks["requested"][mask & (blocks["role"] == roles.KV_CACHE)].sum() for mask in (kept[0], kept[-1])
    ]
    is_kv_cache = bool(at_last - at_first > (levels[-1] - levels[0]) / 2)
    rate = int(at_last - at_first) // (len(edges) - 1) if is_kv_cache else rate
    return Growth(rate, max((peaks[1] - peaks[0]) // (len(edges) - 2), rate), is_kv_cache)
