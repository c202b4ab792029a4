"""Tells which call of a model each block was made in: by the recorded calls, or roughly in a file that has none."""

from __future__ import annotations

import numpy as np

from gpuviz.analysis.arrays import first_places
from gpuviz.core.array_types import Blocks, Indexes, Integers, Numbers, OwnerNumbers
from gpuviz.session.tables.series import Samples
from gpuviz.session.tables.step_rows import Call
from gpuviz.session.trace import Trace

from .owners import Author, Owner, owners_of

OUTSIDE = 0  # The site of a block that was allocated outside any module's call.


def call_sites(trace: Trace, owners: OwnerNumbers) -> Numbers:
    """For each of these owners, a number for the stack that called its outermost module."""
    numbers, index = np.unique(owners, return_inverse=True)
    described, sites = owners_of(trace), dict[object, int]({None: OUTSIDE})
    return np.array([sites.setdefault(described[n].call_site, len(sites)) for n in numbers.tolist()], np.int64)[index]


def call_numbers(trace: Trace, blocks: Blocks, sites: Numbers) -> Numbers:
    """A number for each block, which rises with each call. `blocks` are oldest first.

    With no recorded calls, two calls from one line count as one unless something else was allocated between them.
    """
    recorded = np.searchsorted(trace.notes.calls.rows["time"], blocks["allocated_at"], "right")
    return recorded + np.cumsum(np.diff(sites, prepend=sites[:1]) != 0)


def calls_between(trace: Trace, start: int, end: int) -> Samples[Call]:
    """The recorded calls that may have run in that span: those that began in it, and the one before."""
    calls = trace.notes.calls.rows
    first, last = np.searchsorted(calls["time"], [start, end], "right")
    return calls[max(first - 1, 0) : last]


class CallBounds:
    """Tells the lines that run once for each call of a model from those of a loop inside one call."""

    def __init__(self, trace: Trace, owners: OwnerNumbers, blocks: Blocks | None = None) -> None:
        """`owners` cover a whole span of the run, since the allocations around a loop show where the loop runs."""
        self._sites = call_sites(trace, owners)
        self._owners, self._counts = owners, dict[int, int]()
        self._numbers = np.cumsum(np.diff(self._sites, prepend=self._sites[:1]) != 0)
        self._are_recorded = False
        if blocks is not None:
            self._numbers = call_numbers(trace, blocks, self._sites)
            self._are_recorded = len(calls_between(trace, *blocks["allocated_at"][[0, -1]].tolist())) > 0

    def _count(self, site: int) -> int:
        """How often a model was called from that site."""
        mine = np.flatnonzero(self._sites == site)
        count = len(np.unique(self._numbers[mine]))
        if self._are_recorded:
            return count
        # Calls may follow each other directly. Then both their first line and their last line recur.
        turns = self._owners[mine][turns_of(self._owners[mine])]
        edges = turns[0], turns[first_places(turns).max()]
        return max(count, min(int((turns == owner).sum()) for owner in edges))

    def repeats_in_a_call(self, index: int, turns: int) -> bool:
        """Whether the block's owner, which runs `turns` times in all, runs more often than its model is called."""
        if (site := int(self._sites[index])) == OUTSIDE:
            return False
        if site not in self._counts:
            self._counts[site] = self._count(site)
        return turns > self._counts[site] + 1  # The last call may not have reached its last line.

    def are_apart(self, indexes: Indexes) -> bool:
        """Whether most of these blocks were made outside any call, or in different ones."""
        indexes = indexes.clip(0, len(self._sites) - 1)
        shares_a_call = (np.diff(self._numbers[indexes]) == 0) & (self._sites[indexes[1:]] != OUTSIDE)
        return not self._are_recorded or np.median(shares_a_call) == 0

    def marks_a_call(self, owner: Owner, *, is_first_of_its_call: bool, has_lines_outside: bool) -> bool:
        """Tell a loop of calls from a loop at the start of a model.

        They look alike in a file with no recorded calls.
        """
        if self._are_recorded or owner.call_site is None or owner.is_in_a_submodule:
            return True
        has_own_code = any(line.author is not Author.TORCH for line in owner.stack[len(owner.call_site) :])
        return is_first_of_its_call and (has_lines_outside or not has_own_code)


def turns_of(keys: Integers) -> Indexes:
    """Where each run of one key begins, since one line can allocate several times in a row."""
    turns = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
    return turns if len(turns) > 1 else np.arange(len(keys))
