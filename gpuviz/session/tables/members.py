"""The ranks of a process group, in the compact form in which a file stores them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypedDict


class MemberRange(TypedDict):
    first: int
    step: int
    count: int


PackedMembers = MemberRange | list[int]


def pack_members(members: list[int]) -> PackedMembers:
    """Store evenly spaced ranks as a range. Otherwise every rank's file would list every rank of a large job."""
    step = members[1] - members[0] if len(members) > 1 else 1
    regular = step and members == list(range(members[0], members[-1] + step, step))
    return MemberRange(first=members[0], step=step, count=len(members)) if regular else members


def unpack_members(packed: PackedMembers) -> Sequence[int]:
    if isinstance(packed, dict):
        return range(packed["first"], packed["first"] + packed["step"] * packed["count"], packed["step"])
    return tuple(packed)
