"""Meetings at which the ranks asked for different things."""

from __future__ import annotations

import zlib
from collections import Counter

import numpy as np

from ...core import Rows
from ...session.collectives import Flag, has
from ...units import format_ranks, listed
from ..finding import Finding, at_place
from .clocks import offsets
from .meetings import Group, Meetings, Member


def _agreed_bytes(member: Member, calls: Rows) -> Rows:
    """The size that every member must give. Parts of an all-gather or an all-to-all may differ."""
    size = calls["bytes"].copy()
    np.copyto(size, calls["output_bytes"], where=member.labelled(calls, "operation", ["all_gather"]))
    size[member.labelled(calls, "operation", ["all_to_all", "barrier", "gather", "scatter"])] = 0
    return size


def _signatures(member: Member, calls: Rows) -> Rows:
    """Equal on two ranks when operation, dtype and size are. Each rank numbers its labels in its own way."""
    codes = np.zeros(1 << 16, np.int64)
    for number, (text, *_) in member.trace.notes.keyed["labels"].items():
        codes[number] = zlib.crc32(str(text).encode(errors="replace"))
    kind = codes.take(calls["operation"]) * 0x1F123BB5 + codes.take(calls["dtype"])
    return (kind * 0x2545F491 + _agreed_bytes(member, calls) * 2) | 1


def _finding(meetings: Meetings, group: Group, sides: list[list[int]], blamed: list[int], calls: list[Rows]) -> Finding:
    """`calls` has one call of each side."""
    members = [meetings.members[side[0]] for side in sides]
    operations, dtypes = (
        [m.label(c[name]) for m, c in zip(members, calls, strict=True)] for name in ("operation", "dtype")
    )
    differ = len(set(operations)) > 1 and set(operations) != {"send", "recv"}
    cause = "operation" if differ else "dtype" if len(set(dtypes)) > 1 else "size"
    told = [
        f"{format_ranks(side)} called {operation}"
        + f" on {int(call['bytes']):,} bytes of {dtype}" * bool(dtype)
        + at_place(member.owner(call))
        for side, member, call, operation, dtype in zip(sides, members, calls, operations, dtypes, strict=True)
    ]
    sequence = int(calls[0]["sequence"])
    message = (
        f"Ranks disagree on the {cause} of collective {sequence:,} in {group.title}: "
        f"{told[0]}, but {listed(told[1:3])}. "
        "Every rank must make the same calls in the same order."
    )
    time = int(calls[0]["issued_at"]) - offsets(meetings.run)[sides[0][0]]
    details = {"group": group.name, "sequence": sequence}
    return Finding(
        "mismatch", message, blamed, time, cause, int(calls[0]["bytes"]), members[0].owner(calls[0]), details=details
    )


def _in_collectives(meetings: Meetings, group: Group) -> Finding | None:
    table = group.table(_signatures(meetings.members[rank], group.calls[rank]) for rank in group.ranks)
    present = table != 0
    anyone = table[present.argmax(axis=0), np.arange(table.shape[1])]
    disputed = np.flatnonzero(((table != anyone) & present).any(axis=0))
    if not len(disputed):
        return None
    column = int(disputed[0])  # later ones follow from it
    by_signature: dict[int, list[int]] = {}
    for rank, signature in zip(group.ranks, table[:, column].tolist(), strict=True):
        if signature:
            by_signature.setdefault(signature, []).append(rank)
    # The majority is right; on a tie, whoever does what the group has done before.
    history = Counter(anyone[:column].tolist())
    standing = {signature: (len(ranks), history[signature]) for signature, ranks in by_signature.items()}
    order = sorted(standing, key=standing.__getitem__)
    sides = [by_signature[signature] for signature in order]
    wrong = sides if standing[order[-1]] == standing[order[-2]] else sides[:-1]
    calls = [call for side in sides if (call := group.call(side[0], group.sequences[column])) is not None]
    return _finding(meetings, group, sides, sorted(rank for side in wrong for rank in side), calls)


def _in_messages(meetings: Meetings, group: Group) -> Finding | None:
    """Only where it did harm, since tags can reorder messages."""
    for rank, calls in group.messages.items():
        member = meetings.members[rank]
        harmed = ((calls["ended_at"] == 0) | (calls["error"] != 0)) & ~has(calls, Flag.LATE_GROUP | Flag.UNAWAITED)
        for call in calls[harmed][:4]:
            if (peer := group.peer(call)) is None or peer not in group.messages or rank not in group.members:
                continue
            theirs, other = group.messages[peer], "recv" if member.label(call["operation"]) == "send" else "send"
            same = (theirs["peer"] == group.members.index(rank)) & (theirs["sequence"] == call["sequence"])
            for answer in theirs[same & meetings.members[peer].labelled(theirs, "operation", [other])][:1]:
                if answer["bytes"] != call["bytes"]:
                    return _finding(meetings, group, [[rank], [peer]], sorted([rank, peer]), [call, answer])
    return None


def mismatches(meetings: Meetings) -> list[Finding]:
    found = [_in_collectives(meetings, group) for group in meetings.groups if len(group.ranks) > 1]
    return list(filter(None, found + [_in_messages(meetings, group) for group in meetings.groups]))[:8]
