"""Ranks that keep the others waiting: again and again (a straggler), or once and for long (a stall)."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...core import Rows
from ...units import counted, format_duration, format_ranks
from ..finding import Finding, at_place
from .clocks import offsets
from .lateness import MESSAGE_WAITS, NOTICEABLE, covered_by, lateness_of, merged
from .meetings import Group, Meetings
from .vitals import last_seen

FEWEST_DELAYS = 3
SMALLEST_SHARE = 0.03  # of the run's time
LOPSIDED = 3  # noise makes every rank late in turn; a straggler causes this many times what it suffers
MOST_FINDINGS = 8


class Delays(NamedTuple):
    """One rank's late arrivals in one group."""

    group: Group
    sequences: Rows
    starts: Rows
    ends: Rows


def _delays(meetings: Meetings, least: int, below: int, skipped: int) -> dict[int, list[Delays]]:
    lateness, found = lateness_of(meetings), dict[int, list[Delays]]()
    for group, late in lateness.own.items():
        arrivals, counts = lateness.arrivals[group], (late >= least) & (late < below)
        counts[:, :skipped] = False
        for row in np.flatnonzero(counts.any(axis=1)).tolist():
            ends = arrivals.times[row][counts[row]]
            delays = Delays(group, arrivals.sequences[counts[row]], ends - late[row][counts[row]], ends)
            found.setdefault(group.ranks[row], []).append(delays)
    return found


def _doing(meetings: Meetings, rank: int, starts: Rows, ends: Rows) -> tuple[str, str]:
    """The cause, and words for it. The rank fell behind at some time since it last waited or was waited for."""
    member, ahead = meetings.members[rank], offsets(meetings.run)[rank]
    notes, lengths = member.trace.notes, ends - starts
    finished = np.sort(member.calls["ended_at"]) - ahead
    since = np.append(starts[0], finished)[np.searchsorted(finished, starts, "right")]
    since = np.where(since > 0, since, starts)
    pauses = merged(notes.pauses.rows["start"] - ahead, notes.pauses.rows["time"] - ahead)
    paused = np.minimum(covered_by(ends, *pauses) - covered_by(since, *pauses), lengths).sum()
    if paused * 2 >= lengths.sum():
        advice = "call gc.freeze() after set-up, or gc.disable() and collect on all ranks at once"
        return "gc", f"{format_duration(paused)} of it was Python's garbage collector: {advice}."
    retries = notes.retries.rows
    if (count := int(retries["count"][retries["time"] - ahead >= since[0]].sum())) * 2 >= len(starts):
        advice = "it is short of memory"
        return "allocator_retries", f"Its allocator emptied the cache and retried {counted(count, 'time')}: {advice}."
    return "own_code", "The time went in its own code before that call: look at its data loading and what only it does."


def stragglers(meetings: Meetings, patience: int) -> list[Finding]:
    lateness, found = lateness_of(meetings), list[tuple[int, Finding]]()
    # A group's first meeting only shows who started first.
    for rank, delays in _delays(meetings, NOTICEABLE, patience, skipped=1).items():
        starts, ends = merged(np.concatenate([d.starts for d in delays]), np.concatenate([d.ends for d in delays]))
        if len(starts) < FEWEST_DELAYS:
            continue
        cost, worst = int((ends - starts).sum()), max(delays, key=lambda d: (d.ends - d.starts).sum())
        arrivals = lateness.arrivals[worst.group]
        span = max(int(arrivals.last.max() - arrivals.last.min()), cost)
        if cost < span * SMALLEST_SHARE:
            continue
        waited_from, waited_to = lateness.all_waits(rank, but=MESSAGE_WAITS)  # a pipeline's stages wait by design
        waits = (waited_to - waited_from)[waited_from > arrivals.last[0]]
        suffered = int(waits[(waits >= NOTICEABLE) & (waits < patience)].sum())
        cause, doing = _doing(meetings, rank, starts, ends)
        if cost < LOPSIDED * suffered and cause != "gc":
            continue
        typical, latest = int(np.median(ends - starts)), int(np.argmax(worst.ends - worst.starts))
        member, call = meetings.members[rank], worst.group.call(rank, worst.sequences[latest])
        assert call is not None
        owner, others = member.owner(call), len(worst.group.members) - 1
        place = at_place(owner)
        if not owner.outside_torch and (seen := last_seen(member, int(call["issued_at"]))) and seen.outside_torch:
            owner, place = seen, f" after {seen.place}"  # the call came from one of autograd's threads
        message = (
            f"rank {rank} came about {format_duration(typical)} late to {member.label(call['operation'])}"
            f"{place}, {len(starts):,} times. {counted(others, 'other rank')} lost {format_duration(cost)}"
            f"{' each' * (others > 1)}, {cost / span:.0%} of the time. {doing}"
        )
        details = {"group": worst.group.name, "late_ns": typical, "cost_ns": cost, "times": len(starts)}
        details["sequence"] = int(call["sequence"])
        time = int(worst.ends[latest])
        found.append((cost, Finding("straggler", message, [rank], time, cause, owner=owner, details=details)))
    return [finding for _, finding in sorted(found, key=lambda entry: -entry[0])[:MOST_FINDINGS]]


