"""The rows about the Python objects that keep memory alive."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict


class HoldersRow(NamedTuple):
    """What kept an owner's blocks alive at `time`, most direct first."""

    owner: int
    time: int
    names: list[str]


class VariablePart(NamedTuple):
    """A role within a model, or an item of a container. A variable's parts add up to what it reaches."""

    name: str
    type: str
    bytes: int
    tensors: int


class Variable(NamedTuple):
    """Something that holds memory on a device. There, the `retained` bytes of all rows add up to what is allocated."""

    name: str
    kind: str  # A holder's kind, or "shared" for what only several of them together would free.
    type: str
    device: int
    retained: int
    reachable: int
    tensors: int  # Views of one block count once.
    line: str | None  # What to paste in order to free it.
    parts: list[VariablePart]


RELEASE = "%gpuviz release"  # The line that drops what only IPython holds.


class FailedCell(TypedDict):
    """What must be known about a cell that ran out of memory, in order to get it running again."""

    lines: list[str]  # They drop what its last step left behind.
    frees: int
    assigns: dict[str, int]  # The first line that sets each global variable.
    reads: list[str]
    model: str | None  # The variables for these, if there is just one of each.
    optimizer: str | None


class VariablesRow(NamedTuple):
    moment: str  # "start", "cell", "oom" or "end"
    time: int
    variables: Sequence[Sequence[Any]]  # Each has the fields of `Variable`.
    gave_up: str | None = None  # Why the search is incomplete, in words that follow "it gave up".
    failed_cell: FailedCell | None = None


class UnusedRow(NamedTuple):
    """A variable that the code which was running at `time` would not have read again, and the blocks that it kept."""

    time: int
    name: str
    function: str | None  # None for a global.
    line: int | None  # That of its last use, or of the loop that replaces it.
    is_replaced: bool
    addresses: list[int]  # Only such variables lead to these.
