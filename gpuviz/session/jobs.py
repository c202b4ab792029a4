"""Sorts the files in a folder into jobs, and each job's files into its attempts."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple

from gpuviz.environment import NO_NAME
from gpuviz.units import SECOND

from .copies import upload_lag
from .trace import Trace

_LAST_HEARTBEAT = 3 * SECOND  # An unfinished file may end this long before its process does.
_CLOCKS_DIFFER = 10 * SECOND


class Job(NamedTuple):
    traces: list[Trace]  # Those of its last attempt.
    earlier_attempts: list[list[Trace]]


def rendezvous(trace: Trace) -> str | None:
    """The address at which the job's ranks meet. Files of the first release do not record it."""
    return str(trace.header.get("rendezvous") or trace.notes.info.get("rendezvous") or "") or None


def attempt_of(traces: list[Trace]) -> int:
    """Each host's torchrun counts only the restarts that its own workers caused, so the highest count is taken."""
    return max(trace.header["attempt"] for trace in traces)


def _was_alive(trace: Trace, moment: int) -> bool:
    return trace.end + (0 if trace.finished else _LAST_HEARTBEAT + upload_lag(trace)) >= moment


class _Start:
    """Ranks that were started together."""

    def __init__(self, traces: list[Trace]) -> None:
        self.ranks = {trace.own_rank or 0: trace for trace in traces}
        self.first = min(traces, key=lambda trace: trace.start)
        self.end = max(trace.end for trace in traces)

    def add(self, other: _Start) -> None:
        self.ranks |= other.ranks
        self.end = max(self.end, other.end)


def _is_later_attempt(trace: Trace, ranks: dict[int | None, Trace]) -> bool:
    """Whether this is a later attempt.

    A different restart count proves nothing while other ranks still run, since hosts can differ in it.
    """
    count = trace.header["attempt"]
    return not any(t.header["attempt"] == count or _was_alive(t, trace.start - _CLOCKS_DIFFER) for t in ranks.values())


def _began_with(trace: Trace, again: Trace, before: Trace) -> bool:
    """Whether a rank was started with another rank's second process, `again`, and not with its first."""
    is_counted = trace.header["attempt"] == again.header["attempt"] > before.header["attempt"]
    is_later = trace.start > before.end if is_counted else not _was_alive(before, trace.start)
    return trace is not before and is_later and (is_counted or _was_alive(trace, again.start))


def _as_launched(ranked: list[Trace]) -> list[_Start]:
    """Group the ranks that report the same job. A rank that appears twice shows a new start."""
    found: list[dict[int | None, Trace]] = []
    current: dict[Hashable, dict[int | None, Trace]] = {}
    for trace in sorted(ranked, key=lambda trace: trace.start):
        key = trace.header["job"], trace.header.get("world_size"), rendezvous(trace)
        ranks = current.get(key, {})
        if (before := ranks.get(trace.own_rank)) or _is_later_attempt(trace, ranks):
            # A rank that left no file the first time may have been taken for one of that start.
            early = [rank for rank, other in ranks.items() if before and _began_with(other, trace, before)]
            current[key] = {rank: ranks.pop(rank) for rank in early}
            found.append(current[key])
        current[key][trace.own_rank] = trace
    return [_Start(list(ranks.values())) for ranks in found]


def _port(trace: Trace) -> str | None:
    """Hosts may know the store's host by different names, but not its port."""
    return port if (port := (rendezvous(trace) or "").rpartition(":")[2]).isdecimal() else None


def _complete_each_other(earlier: _Start, later: _Start) -> bool:
    return earlier.ranks.keys().isdisjoint(later.ranks) and len({_port(earlier.first), _port(later.first)} - {None}) < 2


