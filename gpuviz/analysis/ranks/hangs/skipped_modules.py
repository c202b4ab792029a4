"""Finds a module that FSDP shards, and that only some ranks ran.

Its all_gather is then matched with that of another module. If the two have the same size, nothing fails until later,
and the ranks compute with a mixture of both modules' parameters.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from gpuviz.analysis import frameworks
from gpuviz.analysis.attribution.module_names import unwrapped
from gpuviz.analysis.attribution.owners import Owner, owners_of
from gpuviz.analysis.finding import Details, Finding, at_place
from gpuviz.analysis.ranks.calls.clocks import offsets
from gpuviz.analysis.ranks.calls.matching import Group, MatchedCalls
from gpuviz.analysis.ranks.calls.paths import lines_outside_torch, ranks_by_path, where_it_parts
from gpuviz.units import format_ranks

_MOST_SIDES = 32
_HISTORY = 4096  # So many calls before and after the divergence show the order in which modules run.
# A call is known by the name of the module that it gathers in a forward pass, or else by one of these.
_BACKWARD, _OTHER = "<backward>", "<other>"


class _Side(NamedTuple):
    """Ranks that made the same calls."""

    ranks: list[int]
    first: int  # The sequence number of the first call.
    names: list[str]

    def at(self, sequence: int) -> str | None:
        return self.names[sequence - self.first] if 0 <= sequence - self.first < len(self.names) else None

    def around(self, sequence: int) -> list[str]:
        return self.names[max(sequence - self.first - _HISTORY, 0) : sequence - self.first + _HISTORY]


def _name(owner: Owner) -> str:
    if owner.phase == "backward":
        return _BACKWARD
    is_a_gather = owner.module and frameworks.FSDP.is_among(owner.stack)
    return (unwrapped(owner.module or "") or _OTHER) if is_a_gather else _OTHER


def _side(matched: MatchedCalls, group: Group, ranks: list[int]) -> _Side:
    own, owners = slice(*group.calls.spans[ranks[0]]), owners_of(matched.members[ranks[0]].trace)
    distinct, owner = np.unique(group.values("owner")[own], return_inverse=True)
    names = np.array([_name(owners[number]) for number in distinct.tolist()], object)
    return _Side(ranks, int(group.values("sequence")[own.start]), names[owner].tolist())


def _sides(matched: MatchedCalls, group: Group, disputed: int | None) -> list[_Side]:
    """Only one rank of each side is described, which is quick with thousands of ranks. The largest side is first."""
    sets = ranks_by_path(matched, group) or [group.ranks]
    if disputed is not None:  # In the first step, the order in which stacks recur cannot tell ranks apart.
        signatures = dict(zip(group.ranks, group.column("signature")[:, disputed].tolist(), strict=True))
        split: dict[tuple[int, int], list[int]] = {}
        for number, ranks in enumerate(sets):
            for rank in ranks:
                split.setdefault((number, signatures[rank]), []).append(rank)
        sets = sorted(split.values(), key=len, reverse=True)
    return [_side(matched, group, ranks) for ranks in sets[:_MOST_SIDES]] if len(sets) > 1 else []


def _divergence(one: _Side, other: _Side) -> int | None:
    first = max(one.first, other.first)
    pairs = zip(one.names[first - one.first :], other.names[first - other.first :], strict=False)
    return next((sequence for sequence, (own, theirs) in enumerate(pairs, first) if own != theirs), None)


def _distance(histories: list[list[str]], earlier: str | None, later: str) -> int:
    """The fewest calls from one module's gather to a later call in the same forward pass. _HISTORY means never."""
    fewest = _HISTORY
    for names in histories:
        since = None
        for place, name in enumerate(names):
            if name == later and since is not None:
                fewest = min(fewest, place - since)
            since = place if name == earlier else None if name == _BACKWARD else since
    return fewest


def _outermost_skipped(module: str, neighbours: list[str]) -> str:
    """`vision` for `vision.blocks.0`, unless a module that ran just before or after it is inside `vision` too."""
    paths = accumulate(module.split("."), lambda path, part: f"{path}.{part}")
    return next((path for path in paths if not any(f"{each}.".startswith(f"{path}.") for each in neighbours)), module)


