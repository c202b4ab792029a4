"""Tells which call of a model each block was made in: by the recorded calls, or roughly in a file that has none."""

from __future__ import annotations

import numpy as np

from gpuviz.core.array_types import Blocks, Mask, Numbers, OwnerNumbers, Times
from gpuviz.session.trace import Trace

from .owners import owners_of

OUTSIDE = 0  # The site of a block that no module's call made.


def call_sites(trace: Trace, owners: OwnerNumbers) -> Numbers:
    """For each of these owners, a number for the stack that called its outermost module."""
    numbers, index = np.unique(owners, return_inverse=True)
    described, sites = owners_of(trace), dict[object, int]({None: OUTSIDE})
    return np.array([sites.setdefault(described[n].call_site, len(sites)) for n in numbers.tolist()], np.int64)[index]


def are_recorded(trace: Trace, time: int) -> bool:
    """Whether the recording holds the calls that were made from then on."""
    calls = trace.notes.calls.rows["time"]
    return bool(len(calls) and calls[0] <= time)


def call_numbers(trace: Trace, blocks: Blocks, sites: Numbers) -> Numbers:
    """A number for each block, which rises with each call. `blocks` are oldest first.

    With no recorded calls, two calls from one line count as one unless something else was allocated between them.
    """
    recorded = np.searchsorted(trace.notes.calls.rows["time"], blocks["allocated_at"], "right")
    return recorded + np.cumsum(np.diff(sites, prepend=sites[:1]) != 0)


def with_grad_mode(trace: Trace, times: Times, *, is_on: bool) -> Mask:
    """A mask of the times at which the latest call is known to have had grad mode on, or off."""
    calls = trace.notes.calls.rows
    return np.append(False, calls["grad"] == int(is_on))[np.searchsorted(calls["time"], times, "right")]
