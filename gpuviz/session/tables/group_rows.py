"""The rows about process groups and their collectives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .members import PackedMembers, unpack_members


class LabelRow(NamedTuple):
    """Text that collectives refer to by number: a group, an operation, a dtype or an error."""

    number: int
    text: str


class GroupRow(NamedTuple):
    name: str
    packed_members: PackedMembers
    backend: str | None
    description: str | None
    created_at: int

    @property
    def members(self) -> Sequence[int]:
        return unpack_members(self.packed_members)


class DestroyedRow(NamedTuple):
    group: str
    time: int


class RegisteredRow(NamedTuple):
    """Says that segments are registered with NCCL: those of one pool, of all `private` pools, or `all`."""

    pool: str
    registered: bool = True


class ProgressRow(NamedTuple):
    group: str
    issued_and_finished: tuple[int, int]  # The last sequence numbers that a Flight Recorder dump shows.


class DroppedCalls(NamedTuple):
    time: int
    dropped: int
