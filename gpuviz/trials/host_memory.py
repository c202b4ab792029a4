"""How much of the host's memory a trial may take, within what the machine and this process's cgroups have free."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

_LEFT_OF_TOTAL = 0.05  # A trial is stopped when less than this share of the memory is free.
_LEFT_BY_SPILLING = 0.2  # Of what was free at first. Pinned pages cannot be swapped out or reclaimed.


class Memory(NamedTuple):
    free: int
    total: int


class _Files(NamedTuple):
    limits: tuple[str, ...]
    used: str
    reclaimable: tuple[str, ...]  # The lines of memory.stat that count cached files.


_VERSION_1 = _Files(("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_inactive_file", "total_active_file"))
_VERSION_2 = _Files(("memory.max", "memory.high"), "memory.current", ("inactive_file", "active_file"))


def _cgroups(root: Path) -> Iterator[tuple[Path, _Files]]:
    """This process's cgroup and those above it. In a container, only the top one may be there."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                top, own = root / "sys/fs/cgroup" / ("memory" if controllers else ""), Path(name.lstrip("/"))
                yield from ((top / each, _VERSION_1 if controllers else _VERSION_2) for each in (own, *own.parents))


def _in_cgroup(folder: Path, files: _Files) -> Memory | None:
    with contextlib.suppress(OSError, ValueError):  # It has no files, or no limit.
        texts = [(folder / name).read_text().strip() for name in files.limits if (folder / name).exists()]
        limit, used = min(int(text) for text in texts if text != "max"), int((folder / files.used).read_text())
        with contextlib.suppress(OSError):
            counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            used -= sum(int(counts.get(name, 0)) for name in files.reclaimable)
        return Memory(max(limit - used, 0), limit)
    return None


def memory(root: Path = Path("/")) -> Memory:
    machine = psutil.virtual_memory()
    every = [Memory(machine.available, machine.total), *filter(None, (_in_cgroup(*each) for each in _cgroups(root)))]
    return Memory(min(each.free for each in every), min(each.total for each in every))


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
