"""Who is waiting for whom, as the recordings end."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from ...core import Rows
from ...session.collectives import in_flight
from .clocks import offsets
from .meetings import MESSAGES, Group, Meetings

_MOST_OPEN = 8  # of one rank


@dataclass(eq=False)
class Wait:
    """A meeting that has not ended well."""

    group: Group
    operation: str
    sequence: int
    calls: dict[int, Rows] = field(default_factory=dict)  # of the ranks that are in it
    absent: set[int] = field(default_factory=set)
    passed: set[int] = field(default_factory=set)  # members that have finished it
    since: int = 0
    until: int = 0  # the last moment at which a rank is known to have been in it
    length: int = 0  # on a waiting rank's own clock, so that a file that arrives late cannot stretch it
    error: str | None = None


def _blocking_calls(calls: Rows) -> list[Rows]:
    """Those that have started, or else the first in the queue; and the first that failed in each group."""
    open_calls = calls[np.flatnonzero(in_flight(calls) & (calls["error"] == 0))]
    started, failed = open_calls[open_calls["started_at"] > 0], calls[np.flatnonzero(calls["error"])]
    first_failures = failed[np.unique(failed["group"], return_index=True)[1]]
    return [*first_failures, *(started if len(started) else open_calls[:1])[:_MOST_OPEN]]


def _progress(meetings: Meetings, group: Group, rank: int) -> tuple[int, int]:
    """The last sequence numbers that it issued and that it finished in this group."""
    member = meetings.members.get(rank)
    issued, finished = (member and member.trace.notes.value("progress", group.name)) or (0, 0)
    if finished > group.sequences[-1]:  # a dump's count, which may be of sends and receives
        issued = finished = 0
    if (calls := group.calls.get(rank)) is not None:
        done = calls["sequence"][(calls["ended_at"] > 0) & (calls["error"] == 0)]
        issued, finished = max(issued, int(calls["sequence"].max())), max(finished, int(done.max(initial=0)))
    return issued, finished


def _settle_collective(meetings: Meetings, wait: Wait) -> bool:
    """Returns False if the wait is only a file that is behind: others have finished what its ranks never began."""
    group, ahead = wait.group, offsets(meetings.run)
    if (key := ("progress", group)) not in meetings.derived:
        meetings.derived[key] = {rank: _progress(meetings, group, rank) for rank in group.members}
    progress = meetings.derived[key]
    furthest = max((finished for _, finished in progress.values()), default=0)
    if not wait.error and all(progress.get(rank, (0, 0))[0] < furthest for rank in wait.calls):
        return False
    for rank, (_, finished) in progress.items():
        if finished >= wait.sequence and rank not in wait.calls:
            wait.passed.add(rank)
        elif rank not in wait.calls and (rank in meetings.members or furthest < wait.sequence):
            wait.absent.add(rank)
    # Ranks that left no file may be anywhere. They are suspects only if no recorded rank is.
    wait.absent = (wait.absent & meetings.members.keys()) or wait.absent
    if wait.error:  # one who came after the others had given up was absent
        gave_up = min(int(call["ended_at"]) - ahead[rank] for rank, call in wait.calls.items() if call["error"])
        for rank in [rank for rank, call in wait.calls.items() if call["issued_at"] - ahead[rank] > gave_up]:
            del wait.calls[rank]
            wait.absent.add(rank)
    return bool(wait.calls)


def open_waits(meetings: Meetings) -> list[Wait]:
    found: dict[tuple[Group, object], Wait] = {}
    for rank, member in meetings.members.items():
        for call in _blocking_calls(member.calls):
            group, operation = meetings.group_of(rank, call), member.label(call["operation"]) or "a collective"
            key: object
            if operation in MESSAGES:
                peer = group.peer(call)
                key = (rank, peer) if operation == "send" else (peer, rank)
            else:
                call = group.calls[rank][
                    np.searchsorted(group.calls[rank]["id"], call["id"])
                ]  # as the group numbers it
                key = int(call["sequence"])
            wait = found.setdefault((group, key), Wait(group, operation, int(call["sequence"])))
            wait.calls.setdefault(rank, call)
            wait.error = wait.error or member.label(call["error"])
    waits, ahead = [], offsets(meetings.run)
    for (_, key), wait in sorted(found.items(), key=lambda item: item[1].sequence):
        if isinstance(key, tuple):
            wait.absent = {rank for rank in key if rank is not None} - wait.calls.keys()
        elif not _settle_collective(meetings, wait):
            continue
        spans = [
            (
                int(call["started_at"] or call["issued_at"]),
                int(call["ended_at"]) or meetings.members[rank].trace.end,
                rank,
            )
            for rank, call in wait.calls.items()
        ]
        wait.since = min(start - ahead[rank] for start, _, rank in spans)
        wait.until = max(end - ahead[rank] for _, end, rank in spans)
        wait.length = max(end - start for start, end, _ in spans)
        waits.append(wait)
    return waits
