"""Gives each step its number in the whole run, even where thinning has left out some of the steps before it."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from gpuviz.core.array_types import Numbers, Times

from .rows import Thinned


def step_numbers(ends: Times, thinned: Iterable[Thinned]) -> Numbers:
    """The number, from 0, of the step that ended at each of those sorted times."""
    left_out, first = np.zeros(len(ends), np.int64), 0
    for row in sorted((row for row in thinned if row.table == "steps"), key=lambda row: row.time):
        if (last := int(np.searchsorted(ends, row.time, "right")) - 1) < 0:
            continue
        if ends[last] == row.time or ends[last] == ends[first]:
            left_out[last] += row.removed
        else:  # The first release wrote one count for a whole span, so it is shared out by the time between rows.
            elapsed = ends[first : last + 1] - ends[first]
            left_out[first + 1 : last + 1] += np.diff((elapsed / elapsed[-1] * row.removed).round().astype(np.int64))
        first = last
    return np.arange(len(ends)) + left_out.cumsum()