def _at_the_fork(owner: Owner, other: Owner) -> Owner:
    """The owner, with the first line at which the two stacks differ, even if that is in a library's model."""
    pairs = zip(lines_outside_torch(owner), lines_outside_torch(other), strict=False)
    line = next((own for own, theirs in pairs if own.place != theirs.place), None)
    return replace(where_it_parts(owner, other), inner=line) if line else owner


def _finding(
    matched: MatchedCalls, group: Group, sequence: int, sides: list[_Side], names: list[str]
) -> Finding | None:
    """`names` are what two of the sides called. The second may be the backward pass."""
    histories, (module, instead) = [side.around(sequence) for side in sides], names
    before = next(side for side in sides if side.at(sequence) == module).at(sequence - 1)
    if instead == _BACKWARD:
        # A rank that has skipped its backward pass is at the next step's first module, which never followed this one.
        earlier = [side.names[: max(sequence - side.first, 0)][-_HISTORY:] for side in sides]
        if before == _BACKWARD or _distance(earlier, before, module) > 1:
            return None
        is_skip = True
    else:
        onward, back = _distance(histories, module, instead), _distance(histories, instead, module)
        module, instead = (instead, module) if back < onward else (module, instead)
        is_skip = onward != back
    ran, skipped = (
        sorted(rank for side in sides if side.at(sequence) == name for rank in side.ranks) for name in (module, instead)
    )
    call, their_call = (group.call(ranks[0], sequence) for ranks in (ran, skipped))
    if call is None or their_call is None:
        return None
    own, theirs = matched.members[ran[0]].owner(call), matched.members[skipped[0]].owner(their_call)
    if instead != _BACKWARD and own.is_in_a_submodule != theirs.is_in_a_submodule:
        return None  # One rank's file may not have its modules' paths yet.
    own, theirs = _at_the_fork(own, theirs), _at_the_fork(theirs, own)
    whole = _outermost_skipped(module, [instead, before or _OTHER])
    is_usual = any(module in side.names[: sequence - side.first] for side in sides if side.at(sequence) == instead)
    if not is_skip:
        blamed = sorted(ran + skipped) if len(ran) == len(skipped) else min(ran, skipped, key=len)
        headline = "The ranks ran different modules under FSDP."
    elif is_usual or len(skipped) <= len(ran):
        blamed, headline = skipped, f"{format_ranks(skipped)} skipped the module {whole}, which FSDP shards."
    else:
        blamed, headline = ran, f"Only {format_ranks(ran)} ran the module {whole}, which FSDP shards."
    other = "began the backward pass" if instead == _BACKWARD else f"gathered those of {instead}{at_place(theirs)}"
    message = (
        f"{headline} In collective #{sequence:,} of {group.title}, {format_ranks(ran)} gathered the parameters of "
        f"{module}{at_place(own)}, while {format_ranks(skipped)} {other}. Run "
        f"{whole if is_skip else 'both modules'} on every rank: where a rank has no input for a module, pass a dummy "
        "input, and add the output times 0 to the result."
    )
    time = int(call["issued_at"]) - offsets(matched.run)[ran[0]]
    details = Details(group=group.name, sequence=sequence, module=whole if is_skip else module)
    return Finding("mismatch", message, blamed, time, "path", int(call["bytes"]), own, details=details)


def skipped_module(matched: MatchedCalls, group: Group, disputed: int | None) -> Finding | None:
    """`disputed` is the first column in which the ranks' operations or sizes differ, if any."""
    sides = _sides(matched, group, disputed)
    forks = [
        (at, number) for number, side in enumerate(sides[1:], 1) if (at := _divergence(sides[0], side)) is not None
    ]
    if not forks:
        return None
    sequence, number = min(forks)
    names = sorted((side.at(sequence) or _OTHER for side in (sides[0], sides[number])), key=_BACKWARD.__eq__)
    if _OTHER in names or (disputed is not None and group.sequences[disputed] < sequence):
        return None
    return _finding(matched, group, sequence, sides, names)
