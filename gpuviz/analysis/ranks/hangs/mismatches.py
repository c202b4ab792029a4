"""Finds collectives in which the ranks disagree on the operation, the dtype or the size, or are out of step."""

from __future__ import annotations

from collections import Counter

import numpy as np

from gpuviz.analysis import progress
from gpuviz.analysis.finding import Details, Finding, at_place
from gpuviz.analysis.ranks.calls.clocks import offsets
from gpuviz.analysis.ranks.calls.matching import Group, MatchedCalls
from gpuviz.analysis.ranks.calls.paths import Parting, parting, where_it_parts
from gpuviz.session.file.collectives import CallRecord, Flag, has
from gpuviz.units import format_ranks, listed

from .skipped_modules import skipped_module

_RULE = "Every rank must make the same calls in the same order."


def size_of(call: CallRecord) -> int | None:
    return None if has(call, Flag.UNSIZED) and not call["bytes"] else int(call["bytes"])


def _finding(
    matched: MatchedCalls, group: Group, sides: list[list[int]], blamed: list[int], calls: list[CallRecord]
) -> Finding:
    """`sides` are the sets of ranks that agree among themselves, and `calls` has one call from each."""
    members = [matched.members[side[0]] for side in sides]
    operations, dtypes = (
        [m.label(c[name]) for m, c in zip(members, calls, strict=True)] for name in ("operation", "dtype")
    )
    differ = len(set(operations)) > 1 and set(operations) != {"send", "recv"}
    cause = "operation" if differ else "dtype" if len(set(dtypes)) > 1 else "size"
    owners = [member.owner(call) for member, call in zip(members, calls, strict=True)]
    owners = [where_it_parts(owner, owners[0 if number else -1]) for number, owner in enumerate(owners)]
    told = [
        f"{format_ranks(side)} called {operation}"
        + (f" on {size_of(call):,} bytes of {dtype}" if dtype and size_of(call) is not None else "")
        + at_place(owner)
        for side, owner, call, operation, dtype in zip(sides, owners, calls, operations, dtypes, strict=True)
    ]
    sequence = int(calls[0]["sequence"])
    message = (
        f"Ranks disagree on the {cause} of collective #{sequence:,} in {group.title}: "
        f"{told[0]}, but {listed(told[1:3])}. {_RULE}"
    )
    time = int(calls[0]["issued_at"]) - offsets(matched.run)[sides[0][0]]
    details = Details(group=group.name, sequence=sequence)
    return Finding("mismatch", message, blamed, time, cause, size_of(calls[0]), owners[0], details=details)


def out_of_step(matched: MatchedCalls, group: Group, parted: Parting) -> Finding:
    stray, other = matched.members[parted.strays[0]], matched.members[parted.others[0]]
    call, theirs = (group.call(member.trace.rank, parted.sequence) for member in (stray, other))
    assert call is not None and theirs is not None
    owner = where_it_parts(stray.owner(call), other.owner(theirs))
    message = (
        f"The ranks' code paths diverge at collective #{parted.sequence:,} of {group.title}: "
        f"{format_ranks(parted.strays)} "
        f"{'made an extra' if parted.extra else 'called'} {stray.label(call['operation'])}{at_place(owner)}, where "
        f"{format_ranks(parted.others)} called {other.label(theirs['operation'])}"
        f"{at_place(where_it_parts(other.owner(theirs), stray.owner(call)))}. "
        f"Every later collective is matched with the wrong call on the other ranks. {_RULE}"
    )
    time = int(call["issued_at"]) - offsets(matched.run)[parted.strays[0]]
    details = Details(group=group.name, sequence=parted.sequence)
    return Finding("mismatch", message, parted.strays, time, "path", size_of(call), owner, details=details)


def _in_collectives(matched: MatchedCalls, group: Group) -> Finding | None:
    table = group.column("signature")
    anyone = np.bitwise_or.reduce(table, axis=0)  # Where the ranks agree, this is their signature.
    disputed = np.flatnonzero(((table != anyone) & (table != 0)).any(axis=0))
    parted = parting(matched, group)
    skipped = skipped_module(matched, group, int(disputed[0]) if len(disputed) else None)
    if skipped and not (parted and parted.sequence < skipped.details["sequence"]):
        return skipped
    if not len(disputed):
        return out_of_step(matched, group, parted) if parted and parted.certain else None
    column = int(disputed[0])  # Later mismatches are usually caused by the first.
    if parted and parted.sequence < group.sequences[column]:
        return out_of_step(matched, group, parted)
    by_signature: dict[int, list[int]] = {}
    for rank, signature in zip(group.ranks, table[:, column].tolist(), strict=True):
        if signature:
            by_signature.setdefault(signature, []).append(rank)
    # The majority is taken to be right. On a tie, so is the side that kept to its path, or made its call before.
    history = Counter(anyone[:column].tolist())
    strays = parted.strays if parted and parted.sequence == group.sequences[column] else []
    standing = {key: (len(ranks), ranks != strays, history[key]) for key, ranks in by_signature.items()}
    order = sorted(standing, key=standing.__getitem__)
    sides = [by_signature[signature] for signature in order]
    wrong = sides if standing[order[-1]] == standing[order[-2]] else sides[:-1]
    calls = [call for side in sides if (call := group.call(side[0], group.sequences[column])) is not None]
    return _finding(matched, group, sides, sorted(rank for side in wrong for rank in side), calls)


def _in_messages(matched: MatchedCalls, group: Group) -> Finding | None:
    """Compare only the sends and receives that failed or hung, since tags let the others pair up out of order."""
    for rank in (rank for rank in group.messages if len(matched.members[rank].unsettled)):
        member, calls = matched.members[rank], group.messages[rank]
        harmed = ((calls["ended_at"] == 0) | (calls["error"] != 0)) & ~has(calls, Flag.LATE_GROUP | Flag.UNAWAITED)
        for call in calls[harmed][:4]:
            if (peer := group.peer(call)) is None or peer not in group.messages or rank not in group.members:
                continue
            theirs, other = group.messages[peer], "recv" if member.label(call["operation"]) == "send" else "send"
            same = (theirs["peer"] == group.members.index(rank)) & (theirs["sequence"] == call["sequence"])
            for answer in theirs[same & matched.members[peer].labelled(theirs, "operation", [other])][:1]:
                if answer["bytes"] != call["bytes"]:
                    return _finding(matched, group, [[rank], [peer]], sorted([rank, peer]), [call, answer])
    return None


def mismatches(matched: MatchedCalls) -> list[Finding]:
    progress.reached("comparing collectives", 0.7)
    found = [_in_collectives(matched, group) for group in matched.groups if len(group.ranks) > 1]
    return list(filter(None, found + [_in_messages(matched, group) for group in matched.groups]))[:8]
