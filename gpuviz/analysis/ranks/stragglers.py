"""Finds ranks that keep the others waiting: repeatedly (a straggler), or once and for long (a stall)."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuviz.analysis.finding import Details, Finding, at_place
from gpuviz.core import Rows
from gpuviz.units import counted, format_duration, format_ranks

from .clocks import offsets
from .lateness import MESSAGE_WAITS, NOTICEABLE, covered_by, lateness_of, merged
from .liveness import last_seen
from .matching import Group, MatchedCalls

FEWEST_DELAYS = 3
SMALLEST_SHARE = 0.03  # Of the run's time.
# Noise makes every rank late in turn. A straggler causes at least this many times as much waiting as it does itself.
LOPSIDED = 3
MOST_FINDINGS = 8


class Delays(NamedTuple):
    """One rank's late arrivals in one group."""

    group: Group
    sequences: Rows
    starts: Rows
    ends: Rows


def _delays(matched: MatchedCalls, least: int, below: int, skipped: int) -> dict[int, list[Delays]]:
    lateness, found = lateness_of(matched), dict[int, list[Delays]]()
    for group, late in lateness.own.items():
        arrivals, counts = lateness.arrivals[group], (late >= least) & (late < below)
        counts[:, :skipped] = False
        for row in np.flatnonzero(counts.any(axis=1)).tolist():
            ends = arrivals.times[row][counts[row]]
            delays = Delays(group, arrivals.sequences[counts[row]], ends - late[row][counts[row]], ends)
            found.setdefault(group.ranks[row], []).append(delays)
    return found


def _why_late(matched: MatchedCalls, rank: int, starts: Rows, ends: Rows) -> tuple[str, str]:
    """The cause of a rank's delays, and a sentence about it. Each delay began after the rank's previous collective."""
    member, ahead = matched.members[rank], offsets(matched.run)[rank]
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
    if (count := int(retries["retries"][retries["time"] - ahead >= since[0]].sum())) * 2 >= len(starts):
        advice = "it is short of memory"
        return "allocator_retries", f"Its allocator emptied the cache and retried {counted(count, 'time')}: {advice}."
    return "own_code", "The time went in its own code before that call: look at its data loading and what only it does."


def stragglers(matched: MatchedCalls, patience: int) -> list[Finding]:
    lateness, found = lateness_of(matched), list[tuple[int, Finding]]()
    # A group's first collective is skipped, since it shows only which process started first.
    for rank, delays in _delays(matched, NOTICEABLE, patience, skipped=1).items():
        starts, ends = merged(np.concatenate([d.starts for d in delays]), np.concatenate([d.ends for d in delays]))
        if len(starts) < FEWEST_DELAYS:
            continue
        cost, worst = int((ends - starts).sum()), max(delays, key=lambda d: (d.ends - d.starts).sum())
        arrivals = lateness.arrivals[worst.group]
        span = max(int(arrivals.last.max() - arrivals.last.min()), cost)
        if cost < span * SMALLEST_SHARE:
            continue
        waited_from, waited_to = lateness.all_waits(rank, but=MESSAGE_WAITS)  # Pipeline stages wait by design.
        waits = (waited_to - waited_from)[waited_from > arrivals.last[0]]
        suffered = int(waits[(waits >= NOTICEABLE) & (waits < patience)].sum())
        cause, doing = _why_late(matched, rank, starts, ends)
        if cost < LOPSIDED * suffered and cause != "gc":
            continue
        typical, latest = int(np.median(ends - starts)), int(np.argmax(worst.ends - worst.starts))
        member, call = matched.members[rank], worst.group.call(rank, worst.sequences[latest])
        assert call is not None
        owner, others = member.owner(call), len(worst.group.members) - 1
        place = at_place(owner)
        if not owner.outside_torch and (seen := last_seen(member, int(call["issued_at"]))) and seen.outside_torch:
            owner, place = seen, f" after {seen.place}"  # The call came from an autograd thread.
        message = (
            f"rank {rank} came about {format_duration(typical)} late to {member.label(call['operation'])}"
            f"{place}, {len(starts):,} times. {counted(others, 'other rank')} lost {format_duration(cost)}"
            f"{' each' if others > 1 else ''}, {cost / span:.0%} of the time. {doing}"
        )
        details = Details(group=worst.group.name, late_ns=typical, cost_ns=cost, times=len(starts))
        details["sequence"] = int(call["sequence"])
        time = int(worst.ends[latest])
        found.append((cost, Finding("straggler", message, [rank], time, cause, owner=owner, details=details)))
    return [finding for _, finding in sorted(found, key=lambda entry: -entry[0])[:MOST_FINDINGS]]


