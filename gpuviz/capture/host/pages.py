"""Reads a process's memory from /proc, at a cost that does not grow with the process.

For smaps_rollup the kernel visits every page, and the process cannot map memory meanwhile. So only a small process is
read that way. Of a large one, a fixed number of pages are looked up in pagemap.
"""

from __future__ import annotations

import os
import re
from typing import NamedTuple

import numpy as np

from gpuviz.cgroups import figure, read
from gpuviz.units import GIB

LARGEST_READ_WHOLE = 2 * GIB
SHARED_FOLDER = "/dev/shm"
_PROBES, _PAGES_PER_PROBE = 256, 16
_PAGE, _ENTRY = os.sysconf("SC_PAGE_SIZE"), 8
_IS_PRESENT, _IS_FILE, _IS_EXCLUSIVE = (np.uint64(1 << bit) for bit in (63, 61, 56))
_GOLDEN_RATIO = 0.6180339887  # It shifts each probe within its stretch, so that none keeps in time with a pattern.
_HEAP = re.compile(rb"\n(\w+)-(\w+) rw-p \w+ 00:00 0 ")


class Resident(NamedTuple):
    total: int
    anonymous: int | None
    shared: int  # In /dev/shm, or other shared memory.
    address_space: int  # Resident or not, and without the heap. It moves whenever a shared file is mapped or unmapped.


class Shares(NamedTuple):
    proportional: int
    private: int
    of_files: int = 0  # The part of `proportional` that is libraries and other files, which other jobs share too.


def resident(pid: int | str) -> Resident | None:
    """The kernel keeps these as counters. None if the process has ended."""
    status = read(f"/proc/{pid}/status")
    if not (total := figure(status, "VmRSS:")):
        return None
    shared, size, heap = (figure(status, name) or 0 for name in ("RssShmem:", "VmSize:", "VmData:"))
    return Resident(total, figure(status, "RssAnon:"), shared, size - heap)


def _counted(pid: int | str) -> Shares | None:
    if rollup := read(f"/proc/{pid}/smaps_rollup"):
        private = sum(figure(rollup, name) or 0 for name in ("Private_Clean:", "Private_Dirty:"))
        return Shares(figure(rollup, "Pss:") or 0, private, figure(rollup, "Pss_File:") or 0)
    each = read(f"/proc/{pid}/smaps")  # Linux before 4.14, and sandboxes, have only this.
    sums = (sum(map(int, re.findall(rb"\n%b: +(\d+)" % name, each))) for name in (b"Pss", b"Private_(?:Clean|Dirty)"))
    return Shares(*(1024 * size for size in sums)) if each else None


def _private_share(pid: int | str) -> float | None:
    """The share of its resident heap that no other process has, from probes that are spread over the heap."""
    spans = _HEAP.findall(b"\n" + read(f"/proc/{pid}/maps"))
    if not spans:
        return None
    starts, ends = np.array([(int(start, 16) // _PAGE, int(end, 16) // _PAGE) for start, end in spans]).T
    reached, turns = np.cumsum(ends - starts), np.arange(_PROBES)
    places = ((turns + turns * _GOLDEN_RATIO % 1) / _PROBES * reached[-1]).astype(np.int64)
    span = np.searchsorted(reached, places, "right")
    pages = (ends[span] - (reached[span] - places)).tolist()
    try:
        with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as file:  # noqa: PTH123
            found = b"".join(os.pread(file.fileno(), _PAGES_PER_PROBE * _ENTRY, page * _ENTRY) for page in pages)
    except OSError:
        return None
    entries = np.frombuffer(found, np.uint64)
    present = entries[entries & (_IS_PRESENT | _IS_FILE) == _IS_PRESENT]
    return float((present & _IS_EXCLUSIVE != 0).mean()) if len(present) else None


def shares(pid: int | str, size: Resident, sharers: int) -> Shares | None:
    """`sharers` is how many large processes the job has. A large process's shared pages are divided among them."""
    if size.total <= LARGEST_READ_WHOLE:
        return _counted(pid)
    if size.anonymous is None or (share := _private_share(pid)) is None:
        return None
    private = round(share * size.anonymous)
    return Shares(private + (size.total - private) // sharers, private)


def shared_mappings() -> dict[int, int]:
    """The address and size of each file of /dev/shm that this process has mapped, whether or not it has read it."""
    marker = f" {SHARED_FOLDER}/".encode()
    spans = (line.partition(b" ")[0].split(b"-") for line in read("/proc/self/maps").split(b"\n") if marker in line)
    return {int(start, 16): int(end, 16) - int(start, 16) for start, end in spans}


def shared_use() -> tuple[int, int] | tuple[None, None]:
    """The bytes in use in /dev/shm, and its size."""
    try:
        found = os.statvfs(SHARED_FOLDER)
    except OSError:
        return None, None
    size = found.f_blocks * found.f_frsize
    return (size - found.f_bfree * found.f_frsize, size) if size else (None, None)
