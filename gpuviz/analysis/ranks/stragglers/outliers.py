"""Tells the ranks that are often late, or often early, from noise, which affects every rank in turn."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from gpuviz.core.array_types import Counts, Durations, Indexes, Mask
from gpuviz.units import MILLISECOND

NOTICEABLE = 15 * MILLISECOND  # A busy host's scheduler can cause any shorter delay.
FEWEST_DELAYS = 3
_TIMES_AS_OFTEN = 3
_CHANCE = 0.01  # The highest accepted probability that noise alone singles out some rank.
_LEVELS = 12


def tally(delays: Durations) -> Counts:
    """For each row, how many delays reach each of a ladder of lengths. It starts at half of NOTICEABLE, and doubles."""
    rows, columns = np.nonzero(delays >= NOTICEABLE // 2)
    level = np.minimum(np.log2(delays[rows, columns] / (NOTICEABLE // 2)).astype(np.int64), _LEVELS - 1)
    counts = np.bincount(rows * _LEVELS + level, minlength=len(delays) * _LEVELS).reshape(-1, _LEVELS)
    return counts[:, ::-1].cumsum(axis=1)[:, ::-1]


def suspects(counts: Counts, yardsticks: Indexes | None = None) -> Mask:
    """A mask, by rank and length, of delays that are far more frequent than a typical rank's of half that length.

    The typical rank is taken from the rows `yardsticks`, or else from all.
    """
    peers = np.sort(counts if yardsticks is None else counts[yardsticks], axis=0)
    typical = peers[(len(peers) - 1) // 2]
    return counts[:, 1:] >= np.maximum(_TIMES_AS_OFTEN * typical[:-1], FEWEST_DELAYS)


def beyond_chance(tallies: Sequence[Counts], suspected: Sequence[Mask]) -> Mask:
    """A mask of the suspects that noise cannot explain, over the rows of several groups that are alike."""
    counts, kept = np.concatenate(tallies), np.concatenate(suspected)
    often = np.maximum(counts[:, 1:], 1)
    while kept.any():
        others = ~kept.any(axis=1)
        usual = np.maximum(counts[others, :-1].sum(axis=0) / max(others.sum(), 1), 1e-9)
        # This is Chernoff's bound on the chance that a Poisson count with the usual mean gets so high.
        log_chance = np.where(often > usual, often - usual - often * np.log(often / usual), 0)
        still = kept & (log_chance < math.log(_CHANCE / len(counts)))
        if np.array_equal(still, kept):
            break
        kept = still
    return np.asarray(kept.any(axis=1))
