"""Compares the lines from which ranks make their calls, to find where some ranks made an extra call or skipped one.

Ranks may rightly make one collective from different lines, as in `if rank == 0: broadcast(a) else: broadcast(b)`. So
paths have parted only if, from there on, one side makes the other's calls at an offset.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpuviz.analysis.arrays import first_places
from gpuviz.analysis.attribution.owners import Author, Line, Owner, owners_of
from gpuviz.core.array_types import Numbers, OwnerNumbers
from gpuviz.session.tables.versions import Table

from .digests import Member
from .matching import CALL_TABLES, Group, MatchedCalls

_COMPARED = 8  # So many calls must agree at an offset, unless the recording ends first.
_FURTHEST = 1024  # No more calls than this are compared.
_MOST_TRIED = 32  # Of sets of ranks, of places, and of offsets.
_LATEST = 64  # Ranks that agree on this many last calls are in sync again.
_LONGEST_HABIT = 256


class Parting(NamedTuple):
    sequence: int
    strays: list[int]  # The ranks that left the common path.
    others: list[int]
    extra: bool  # Whether the strays made a call that the others never make.
    shifted: bool  # Whether later calls are seen to be paired with the wrong ones. In a loop of one call they are not.
    certain: bool  # If not, it counts only when the group hangs or its calls do not match.


def lines_outside_torch(owner: Owner) -> list[Line]:
    return [line for line in owner.stack if line.author is not Author.TORCH and line.file]


def where_it_parts(owner: Owner, other: Owner) -> Owner:
    """The owner, with its site moved to the first of the user's lines that the other did not come through."""
    pairs = zip(lines_outside_torch(owner), lines_outside_torch(other), strict=False)
    line = next((own for own, theirs in pairs if own.place != theirs.place), None)
    return replace(owner, site=line) if line and line.author is Author.USER else owner


def _paths(member: Member, owners: OwnerNumbers, numbers: dict[tuple[str, ...], int]) -> Numbers:
    """A number for each call's stack, which is the same on every rank."""
    distinct, owner = np.unique(owners, return_inverse=True)
    places = (
        tuple(line.place for line in lines_outside_torch(owners_of(member.trace)[each])) for each in distinct.tolist()
    )
    return np.array([numbers.setdefault(each, len(numbers)) for each in places], np.int64)[owner]


def _pattern(owners: OwnerNumbers) -> bytes:
    """The order in which a rank's owners recur, whatever numbers it gave them."""
    _, firsts, owner = np.unique(owners, return_index=True, return_inverse=True)
    return firsts[owner].tobytes()


class _Alike(NamedTuple):
    ranks: list[int]
    owners: OwnerNumbers  # The first rank's.


def _alike(group: Group, first: int) -> list[_Alike]:
    """Sets of ranks whose stacks recur in the same order. The largest comes first.

    Describing every rank's stacks would be slow, and ranks that are out of step cannot have the same order.
    """
    sequences, owners = group.values("sequence"), group.values("owner")
    ends = np.append(group.starts[1:], len(owners))
    starts = np.minimum(group.starts + first - sequences[group.starts], ends - 1)
    whole = (sequences[starts] == first) & (sequences[ends - 1] == first + ends - starts - 1)  # No call is missing.
    by_numbers: dict[bytes, list[int]] = {}
    for rank, start, end, is_whole in zip(group.ranks, starts.tolist(), ends.tolist(), whole.tolist(), strict=True):
        if is_whole:
            by_numbers.setdefault(owners[start:end].tobytes(), []).append(rank)
    found: dict[bytes, _Alike] = {}
    for numbers, ranks in by_numbers.items() if len(by_numbers) > 1 else ():
        own = np.frombuffer(numbers, owners.dtype)
        found.setdefault(_pattern(own), _Alike([], own)).ranks.extend(ranks)
    return sorted(found.values(), key=lambda alike: -len(alike.ranks))


def _first_shared(group: Group) -> int:
    """The first sequence number that no rank's calls begin after."""
    return int(group.values("sequence")[group.starts].max())


def ranks_by_path(matched: MatchedCalls, group: Group) -> list[list[int]]:
    """Sets of ranks whose stacks recur in the same order, largest first. There are none if all ranks agree."""
    return [ranks for ranks, _ in _sets(matched, group)]


def _sets(matched: MatchedCalls, group: Group) -> list[_Alike]:
    return matched.cache.get((_Alike, group), lambda: _alike(group, _first_shared(group)), reads=CALL_TABLES)


