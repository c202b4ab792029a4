"""How much of the host's memory a trial may take, within what the machine and this process's cgroups have free."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

from gpuviz.cgroups import Limits, Memory

_LEFT_OF_TOTAL = 0.05  # A trial is stopped when less than this share of the memory is free.
_LEFT_BY_SPILLING = 0.2  # Of what was free at first. Pinned pages cannot be swapped out or reclaimed.


def memory(root: Path = Path("/")) -> Memory:
    return Limits(root).memory()


class HostShare:
    """Make it as the trial begins."""

    def __init__(self) -> None:
        self._free_at_first, total = memory()
        self._least_free = min(total * _LEFT_OF_TOTAL, self._free_at_first / 2)

    @property
    def is_used_up(self) -> bool:
        return memory().free < self._least_free

    def limit(self, taken: int, ranks: int) -> int:
        """The most that one of `ranks` may hold, if it holds `taken` now. It falls as anything else takes memory."""
        left = max(self._free_at_first * _LEFT_BY_SPILLING, self._least_free * 1.25)
        return max(int(min((self._free_at_first - left) / ranks, taken + (memory().free - left) / ranks)), 0)


@contextlib.contextmanager
def limited() -> Iterator[None]:
    """Inside this, an allocation that would take this process past its share fails, before any page is touched."""
    process = psutil.Process()
    earlier, (soft, hard) = set(process.children(recursive=True)), process.rlimit(psutil.RLIMIT_DATA)
    share = process.memory_info().data + HostShare().limit(0, 1)
    process.rlimit(psutil.RLIMIT_DATA, (share if soft == psutil.RLIM_INFINITY else min(share, soft), hard))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_DATA, (soft, hard))
        for child in set(process.children(recursive=True)) - earlier:  # A loader may keep its workers.
            with contextlib.suppress(psutil.Error):
                child.rlimit(psutil.RLIMIT_DATA, (soft, hard))


def was_refused(error: BaseException) -> bool:
    """torch's CPU allocator raises a plain RuntimeError."""
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error))
