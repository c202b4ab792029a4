"""Bounds the work that one file on disk can cause, however it is compressed or nested."""

from __future__ import annotations

from collections import deque

from gpuviz.errors import GpuvizError
from gpuviz.units import GIB, MIB, format_size

LARGEST_FILE = 16 * GIB
MOST_FILES = 100_000
MOST_WRAPPERS = 4
MOST_EXPANSION, EXPANSION_ALLOWANCE = 2000, 4 * MIB
BYTES_PER_MEMBER, MEMBERS_ALLOWANCE = 32, 1000
SUSPECT_EXPANSION = 100
_PIECES_AVERAGED = 4


class OverLimit(GpuvizError):
    """Nothing more is read from the file on disk that caused this."""


class Budget:
    """What may still be unpacked from one file on disk."""

    def __init__(self, name: str, size: int) -> None:
        self._name, self._size = name, size
        self._most_bytes = EXPANSION_ALLOWANCE + MOST_EXPANSION * size
        self._most_members = min(MEMBERS_ALLOWANCE + size // BYTES_PER_MEMBER, MOST_FILES)
        self._bytes = self._members = 0
        self.packed = 0  # The compressed bytes that are known to be wanted, and have yet to be unpacked.
        self._latest = deque[tuple[int, int]](maxlen=_PIECES_AVERAGED)
        self._patience_used = 0.0

    def spend(self, *, unpacked: int = 0, members: int = 0) -> None:
        self._bytes += unpacked
        self._members += members
        own = f"{self._name}: its {format_size(self._size)}"
        if self._bytes > self._most_bytes:
            raise OverLimit(f"{own} expand past the limit of {format_size(self._most_bytes)}")
        if self._members > self._most_members:
            raise OverLimit(f"{own} hold more files than the limit of {self._most_members:,}")
        if self._patience_used > 1:
            limit = format_size(min(self._most_bytes, LARGEST_FILE))
            raise OverLimit(f"{own} are on course to expand past the limit of {limit}")

    def foresee(self, consumed: int, unpacked: int, *, total: int, packed_left: int, patience: int) -> None:
        """Note that `consumed` bytes gave `unpacked`, of a stream that has given `total` and has `packed_left`.

        Unpacking as far as a limit can take minutes. So a file is refused once `patience` bytes have come at a rate
        that would take it past one. A shorter stretch of very regular data does not count against it.
        """
        self.packed -= consumed
        self._latest.append((consumed, unpacked))
        rate = sum(out for _, out in self._latest) / max(sum(taken for taken, _ in self._latest), 1)
        too_large = total + rate * packed_left > LARGEST_FILE or self._bytes + rate * self.packed > self._most_bytes
        if rate >= SUSPECT_EXPANSION and too_large:
            self._patience_used += unpacked / patience
        self.spend()
