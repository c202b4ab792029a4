"""Sorts the files in a folder into jobs, and each job's files into its attempts."""

from __future__ import annotations

from typing import NamedTuple

from .trace import Trace


class Job(NamedTuple):
    traces: list[Trace]  # Those of its last attempt.
    earlier_attempts: list[list[Trace]]


def _starts(traces: list[Trace]) -> list[list[Trace]]:
    """Group together the files of processes that were started together, oldest first.

    When a rank appears a second time, something was started again. A process with no rank, such as the notebook that
    spawned the ranks, belongs to each start that it lived to see.
    """
    found: list[dict[int, Trace]] = []
    current: dict[tuple[str, int], dict[int, Trace]] = {}
    unranked: dict[str, list[Trace]] = {}
    for trace in sorted(traces, key=lambda trace: trace.start):
        key, rank = (trace.header["job"], trace.header["attempt"]), trace.own_rank
        if rank is None:
            unranked.setdefault(trace.header["family"], []).append(trace)
            continue
        if key not in current or rank in current[key]:
            current[key] = {}
            found.append(current[key])
        current[key][rank] = trace
    result, placed = [], set()
    for ranks in found:
        began = min(trace.start for trace in ranks.values())
        families = {trace.header["family"] for trace in ranks.values()} & unranked.keys()
        helpers = [t for family in families for t in unranked[family] if not t.header["descendant"] or t.end >= began]
        result.append((began, [ranks[rank] for rank in sorted(ranks)] + helpers))
        placed.update(helpers)
    left_over = ([trace for trace in members if trace not in placed] for members in unranked.values())
    result += [(members[0].start, members) for members in left_over if members]
    return [members for _, members in sorted(result, key=lambda entry: entry[0])]


def _restarts(later: list[Trace], earlier: list[Trace]) -> bool:
    """Only the launcher's own count shows a restart. Two jobs can share a folder, and even a name."""
    new, old = later[0].header, earlier[0].header
    return new["job"] == old["job"] and new["attempt"] > old["attempt"]


def jobs(traces: list[Trace]) -> list[Job]:
    """The jobs among these files, in the order in which their last attempts began."""
    found: list[Job] = []
    for start in _starts(traces):
        if restarted := next((job for job in found[::-1] if _restarts(start, job.traces)), None):
            found.remove(restarted)
        found.append(Job(start, [*restarted.earlier_attempts, restarted.traces] if restarted else []))
    return found