def _stall(
    matched: MatchedCalls, blamed: list[int], group: Group, call: Rows, span: tuple[int, int], times: int
) -> Finding:
    member, length = matched.members[blamed[0]], span[1] - span[0]
    owner = member.owner(call)
    message = (
        f"{format_ranks(blamed)} kept {group.title} waiting for {format_duration(length)} before "
        f"{member.label(call['operation'])}{at_place(owner)}, and then the job went on."
    )
    if times > 1:
        message += f" That is the longest of {times:,} such waits."
    details = Details(group=group.name, sequence=int(call["sequence"]), late_ns=length, times=times)
    return Finding("stall", message, blamed, span[1], "own_code", owner=owner, details=details)


def _stalled_messages(matched: MatchedCalls, patience: int) -> list[Finding]:
    lateness, ahead, found = lateness_of(matched), offsets(matched.run), {}
    for group in matched.groups:
        for rank, calls in group.messages.items():
            long = (calls["started_at"] > 0) & (calls["ended_at"] - calls["started_at"] >= patience)
            for call in calls[long & (calls["error"] == 0)][-MOST_FINDINGS:]:
                span = int(call["started_at"]) - ahead[rank], int(call["ended_at"]) - ahead[rank]
                if (peer := group.peer(call)) is None or peer not in group.messages:
                    continue
                if np.diff(covered_by(np.array(span), *lateness.all_waits(peer)))[0] * 2 < span[1] - span[0]:
                    theirs = group.messages[peer]
                    answer = theirs[np.argmin(np.abs(theirs["started_at"] - ahead[peer] - span[1]))]
                    found[peer] = _stall(matched, [peer], group, answer, span, 1)
    return list(found.values())


def stalls(matched: MatchedCalls, patience: int) -> list[Finding]:
    by_collective: dict[tuple[Group, int], list[tuple[int, tuple[int, int], int]]] = {}
    lateness = lateness_of(matched)
    for rank, delays in _delays(matched, patience, 2**63 - 1, skipped=0).items():
        worst = max(delays, key=lambda d: (d.ends - d.starts).max())
        index, times = int(np.argmax(worst.ends - worst.starts)), len(merged(worst.starts, worst.ends)[0])
        span = int(worst.starts[index]), int(worst.ends[index])
        by_collective.setdefault((worst.group, int(worst.sequences[index])), []).append((rank, span, times))
    # If most ranks were late then so was the median, so compare with the earliest rank as well.
    for group, arrivals in lateness.arrivals.items():
        early = arrivals.times.min(axis=0, initial=2**63 - 1)
        for column in np.flatnonzero(arrivals.usual - early >= patience)[-MOST_FINDINGS:].tolist():
            for row in np.flatnonzero(arrivals.times[:, column] - early[column] >= patience).tolist():
                span, rank = (int(early[column]), int(arrivals.times[row, column])), group.ranks[row]
                if span[1] - span[0] - np.diff(covered_by(np.array(span), *lateness.all_waits(rank)))[0] >= patience:
                    by_collective.setdefault((group, int(arrivals.sequences[column])), []).append((rank, span, 1))
    found, told = [], list[tuple[list[int], tuple[int, int]]]()
    for (group, sequence), late in by_collective.items():
        calls = [group.call(rank, sequence) for rank in group.ranks]
        if all(
            call is not None and call["ended_at"] and not call["error"] for call in calls
        ):  # Otherwise it is a hang.
            first, span, times = min(late)
            call = calls[group.ranks.index(first)]
            assert call is not None
            ranks = sorted({rank for rank, _, _ in late})
            # One late rank holds up all of its groups at once, which is reported as one stall.
            if not any(ranks == same and span[0] < other[1] and other[0] < span[1] for same, other in told):
                told.append((ranks, span))
                found.append(_stall(matched, ranks, group, call, span, times))
    return (found + _stalled_messages(matched, patience))[:MOST_FINDINGS]
