"""Finds which ranks are waiting for which at the end of a recording."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from gpuviz.core import Rows
from gpuviz.session.collectives import in_flight

from .clocks import offsets
from .matching import MESSAGES, Group, MatchedCalls

_MOST_OPEN = 8  # For each rank.


@dataclass(eq=False)
class Wait:
    """A collective that has failed or not finished."""

    group: Group
    operation: str
    sequence: int
    calls: dict[int, Rows] = field(default_factory=dict)  # The call of each rank that has entered it.
    absent: set[int] = field(default_factory=set)
    passed: set[int] = field(default_factory=set)  # The ranks that have finished it.
    since: int = 0
    until: int = 0  # The last moment at which some rank is known to have been in it.
    length: int = 0  # Measured on a waiting rank's own clock, so that a file that lags cannot stretch it.
    error: str | None = None


def _blocking_calls(calls: Rows) -> list[Rows]:
    """A rank's first failed call in each group, and its running calls. If none is running, its first queued call."""
    open_calls = calls[np.flatnonzero(in_flight(calls) & (calls["error"] == 0))]
    started, failed = open_calls[open_calls["started_at"] > 0], calls[np.flatnonzero(calls["error"])]
    first_failures = failed[np.unique(failed["group"], return_index=True)[1]]
    return [*first_failures, *(started if len(started) else open_calls[:1])[:_MOST_OPEN]]


def _progress(matched: MatchedCalls, group: Group, rank: int) -> tuple[int, int]:
    """The last sequence numbers that a rank issued and finished in this group."""
    member = matched.members.get(rank)
    dumped = member.trace.notes.progress.get(group.name) if member else None
    issued, finished = dumped.issued_and_finished if dumped else (0, 0)
    if finished > group.sequences[-1]:  # The dump must have counted sends and receives too.
        issued = finished = 0
    if (calls := group.calls.get(rank)) is not None:
        done = calls["sequence"][(calls["ended_at"] > 0) & (calls["error"] == 0)]
        issued, finished = max(issued, int(calls["sequence"].max())), max(finished, int(done.max(initial=0)))
    return issued, finished


def _settle_collective(matched: MatchedCalls, wait: Wait) -> bool:
    """Fill in which ranks are absent and which have finished.

    Returns False if the wait is not real, because the waiting ranks' files merely lag behind the others.
    """
    group, ahead = wait.group, offsets(matched.run)
    progress = matched.cache.get(
        (_progress, group), lambda: {rank: _progress(matched, group, rank) for rank in group.members}
    )
    furthest = max((finished for _, finished in progress.values()), default=0)
    if not wait.error and all(progress.get(rank, (0, 0))[0] < furthest for rank in wait.calls):
        return False
    for rank, (_, finished) in progress.items():
        if finished >= wait.sequence and rank not in wait.calls:
            wait.passed.add(rank)
        elif rank not in wait.calls and (rank in matched.members or furthest < wait.sequence):
            wait.absent.add(rank)
    # Nothing is known about ranks with no file, so they are blamed only if no recorded rank is absent.
    wait.absent = (wait.absent & matched.members.keys()) or wait.absent
    if wait.error:  # A rank that arrived after the others had timed out counts as absent.
        gave_up = min(int(call["ended_at"]) - ahead[rank] for rank, call in wait.calls.items() if call["error"])
        for rank in [rank for rank, call in wait.calls.items() if call["issued_at"] - ahead[rank] > gave_up]:
            del wait.calls[rank]
            wait.absent.add(rank)
    return bool(wait.calls)


def open_waits(matched: MatchedCalls) -> list[Wait]:
    found: dict[tuple[Group, object], Wait] = {}
    for rank, member in matched.members.items():
        for call in _blocking_calls(member.calls):
            group, operation = matched.group_of(rank, call), member.label(call["operation"]) or "a collective"
            key: object
            if operation in MESSAGES:
                peer = group.peer(call)
                key = (rank, peer) if operation == "send" else (peer, rank)
            else:
                # The group's copy of the call has the aligned sequence number.
                call = group.calls[rank][np.searchsorted(group.calls[rank]["id"], call["id"])]
                key = int(call["sequence"])
            wait = found.setdefault((group, key), Wait(group, operation, int(call["sequence"])))
            wait.calls.setdefault(rank, call)
            wait.error = wait.error or member.label(call["error"])
    waits, ahead = [], offsets(matched.run)
    for (_, key), wait in sorted(found.items(), key=lambda item: item[1].sequence):
        if isinstance(key, tuple):
            wait.absent = {rank for rank in key if rank is not None} - wait.calls.keys()
        elif not _settle_collective(matched, wait):
            continue
        spans = [
            (
                int(call["started_at"] or call["issued_at"]),
                int(call["ended_at"]) or matched.members[rank].trace.end,
                rank,
            )
            for rank, call in wait.calls.items()
        ]
        wait.since = min(start - ahead[rank] for start, _, rank in spans)
        wait.until = max(end - ahead[rank] for _, end, rank in spans)
        wait.length = max(end - start for start, end, _ in spans)
        waits.append(wait)
    return waits
