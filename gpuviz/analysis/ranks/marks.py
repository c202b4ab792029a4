"""Marks the lanes with what the findings say: which ranks are to blame, and whom each of the others waits for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gpuviz.analysis.finding import Finding
from gpuviz.session.file.collectives import CallRecord
from gpuviz.units import SECOND, format_duration, format_ranks, format_size

from .calls.clocks import offsets
from .calls.matching import Group, MatchedCalls
from .hangs.findings import DEFAULT_HANG_AFTER
from .hangs.mismatches import size_of
from .hangs.waits import Wait, open_waits
from .stragglers.findings import straggler_sets

# The first two are for ranks that a finding blames. An absent rank has not started a call that others are in.
GUILTY, GUILTY_ABSENT, HELD_UP_ABSENT, WAITING, FAILED = range(5)
_GUILTY_CALLS = {"mismatch": "mismatched", "extra_call": "extra", "deadlock": "out-of-order"}
_MOST_LISTED = 3


class Mark(NamedTuple):
    rank: int
    group: Group
    start: int  # On the run's clock.
    end: int
    kind: int
    text: str

    @property
    def is_guilty(self) -> bool:
        return self.kind in (GUILTY, GUILTY_ABSENT)


def _described(matched: MatchedCalls, rank: int, call: CallRecord) -> str:
    operation, size = matched.members[rank].label(call["operation"]) or "collective", size_of(call)
    return f"{operation} {format_size(size)}" if size else operation


def hang_marks(matched: MatchedCalls, findings: Sequence[Finding]) -> list[Mark]:
    """A wait is marked only once it is a finding, since a running job is nearly always waiting for some rank."""
    if not (hangs := [finding for finding in findings if finding.kind == "hang"]):
        return []
    causes = {rank: finding.cause or "" for finding in hangs for rank in finding.ranks}
    waits, ahead, marks = open_waits(matched), offsets(matched.run), list[Mark]()
    now = max((wait.until for wait in waits), default=0)

    def awaited(wait: Wait) -> str:
        ranks = causes.keys() & wait.calls.keys() - wait.absent or wait.awaited
        return format_ranks(ranks, _MOST_LISTED) if ranks else ""

    whom = {wait: awaited(wait) for wait in waits}
    held_by = {rank: whom[wait] for wait in waits[::-1] for rank in wait.calls.keys() - wait.absent}
    for wait in waits:
        end = wait.until if wait.error else now
        for rank in wait.awaited & matched.members.keys():
            if rank in causes:
                marks.append(Mark(rank, wait.group, wait.since, end, GUILTY_ABSENT, f"absent from {wait.operation}"))
            elif rank in held_by:
                text = f"held up by {held_by[rank]}" if held_by[rank] else "held up in another call"
                marks.append(Mark(rank, wait.group, wait.since, end, HELD_UP_ABSENT, text))
        for rank in wait.calls.keys() - wait.absent:
            call = wait.calls[rank]
            start, what = int(call["started_at"] or call["issued_at"]) - ahead[rank], _described(matched, rank, call)
            if rank in causes:
                kind, text = GUILTY, f"{_GUILTY_CALLS.get(causes[rank], 'stuck in')} {what}"
            elif call["error"]:
                kind, text = FAILED, f"{what} failed" + (f" · waited for {whom[wait]}" if whom[wait] else "")
            else:
                kind, text = WAITING, what + (f" · waits for {whom[wait]}" if whom[wait] else "")
            ended = int(call["ended_at"]) - ahead[rank] if call["ended_at"] else now
            marks.append(Mark(rank, wait.group, start, ended, kind, text))
    return marks


def _of_one_call(matched: MatchedCalls, finding: Finding, rank: int) -> Iterator[Mark]:
    """The call that a mismatch is about, or the longest wait of a stall."""
    for group in matched.groups_of(rank):
        if group.name != finding.details["group"]:
            continue
        if finding.kind == "stall":
            late = finding.details["late_ns"]
            yield Mark(rank, group, finding.time - late, finding.time, GUILTY, f"{format_duration(late)} late")
        elif (call := group.call(rank, finding.details["sequence"])) is not None and call["ended_at"]:
            start, end = (int(call[name]) - offsets(matched.run)[rank] for name in ("issued_at", "ended_at"))
            yield Mark(rank, group, start, end, GUILTY, f"mismatched {_described(matched, rank, call)}")


def delay_marks(
    matched: MatchedCalls, findings: Sequence[Finding], ranks: set[int], span: tuple[int, int], most: int
) -> list[Mark]:
    """Marks for those of `ranks` that were late or made a wrong call: for each, the `most` longest in the span."""
    marks = [
        mark
        for finding in findings
        if finding.kind in ("stall", "mismatch")
        for rank in ranks.intersection(finding.ranks)
        for mark in _of_one_call(matched, finding, rank)
    ]
    slow, (start, end) = {rank for each in findings if each.kind == "straggler" for rank in each.ranks} & ranks, span
    for found in straggler_sets(matched, DEFAULT_HANG_AFTER * SECOND) if slow else ():
        for late in (late for late in found.ranks if late.rank in slow):
            delays = late.delays
            delays = delays[(late.charges > 0) & (delays["end"] >= start) & (delays["end"] - delays["late"] <= end)]
            longest = delays[np.sort(np.argsort(-delays["late"], kind="stable")[:most])]
            marks += [
                Mark(late.rank, matched.groups[group], at - length, at, GUILTY, f"{format_duration(length)} late")
                for group, at, length in longest[["group", "end", "late"]].tolist()
            ]
    return marks