def _stall(
    meetings: Meetings, blamed: list[int], group: Group, call: Rows, span: tuple[int, int], times: int
) -> Finding:
    member, length = meetings.members[blamed[0]], span[1] - span[0]
    owner = member.owner(call)
    message = (
        f"{format_ranks(blamed)} kept {group.title} waiting for {format_duration(length)} before "
        f"{member.label(call['operation'])}{at_place(owner)}, and then the job went on."
    ) + f" That is the longest of {times:,} such waits." * (times > 1)
    details = {"group": group.name, "sequence": int(call["sequence"]), "late_ns": length, "times": times}
    return Finding("stall", message, blamed, span[1], "own_code", owner=owner, details=details)


def _stalled_messages(meetings: Meetings, patience: int) -> list[Finding]:
    lateness, ahead, found = lateness_of(meetings), offsets(meetings.run), {}
    for group in meetings.groups:
        for rank, calls in group.messages.items():
            long = (calls["started_at"] > 0) & (calls["ended_at"] - calls["started_at"] >= patience)
            for call in calls[long & (calls["error"] == 0)][-MOST_FINDINGS:]:
                span = int(call["started_at"]) - ahead[rank], int(call["ended_at"]) - ahead[rank]
                if (peer := group.peer(call)) is None or peer not in group.messages:
                    continue
                if np.diff(covered_by(np.array(span), *lateness.all_waits(peer)))[0] * 2 < span[1] - span[0]:
                    theirs = group.messages[peer]
                    answer = theirs[np.argmin(np.abs(theirs["started_at"] - ahead[peer] - span[1]))]
                    found[peer] = _stall(meetings, [peer], group, answer, span, 1)
    return list(found.values())


def stalls(meetings: Meetings, patience: int) -> list[Finding]:
    by_meeting: dict[tuple[Group, int], list[tuple[int, tuple[int, int], int]]] = {}
    lateness = lateness_of(meetings)
    for rank, delays in _delays(meetings, patience, 2**63 - 1, skipped=0).items():
        worst = max(delays, key=lambda d: (d.ends - d.starts).max())
        index, times = int(np.argmax(worst.ends - worst.starts)), len(merged(worst.starts, worst.ends)[0])
        span = int(worst.starts[index]), int(worst.ends[index])
        by_meeting.setdefault((worst.group, int(worst.sequences[index])), []).append((rank, span, times))
    for group, arrivals in lateness.arrivals.items():  # where most ranks were late, the usual time was late too
        early = arrivals.times.min(axis=0, initial=2**63 - 1)
        for column in np.flatnonzero(arrivals.usual - early >= patience)[-MOST_FINDINGS:].tolist():
            for row in np.flatnonzero(arrivals.times[:, column] - early[column] >= patience).tolist():
                span, rank = (int(early[column]), int(arrivals.times[row, column])), group.ranks[row]
                if span[1] - span[0] - np.diff(covered_by(np.array(span), *lateness.all_waits(rank)))[0] >= patience:
                    by_meeting.setdefault((group, int(arrivals.sequences[column])), []).append((rank, span, 1))
    found, told = [], list[tuple[list[int], tuple[int, int]]]()
    for (group, sequence), late in by_meeting.items():
        calls = [group.call(rank, sequence) for rank in group.ranks]
        if all(call is not None and call["ended_at"] and not call["error"] for call in calls):  # else it is a hang
            first, span, times = min(late)
            call = calls[group.ranks.index(first)]
            assert call is not None
            ranks = sorted({rank for rank, _, _ in late})
            # One absence holds up each of the rank's groups.
            if not any(ranks == same and span[0] < other[1] and other[0] < span[1] for same, other in told):
                told.append((ranks, span))
                found.append(_stall(meetings, ranks, group, call, span, times))
    return (found + _stalled_messages(meetings, patience))[:MOST_FINDINGS]