def _joined(starts: list[_Start], shared: Callable[[Trace], Hashable]) -> list[_Start]:
    """Join the parts of a job that share this key, hold different ranks, and ran at the same time."""
    found: list[_Start] = []
    alike: dict[Hashable, list[_Start]] = {}
    for start in sorted(starts, key=lambda start: start.first.start):
        others = [] if (key := shared(start.first)) is None else alike.setdefault(key, [])
        others[:] = [other for other in others if start.first.start <= other.end + _CLOCKS_DIFFER]
        if rest := next((other for other in reversed(others) if _complete_each_other(other, start)), None):
            rest.add(start)
        else:
            found.append(start)
            others.append(start)
    return found


def _name_and_size(trace: Trace) -> Hashable:
    return (trace.header["job"], size) if (size := trace.world_size) > 1 else None


def _starts(traces: list[Trace]) -> list[list[Trace]]:
    """Group together the files of processes that were started together, oldest first.

    A process with no rank, such as the notebook that spawned the ranks, belongs to each start that it lived to see.
    """
    starts = _as_launched([trace for trace in traces if trace.own_rank is not None])
    starts = _joined(_joined(starts, rendezvous), _name_and_size)
    unranked: dict[str, list[Trace]] = {}
    for trace in sorted(traces, key=lambda trace: trace.start):
        if trace.own_rank is None:
            unranked.setdefault(trace.header["family"], []).append(trace)
    result, placed = [], set()
    for start in starts:
        began, ranks = start.first.start, start.ranks
        families = {trace.header["family"] for trace in ranks.values()} & unranked.keys()
        helpers = [t for family in families for t in unranked[family] if not t.header["descendant"] or t.end >= began]
        result.append((began, [ranks[rank] for rank in sorted(ranks)] + helpers))
        placed.update(helpers)
    left_over = ([trace for trace in members if trace not in placed] for members in unranked.values())
    result += [(members[0].start, members) for members in left_over if members]
    return [members for _, members in sorted(result, key=lambda entry: entry[0])]


class _Attempt:
    """What shows whether one start is a restart of another."""

    def __init__(self, traces: list[Trace]) -> None:
        self.name, self.highest_count = traces[0].header["job"], attempt_of(traces)
        self.counts = {trace.own_rank: trace.header["attempt"] for trace in traces}
        self.succeeded = all(trace.notes.info.get("succeeded") for trace in traces)
        headers = [trace.header for trace in traces if trace.own_rank is not None and trace.header.get("agent")]
        self.agents = {header["agent"] for header in headers}
        self.programs = {header.get("program") for header in headers}
        self.processes = {(header["host"], header["pid"]) for header in headers}

    def restarts(self, earlier: _Attempt) -> bool:
        """Only the launcher shows a restart. Two jobs can share a folder, and even a name."""
        return self.name == earlier.name and (self._is_counted(earlier) or self._is_by_the_same_torchrun(earlier))

    def _is_counted(self, earlier: _Attempt) -> bool:
        if not self.highest_count:
            return False
        # Where the job has no name, only its torchrun tells it from another job that has none.
        if self.name == NO_NAME and self.agents and earlier.agents and self.agents.isdisjoint(earlier.agents):
            return False
        return any(count > earlier.counts.get(rank, earlier.highest_count) for rank, count in self.counts.items())

    def _is_by_the_same_torchrun(self, earlier: _Attempt) -> bool:
        """torchrun does not count a restart that admits another host."""
        return (
            not earlier.succeeded
            and not self.agents.isdisjoint(earlier.agents)
            and self.programs == earlier.programs
            and self.processes.isdisjoint(earlier.processes)
        )


def jobs(traces: list[Trace]) -> list[Job]:
    """The jobs among these files, in the order in which their last attempts began."""
    found: dict[_Attempt, Job] = {}
    for start in _starts(traces):
        attempt, earlier_attempts = _Attempt(start), []
        if earlier := next(filter(attempt.restarts, reversed(found)), None):
            restarted = found.pop(earlier)
            earlier_attempts = [*restarted.earlier_attempts, restarted.traces]
        found[attempt] = Job(start, earlier_attempts)
    return list(found.values())