def _fits(one: Numbers, other: Numbers, clashes: int) -> bool:
    """Whether two paths start alike, and then explain at least half of that many mismatched calls."""
    length = min(len(one), len(other), _FURTHEST)
    differ = one[:length] != other[:length]
    return length > 0 and not differ[:_COMPARED].any() and 2 * int(differ.sum()) <= clashes


def _fits_at_an_offset(longer: Numbers, shorter: Numbers, clashes: int) -> bool:
    offsets = np.flatnonzero(longer == shorter[0])[:_MOST_TRIED].tolist()
    return any(_fits(longer[offset:], shorter, clashes) for offset in offsets)


class _Fork(NamedTuple):
    place: int
    extra: int | None  # The side, 0 or 1, that made a call which the other never makes.
    clashes: int  # How many later calls are paired with the wrong ones.


def _fork(one: Numbers, other: Numbers) -> _Fork | None:
    """Where two ranks' paths diverge permanently."""
    length = min(len(one), len(other))
    differ = one[:length] != other[:length]
    if not differ.any():
        return None
    one_shared, other_shared = np.isin(one, other), np.isin(other, one)
    clashes = np.flatnonzero(differ & one_shared[:length] & other_shared[:length])
    out_of_step = len(clashes) > 0 and clashes[-1] >= length - _LATEST
    places = np.flatnonzero(differ & (one_shared[:length] | other_shared[:length]))
    firsts = first_places(one[places] << 32 | other[places])  # Each pair of stacks is tried once.
    for place in np.sort(places[firsts])[:_MOST_TRIED].tolist():
        one_rest, other_rest = one[place:][one_shared[place:]], other[place:][other_shared[place:]]
        later = int(((clashes > place) & (clashes < place + _FURTHEST)).sum()) if out_of_step else 0
        if not (one_shared[place] and other_shared[place]):
            extra = int(one_shared[place])
            if _fits(one_rest, other_rest, later) and (later or len((one, other)[extra]) > length):
                return _Fork(place, extra, later)
        elif later or place == length - 1:
            agreed = one[:place][~differ[:place]]  # Ranks that take turns at two lines have never agreed on both.
            is_shifted = _fits_at_an_offset(one_rest, other_rest, later) or _fits_at_an_offset(
                other_rest, one_rest, later
            )
            if is_shifted and one[place] in agreed and other[place] in agreed:
                return _Fork(place, None, later + 1)
    return None


def habit(keys: Numbers) -> int:
    """The number of a rank's last calls that repeat a sequence which it made before."""
    ends = np.flatnonzero(keys[:-1] == keys[-1:])
    for length in range(_LONGEST_HABIT):
        ends = ends[ends >= length]
        if not len(ends := ends[keys[ends - length] == keys[-1 - min(length, len(keys) - 1)]]):
            return length
    return _LONGEST_HABIT


def _parting(matched: MatchedCalls, group: Group) -> Parting | None:
    first = _first_shared(group)
    if len(sets := _sets(matched, group)) < 2:
        return None
    numbers: dict[tuple[str, ...], int] = {}
    tried = [sets[0], *sets[1:][-_MOST_TRIED:]]
    common, *rest = (_paths(matched.members[ranks[0]], own, numbers) for ranks, own in tried)
    forks = [
        (fork, ranks, own) for (ranks, _), own in zip(tried[1:], rest, strict=True) if (fork := _fork(own, common))
    ]
    if not forks:
        return None
    earliest = min(each.place for each, _, _ in forks)
    fork, own = next((each, path) for each, _, path in forks if each.place == earliest)
    strays = sorted(rank for each, ranks, _ in forks if each.place == fork.place for rank in ranks)
    others = sorted({rank for ranks, owners in sets if len(owners) > fork.place for rank in ranks}.difference(strays))
    # The majority is taken to be right. On a tie, so is the side that made no new call, or that kept its usual order.
    if len(strays) != len(others):
        swapped = len(strays) > len(others)
    elif fork.extra is not None:
        swapped = fork.extra == 1
    else:
        swapped = habit(own[: fork.place + 1]) > habit(common[: fork.place + 1])
    strays, others = (others, strays) if swapped else (strays, others)
    certain = fork.extra is not None and fork.clashes > 1
    return Parting(first + fork.place, strays, others, fork.extra == int(swapped), fork.clashes > 0, certain)


def parting(matched: MatchedCalls, group: Group) -> Parting | None:
    """The first place where the paths of a group's ranks diverge."""
    if len(group.ranks) < 2:
        return None
    return matched.cache.get((Parting, group), lambda: _parting(matched, group), reads=CALL_TABLES | Table.NAMES)
