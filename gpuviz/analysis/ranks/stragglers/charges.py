"""Charges each wait once, to the ranks that caused it. The findings and the lateness map both use these charges."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuviz.analysis.ranks.calls.matching import Group, MatchedCalls
from gpuviz.core import record_type
from gpuviz.core.array_types import Durations, Mask, Record

from .lateness import LateStarts, lateness_of
from .outliers import NOTICEABLE

DelayRecord = Record[Literal["delay"]]  # One late arrival, which ended at `end`.
Delays = NDArray[DelayRecord]
# `group` is a place in `MatchedCalls.groups`. `LateStarts` explains the rest.
DELAY: np.dtype[DelayRecord] = record_type(
    **dict.fromkeys(("rank", "group", "sequence", "since", "end", "behind", "late"), "<i8")
)
MOST_FINDINGS = 8


class LateRank(NamedTuple):
    """One rank's late arrivals in all its groups, in order."""

    rank: int
    delays: Delays
    charges: Durations  # What each cost the others, were this the only late rank.
    occasions: Durations  # The same charges, added up for each time that the rank fell behind.

    @property
    def cost(self) -> int:
        return int(self.charges.sum())

    @property
    def times(self) -> int:
        return len(self.occasions)


def charged(delays: Delays) -> Durations:
    """What each delay, of those given in any order, added to the waiting.

    A rank that falls behind once is late in each of its groups in turn, and several ranks can be late at once. So
    a delay counts only for what it adds to all that was charged since its group last met.
    """
    order = np.argsort(delays["end"], kind="stable")
    places = np.arange(len(order))
    firsts = np.minimum(np.searchsorted(delays["end"][order], delays["since"][order], "right"), places)
    if np.array_equal(firsts, places):
        return delays["late"].copy()
    totals = [0]
    columns = firsts.tolist(), delays["behind"][order].tolist(), delays["late"][order].tolist()
    for first, behind, late in zip(*columns, strict=True):
        totals.append(totals[-1] + min(max(totals[first] + behind - totals[-1], 0), late))
    charges = np.empty(len(order), np.int64)
    charges[order] = np.diff(totals)
    return charges


def _late_rank(delays: Delays) -> LateRank:
    charges, occasions, began = charged(delays), list[int](), 0
    for since, end, charge in zip(delays["since"].tolist(), delays["end"].tolist(), charges.tolist(), strict=True):
        if occasions and (since < began or charge < NOTICEABLE):  # It had not caught up with this group yet.
            occasions[-1] += charge
        else:
            occasions.append(charge)
            began = end
    return LateRank(int(delays["rank"][0]), delays, charges, np.array(occasions))


def delays_of(late_ranks: Iterable[LateRank]) -> Delays:
    return np.concatenate([late.delays.view(np.int64) for late in late_ranks]).view(DELAY)


def late_ranks(matched: MatchedCalls, chosen: dict[Group, tuple[LateStarts, Mask]]) -> list[LateRank]:
    """Gather the late starts that each group's mask picks out, by rank, with the most costly first."""
    parts, arrivals = [np.zeros(0, DELAY)], lateness_of(matched).arrivals
    for number, group in enumerate(matched.groups):
        if group in chosen:
            starts, mask = chosen[group]
            rows, places = np.nonzero(mask)
            part, columns = np.zeros(len(rows), DELAY), starts.columns[places]
            part["rank"], part["group"], part["since"] = np.array(group.ranks)[rows], number, starts.since[places]
            part["sequence"], part["end"] = arrivals[group].sequences[columns], arrivals[group].times[rows, columns]
            part["behind"], part["late"] = starts.behind[rows, places], starts.late[rows, places]
            parts.append(part)
    delays = np.concatenate([part.view(np.int64) for part in parts]).view(DELAY)
    delays = delays.take(np.lexsort((delays["end"], delays["rank"])))
    each = np.split(delays, 1 + np.flatnonzero(np.diff(delays["rank"]))) if len(delays) else []
    return sorted(map(_late_rank, each), key=lambda late: -late.cost)


def late_together(ranks: list[LateRank]) -> list[list[LateRank]]:
    """Sort ranks, most costly first, into sets that are late at the same moments.

    A rank joins a set if the set's first rank already accounts for half of its cost. So that no rank is left out, the
    last of the MOST_FINDINGS sets takes all that remain.
    """
    sets: list[list[LateRank]] = []
    for late in ranks:
        for others in sets:
            added = charged(delays_of([others[0], late])).sum() - others[0].cost
            if 2 * added <= late.cost or (others is sets[-1] and len(sets) == MOST_FINDINGS):
                others.append(late)
                break
        else:
            sets.append([late])
    return sets
