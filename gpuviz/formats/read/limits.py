"""Bounds the work that one file on disk can cause, however it is compressed or nested."""

from __future__ import annotations

from gpuviz.errors import GpuvizError
from gpuviz.units import GIB, MIB, format_size

LARGEST_FILE = 16 * GIB
MOST_FILES = 100_000
MOST_WRAPPERS = 4
MOST_EXPANSION, EXPANSION_ALLOWANCE = 2000, 4 * MIB
BYTES_PER_MEMBER, MEMBERS_ALLOWANCE = 32, 1000


class OverLimit(GpuvizError):
    """Nothing more is read from the file on disk that caused this."""


class Budget:
    """What may still be unpacked from one file on disk."""

    def __init__(self, name: str, size: int) -> None:
        self._name, self._size = name, size
        self._most_bytes = EXPANSION_ALLOWANCE + MOST_EXPANSION * size
        self._most_members = min(MEMBERS_ALLOWANCE + size // BYTES_PER_MEMBER, MOST_FILES)
        self._bytes = self._members = 0

    def spend(self, *, unpacked: int = 0, members: int = 0) -> None:
        self._bytes += unpacked
        self._members += members
        own = f"{self._name}: its {format_size(self._size)}"
        if self._bytes > self._most_bytes:
            raise OverLimit(f"{own} expand past the limit of {format_size(self._most_bytes)}")
        if self._members > self._most_members:
            raise OverLimit(f"{own} hold more files than the limit of {self._most_members:,}")
