"""Follows the processes under this one, and measures their memory as often as its cost allows."""

from __future__ import annotations

import math
import os
import re
import time
from collections.abc import Mapping
from typing import NamedTuple

from gpuviz.cgroups import read
from gpuviz.session.tables.host_rows import ChildSample

from . import pages
from .loaders import Workers
from .pages import Resident, Shares

_SHARE = 0.0025  # Of one core.
# A short job must be measured several times too. So this much CPU time may be spent on top, most of it early on.
_ALLOWANCE_S, _SPENT_OVER_S = 0.5, 10
_SHORTEST_WAIT_S, _STALE_S = 0.4, 1
_MOST_GROUPS = 8
# The job itself is read once in this many measurements, and when its children change or its size does by this share.
_ROUNDS_PER_OWN, _CHANGED = 8, 0.1
_OUR_HELPERS = re.compile(rb"gpuviz\.(views|recording\.upload)")  # They grow with the recording, and are no leak.


class _Measured(NamedTuple):
    size: Resident
    shares: Shares


class Totals(NamedTuple):
    children: int | None
    total: int | None


def _parent_of(pid: str) -> str:
    fields = read(f"/proc/{pid}/stat").rpartition(b")")[2].split(maxsplit=2)
    return fields[1].decode() if len(fields) > 1 else ""


class Children:
    def __init__(self) -> None:
        self._parents: dict[str, str] = {}
        self._settled: set[str] = set()
        self.pids: set[str] = set()
        self._measured: dict[str, _Measured] = {}
        self._added: int | None = None  # What the children added to this process's resident memory, at that time.
        self._allowance, self._cost, self._measured_at = _ALLOWANCE_S, 0.0, -math.inf
        self._tried: set[str] = set()
        self._rounds = self._among_them = self._own_size = 0

    def look(self) -> None:
        """psutil would read every process's parent each time. This reads only those of new processes."""
        every = [name for name in os.listdir("/proc") if name.isdecimal()]  # noqa: PTH208
        known, earlier = self._parents, self.pids
        self._parents = {pid: known[pid] if pid in known else _parent_of(pid) for pid in every}
        found, layer = set[str](), {str(os.getpid())}
        while layer := {pid for pid, parent in self._parents.items() if parent in layer} - found:
            found |= layer
        # A child that is about to call exec seems to have all of its parent's memory.
        self.pids, self._settled = found, found & earlier

    @property
    def are_stale(self) -> bool:
        return bool(self._settled) and (self._settled != self._tried or time.monotonic() - self._measured_at > _STALE_S)

    @property
    def are_due(self) -> bool:
        waited = time.monotonic() - self._measured_at
        if not self._settled or waited < _SHORTEST_WAIT_S:
            return False
        if self._settled != self._tried and self._allowance > self._cost:
            return True
        are_small = all(each.size.total <= pages.LARGEST_READ_WHOLE for each in self._measured.values())
        return waited * (_SHARE + are_small * self._allowance / _SPENT_OVER_S) >= self._cost

    def measure(self, now: int, workers: Mapping[int, Workers], *, is_wanted: bool) -> list[ChildSample]:
        began, waited = time.thread_time(), time.monotonic() - self._measured_at
        has_changed, self._tried, own = self._tried != self._settled, self._settled, pages.resident("self")
        sizes = {pid: size for pid in self._tried if (size := pages.resident(pid))}
        sharers = sum(size.total > pages.LARGEST_READ_WHOLE for size in filter(None, [own, *sizes.values()]))
        measured = {pid: _Measured(size, s) for pid, size in sizes.items() if (s := pages.shares(pid, size, sharers))}
        private = sum(each.shares.private for each in measured.values())
        has_changed |= bool(own and abs(own.total - self._own_size) > _CHANGED * self._own_size)
        self._rounds = 0 if has_changed or is_wanted else self._rounds + 1
        if not self._rounds % _ROUNDS_PER_OWN:
            # The job's own share tells of the pages that only the children share, if the job is small enough to read.
            mine = pages.shares("self", own, sharers) if own and own.total <= pages.LARGEST_READ_WHOLE else None
            self._among_them = 0
            if own and mine:
                every = [mine, *(each.shares for each in measured.values())]
                ours = (own.anonymous or 0) + own.shared if mine.of_files else own.total
                self._among_them = max(sum(each.proportional - each.of_files for each in every) - ours - private, 0)
            self._own_size = own.total if own else 0
        self._measured, self._added = measured, private + self._among_them if measured else None
        rows = self._by_group(now, workers)
        self._cost, self._measured_at = time.thread_time() - began, time.monotonic()
        self._allowance = max(self._allowance - max(self._cost - (waited * _SHARE if waited < math.inf else 0), 0), 0)
        return rows

    def _by_group(self, now: int, workers: Mapping[int, Workers]) -> list[ChildSample]:
        groups: dict[tuple[int, int | None], dict[int, _Measured]] = {}
        for name, measured in self._measured.items():
            if own := workers.get(pid := int(name)):
                groups.setdefault((own.pids[0], own.owner), {})[pid] = measured
            elif not _OUR_HELPERS.search(read(f"/proc/{pid}/cmdline")):
                groups[pid, None] = {pid: measured}
        rows = []
        for (group, loader), members in groups.items():
            private = {pid: each.shares.private for pid, each in members.items()}
            anonymous = sum(each.size.anonymous or each.size.total for each in members.values())
            largest = max(private, key=private.__getitem__)
            rows.append(ChildSample(now, group, loader, len(members), largest, sum(private.values()), anonymous))
        return sorted(rows, key=lambda row: (row.loader is None, -row.private))[:_MOST_GROUPS]

    def totals(self, own: Resident) -> Totals:
        """The last measurement, plus what each heap has gained since. A newer child is taken to be like the others."""
        sizes = {pid: size for pid in self.pids if (size := pages.resident(pid))}
        measured, added = self._measured, self._added
        if not sizes:
            return Totals(0, own.total)
        if not measured or added is None:
            return Totals(None, None)
        known = [(size, measured[pid]) for pid, size in sizes.items() if pid in measured]
        gained = sum((size.anonymous or 0) - (then.size.anonymous or 0) for size, then in known)
        usual = sum(each.shares.proportional for each in measured.values()) // len(measured)
        children = sum(then.shares.proportional for _, then in known)
        children += sum(min(usual, size.total) for pid, size in sizes.items() if pid not in measured)
        added = added * children // max(usual * len(measured), 1)
        return Totals(children := max(children + gained, 0), max(own.total + max(added + gained, 0), children))
