"""Finds collectives in which the ranks disagree on the operation, the dtype or the size."""

from __future__ import annotations

import zlib
from collections import Counter

import numpy as np

from gpuviz.analysis.finding import Details, Finding, at_place
from gpuviz.core import Rows
from gpuviz.session.collectives import Flag, has
from gpuviz.units import format_ranks, listed

from .clocks import offsets
from .matching import Group, MatchedCalls, Member


def _agreed_bytes(member: Member, calls: Rows) -> Rows:
    """The size that must be the same on every rank. The parts of an all-gather or an all-to-all may differ."""
    size = calls["bytes"].copy()
    np.copyto(size, calls["output_bytes"], where=member.labelled(calls, "operation", ["all_gather"]))
    size[member.labelled(calls, "operation", ["all_to_all", "barrier", "gather", "scatter"])] = 0
    return size


def _signatures(member: Member, calls: Rows) -> Rows:
    """A hash of each call's operation, dtype and size. It hashes text, since label numbers differ between ranks."""
    codes = np.zeros(1 << 16, np.int64)
    for label in member.trace.notes.labels.values():
        codes[label.number] = zlib.crc32(str(label.text).encode(errors="replace"))
    kind = codes.take(calls["operation"]) * 0x1F123BB5 + codes.take(calls["dtype"])
    return (kind * 0x2545F491 + _agreed_bytes(member, calls) * 2) | 1


def _finding(
    matched: MatchedCalls, group: Group, sides: list[list[int]], blamed: list[int], calls: list[Rows]
) -> Finding:
    """`sides` are the sets of ranks that agree among themselves, and `calls` has one call from each."""
    members = [matched.members[side[0]] for side in sides]
    operations, dtypes = (
        [m.label(c[name]) for m, c in zip(members, calls, strict=True)] for name in ("operation", "dtype")
    )
    differ = len(set(operations)) > 1 and set(operations) != {"send", "recv"}
    cause = "operation" if differ else "dtype" if len(set(dtypes)) > 1 else "size"
    told = [
        f"{format_ranks(side)} called {operation}"
        + (f" on {int(call['bytes']):,} bytes of {dtype}" if dtype else "")
        + at_place(member.owner(call))
        for side, member, call, operation, dtype in zip(sides, members, calls, operations, dtypes, strict=True)
    ]
    sequence = int(calls[0]["sequence"])
    message = (
        f"Ranks disagree on the {cause} of collective {sequence:,} in {group.title}: "
        f"{told[0]}, but {listed(told[1:3])}. "
        "Every rank must make the same calls in the same order."
    )
    time = int(calls[0]["issued_at"]) - offsets(matched.run)[sides[0][0]]
    details = Details(group=group.name, sequence=sequence)
    return Finding(
        "mismatch", message, blamed, time, cause, int(calls[0]["bytes"]), members[0].owner(calls[0]), details=details
    )


def _in_collectives(matched: MatchedCalls, group: Group) -> Finding | None:
    table = group.table(_signatures(matched.members[rank], group.calls[rank]) for rank in group.ranks)
    present = table != 0
    anyone = table[present.argmax(axis=0), np.arange(table.shape[1])]
    disputed = np.flatnonzero(((table != anyone) & present).any(axis=0))
    if not len(disputed):
        return None
    column = int(disputed[0])  # Later mismatches are usually caused by the first.
    by_signature: dict[int, list[int]] = {}
    for rank, signature in zip(group.ranks, table[:, column].tolist(), strict=True):
        if signature:
            by_signature.setdefault(signature, []).append(rank)
    # The majority is taken to be right. On a tie, so is the side whose call the group has made before.
    history = Counter(anyone[:column].tolist())
    standing = {signature: (len(ranks), history[signature]) for signature, ranks in by_signature.items()}
    order = sorted(standing, key=standing.__getitem__)
    sides = [by_signature[signature] for signature in order]
    wrong = sides if standing[order[-1]] == standing[order[-2]] else sides[:-1]
    calls = [call for side in sides if (call := group.call(side[0], group.sequences[column])) is not None]
    return _finding(matched, group, sides, sorted(rank for side in wrong for rank in side), calls)


def _in_messages(matched: MatchedCalls, group: Group) -> Finding | None:
    """Compare only the sends and receives that failed or hung, since tags let the others pair up out of order."""
    for rank, calls in group.messages.items():
        member = matched.members[rank]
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
    found = [_in_collectives(matched, group) for group in matched.groups if len(group.ranks) > 1]
    return list(filter(None, found + [_in_messages(matched, group) for group in matched.groups]))[:8]
