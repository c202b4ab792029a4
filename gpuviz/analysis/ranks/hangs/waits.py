"""Finds which ranks are waiting for which at the end of a recording."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gpuviz.analysis.ranks.calls.clocks import offsets
from gpuviz.analysis.ranks.calls.digests import MESSAGES
from gpuviz.analysis.ranks.calls.matching import CALL_TABLES, Group, MatchedCalls
from gpuviz.analysis.ranks.calls.replays import StuckCalls
from gpuviz.analysis.ranks.liveness import MISSED_BEATS, Liveness, has_stopped_growing, liveness
from gpuviz.session.copies import upload_lag
from gpuviz.session.file.collectives import CallRecord, Calls, Flag
from gpuviz.session.tables.versions import EVERYTHING

_MOST_OPEN = 8  # For each rank.
_NOT_AWAITED = int(Flag.CAPTURED | Flag.UNAWAITED)


@dataclass(eq=False)
class Wait:
    """A collective that has failed or not finished."""

    group: Group
    operation: str
    sequence: int
    calls: dict[int, CallRecord] = field(default_factory=dict)  # The call of each rank that has entered it.
    absent: set[int] = field(default_factory=set)
    passed: set[int] = field(default_factory=set)  # The ranks that have finished it.
    since: int = 0
    until: int = 0  # The last moment at which some rank is known to have been in it.
    length: int = 0  # Measured on a waiting rank's own clock, so that a file that lags cannot stretch it.
    error: str | None = None  # The error of the call that failed first.
    failed_at: int = 0
    unsure: set[int] = field(default_factory=set)  # Those of `absent` whose files may only be behind.

    @property
    def awaited(self) -> set[int]:
        """The absent ranks to report. If some are certainly absent, those that only may be are left out."""
        return self.absent - self.unsure or self.absent

    @property
    def timed_out(self) -> bool:
        return "time" in (self.error or "").lower()

    @property
    def connection_lost(self) -> bool:
        return self.error not in (None, "aborted") and not self.timed_out


def state_of(matched: MatchedCalls, rank: int, wait: Wait) -> Liveness:
    until = wait.until + offsets(matched.run).get(rank, 0)
    return liveness(matched.members.get(rank), wait.group, until, connection_lost=wait.connection_lost)


def _blocking_calls(calls: Calls) -> list[CallRecord]:
    """A rank's first failed call in each group, and its running calls. If none is running, its first queued call."""
    first_failures, started, queued = dict[int, int](), list[int](), list[int]()
    names = "group", "error", "started_at", "flags"
    for place, (group, error, start, flags) in enumerate(zip(*(calls[name].tolist() for name in names), strict=True)):
        if error:
            first_failures.setdefault(group, place)
        elif not flags & _NOT_AWAITED:
            (started if start else queued).append(place)
    return [calls[place] for place in (*first_failures.values(), *(started[:_MOST_OPEN] or queued[:1]))]


class _Progress(NamedTuple):
    issued: int = 0
    finished: int = 0


def _progress(matched: MatchedCalls, group: Group) -> dict[int, _Progress]:
    """The last sequence numbers that each member issued and finished in this group."""
    sequences = group.values("sequence")
    done = sequences * ((group.values("ended_at") > 0) & ~group.values("failed"))
    latest = (np.maximum.reduceat(numbers, group.starts).tolist() for numbers in (sequences, done))
    recorded = dict(zip(group.ranks, map(_Progress, *latest), strict=True))
    found = {rank: recorded.get(rank, _Progress()) for rank in group.members}
    for rank in found.keys() & matched.members.keys():
        if dumped := matched.members[rank].trace.notes.progress.get(group.name):
            issued, finished = dumped.issued_and_finished
            if finished <= group.sequences[-1]:  # Otherwise the dump must have counted sends and receives too.
                found[rank] = _Progress(max(issued, found[rank].issued), max(finished, found[rank].finished))
    return found


def _settle_collective(matched: MatchedCalls, wait: Wait) -> bool:
    """Fill in which ranks are absent and which have finished.

    Returns False if the wait is not real, because the waiting ranks' files merely lag behind the others.
    """
    group, ahead = wait.group, offsets(matched.run)
    progress = matched.cache.get((_progress, group), lambda: _progress(matched, group), reads=CALL_TABLES)
    furthest = max((finished for _, finished in progress.values()), default=0)
    if not wait.error and all(progress.get(rank, _Progress()).issued < furthest for rank in wait.calls):
        return False
    for rank, (_, finished) in progress.items():
        if finished >= wait.sequence and rank not in wait.calls:
            wait.passed.add(rank)
        elif rank not in wait.calls and (rank in matched.members or furthest < wait.sequence):
            wait.absent.add(rank)
    # Nothing is known about ranks with no file, so they are blamed only if no recorded rank is absent.
    wait.absent = (wait.absent & matched.members.keys()) or wait.absent
    if wait.error and not wait.connection_lost:  # A rank that arrived after the others had given up counts as absent.
        for rank in [rank for rank, call in wait.calls.items() if call["issued_at"] - ahead[rank] > wait.failed_at]:
            del wait.calls[rank]
            wait.absent.add(rank)
    return bool(wait.calls)


