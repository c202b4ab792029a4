"""Reads the memory limits of this process's cgroups (v1 and v2) and of the machine, and the count of OOM kills."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_MOUNT, _MACHINE_KILLS = "sys/fs/cgroup", "proc/vmstat"


class Memory(NamedTuple):
    free: int  # Cached files count as free, since the kernel drops them before it kills anything.
    total: int


class _Files(NamedTuple):
    limits: tuple[str, ...]
    used: str
    reclaimable: tuple[str, ...]  # The lines of memory.stat that count cached files.
    kills: str


_VERSION_1 = _Files(
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_inactive_file", "total_active_file"),
    "memory.oom_control",
)
_VERSION_2 = _Files(("memory.max", "memory.high"), "memory.current", ("inactive_file", "active_file"), "memory.events")


def read(path: Path | str) -> bytes:
    """A file of /proc or /sys. It is empty if the file or its process is gone, or may not be read."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path costs as much as the read)
            return file.readall()
    except OSError:
        return b""


def figure(text: bytes, name: str) -> int | None:
    """The number on a line such as `oom_kill 1` or `VmRSS: 12 kB`, in bytes if it has a unit."""
    at = (b"\n" + text).find(b"\n" + name.encode() + (b"" if name.endswith(":") else b" "))
    found = re.match(rb"\s*(\d+)( kB)?", text[at + len(name) : at + len(name) + 48]) if at >= 0 else None
    return int(found[1]) * (1024 if found[2] else 1) if found else None


def _cgroups(root: Path) -> Iterator[tuple[Path, _Files]]:
    """This process's cgroup and those above it. In a container, only the top one may be there."""
    for line in read(root / "proc/self/cgroup").decode(errors="surrogateescape").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            top, own = root / _MOUNT / ("memory" if controllers else ""), Path(name.lstrip("/"))
            yield from ((top / each, _VERSION_1 if controllers else _VERSION_2) for each in (own, *own.parents))


def _limit(folder: Path, files: _Files) -> int | None:
    texts = (read(folder / name).strip() for name in files.limits)
    limits = [int(text) for text in texts if text.isdigit()]
    # In v1, this is the only sign of a limit above the cgroups that a container can see.
    inherited = figure(read(folder / "memory.stat"), "hierarchical_memory_limit") if files is _VERSION_1 else None
    return min(filter(None, [*limits, inherited]), default=None)


class Limits:
    """The limits as they are when this is made. What is free under them is read at each call."""

    def __init__(self, root: Path = Path("/")) -> None:
        self.machine = figure(read("/proc/meminfo"), "MemTotal:") or 0
        groups = list(_cgroups(root))
        limits = ((folder, files, _limit(folder, files)) for folder, files in groups)
        self._limited = [(folder, files, limit) for folder, files, limit in limits if limit and limit < self.machine]
        counters = [*(folder / files.kills for folder, files in groups), root / _MACHINE_KILLS]
        self.kill_counter = next((each for each in counters if figure(read(each), "oom_kill") is not None), None)

    def memory(self) -> Memory:
        """The least that is free under any limit, and the lowest limit."""
        every = [Memory(figure(read("/proc/meminfo"), "MemAvailable:") or 0, self.machine)]
        for folder, files, limit in self._limited:
            with contextlib.suppress(ValueError):  # The cgroup is gone.
                used, counts = int(read(folder / files.used)), read(folder / "memory.stat")
                cached = sum(figure(counts, name) or 0 for name in files.reclaimable)
                every.append(Memory(min(max(limit - used + cached, 0), limit), limit))
        return Memory(min(each.free for each in every), min(each.total for each in every))

    def kills(self) -> int | None:
        """How many processes the kernel has killed for lack of memory in this cgroup, or else on the machine."""
        return figure(read(self.kill_counter), "oom_kill") if self.kill_counter else None


def kills_in(counter: str) -> int | None:
    """The count in a file that a recording names. Only the kernel's own counters are read."""
    path = Path(counter)
    is_a_cgroups = path.is_relative_to(f"/{_MOUNT}") and path.name in (_VERSION_1.kills, _VERSION_2.kills)
    is_a_counter = (is_a_cgroups or counter == f"/{_MACHINE_KILLS}") and ".." not in path.parts and "\0" not in counter
    return figure(read(path), "oom_kill") if is_a_counter else None