def _count_the_queued_as_absent(wait: Wait) -> None:
    """A rank that has issued the call counts as absent until its GPU starts it."""
    queued = {rank for rank, call in wait.calls.items() if not call["started_at"] and not call["error"]}
    if queued and queued != wait.calls.keys() and not wait.absent:
        wait.absent = queued


def _last_meeting(matched: MatchedCalls, group: Group) -> int:
    """The latest time at which every member is known to have been alive, since a collective that needs all ended."""
    if not group.calls:
        return 0
    ends = group.values("ended_at") * (group.values("synchronising") & ~group.values("failed"))
    ahead, latest = offsets(matched.run), np.maximum.reduceat(ends, group.starts).tolist()
    return max((end - ahead[rank] for rank, end in zip(group.ranks, latest, strict=True) if end), default=0)


def may_be_behind(matched: MatchedCalls, rank: int, wait: Wait) -> bool:
    """Whether a rank's file ends too early to show what it did about this wait, as on NFS, which holds writes back."""
    cause = state_of(matched, rank, wait).cause
    if cause not in ("silent", "dead") and not (cause in ("alive", "gil") and upload_lag(matched.members[rank].trace)):
        return False
    end = matched.members[rank].trace.end - offsets(matched.run)[rank]
    if cause != "dead":
        return end < wait.since + MISSED_BEATS
    met = matched.cache.get((_last_meeting, wait.group), lambda: _last_meeting(matched, wait.group), reads=CALL_TABLES)
    return end < met - MISSED_BEATS


def awaits_an_upload(matched: MatchedCalls, wait: Wait, patience: int) -> bool:
    """Whether it takes an absent rank's next upload to an object store, which is not overdue, to judge this wait."""
    ahead, needed = offsets(matched.run), wait.since + min(patience, wait.length)
    for rank in wait.absent & matched.members.keys():
        lag = upload_lag(trace := matched.members[rank].trace)
        is_due = lag and wait.until - lag - MISSED_BEATS <= trace.end - ahead[rank] < needed
        if is_due and not has_stopped_growing(trace):
            return True
    return False


def open_waits(matched: MatchedCalls) -> list[Wait]:
    return matched.cache.get(open_waits, lambda: _open_waits(matched), reads=EVERYTHING)


def wait_in(matched: MatchedCalls, group: Group, sequence: int) -> Wait | None:
    """The wait in this collective. There is none if every rank that issued it is still held up by an earlier call."""
    waits = (wait for wait in open_waits(matched) if wait.group is group and wait.operation not in MESSAGES)
    return next((wait for wait in waits if wait.sequence == sequence), None)


def _open_waits(matched: MatchedCalls) -> list[Wait]:
    found: dict[tuple[Group, object], Wait] = {}
    ahead, stuck = offsets(matched.run), StuckCalls(matched)
    for rank, member in matched.members.items():
        for call in _blocking_calls(stuck.among(rank, member.unsettled)):
            group, operation = matched.group_of(rank, call), member.label(call["operation"]) or "a collective"
            key: object
            if operation in MESSAGES:
                peer = group.peer(call)
                key = (rank, peer) if operation == "send" else (peer, rank)
            else:
                if group.is_renumbered:  # The group's copy of the call has the aligned sequence number.
                    call = group.calls[rank][np.searchsorted(group.calls[rank]["id"], call["id"])]
                key = int(call["sequence"])
            if (wait := found.get((group, key))) is None:
                wait = found[group, key] = Wait(group, operation, int(call["sequence"]))
            wait.calls.setdefault(rank, call)
            if call["error"] and (not wait.error or call["ended_at"] - ahead[rank] < wait.failed_at):
                wait.error, wait.failed_at = member.label(call["error"]), int(call["ended_at"]) - ahead[rank]
    waits = []
    for group, key in sorted(found, key=lambda place: found[place].sequence):
        wait = found[group, key]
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
        _count_the_queued_as_absent(wait)
        wait.unsure = {rank for rank in wait.absent if may_be_behind(matched, rank, wait)}
        waits.append(wait)
    return waits
