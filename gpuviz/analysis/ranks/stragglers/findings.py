"""Finds ranks that keep the others waiting: repeatedly (a straggler), or once and for long (a stall)."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuviz.analysis import progress
from gpuviz.analysis.finding import Details, Finding, at_place
from gpuviz.analysis.intervals import Intervals, covered_by, merged
from gpuviz.analysis.ranks.calls.clocks import offsets
from gpuviz.analysis.ranks.calls.matching import CALL_TABLES, UNTIL_THE_NEXT_CALL, Group, MatchedCalls
from gpuviz.analysis.ranks.hosts import hosts_of, shared_hosts
from gpuviz.analysis.ranks.liveness import last_seen
from gpuviz.core.array_types import Durations, Mask, Times
from gpuviz.session.file.collectives import CallRecord
from gpuviz.units import format_duration, format_ranks

from .causes import Cause, advice, why_late
from .charges import MOST_FINDINGS, DelayRecord, LateRank, charged, delays_of, late_ranks, late_together
from .lateness import lateness_of
from .outliers import FEWEST_DELAYS, NOTICEABLE, beyond_chance, suspects, tally

SMALLEST_SHARE = 0.03  # Of the run's time.
_MOST_NOTES = 12
_NEARLY_ALL = 0.9  # Of the times that a rank was late.


class Stragglers(NamedTuple):
    """Ranks that are late together, or for the same reason, with the most costly first."""

    ranks: list[LateRank]
    causes: list[Cause]
    charges: Durations  # For each of their delays, in the order of `ranks`. No other set is charged for the same wait.


def _standing_out(matched: MatchedCalls, patience: int) -> set[int]:
    """The ranks that are late far more often, or by far more, than their peers."""
    lateness, alike = lateness_of(matched), dict[tuple[int, int], list[Group]]()
    for group in lateness.own:  # Small groups tell little about noise, so those of one size and use are pooled.
        alike.setdefault((len(group.ranks), len(group.sequences).bit_length()), []).append(group)
    found = set()
    for groups in alike.values():
        starts = [lateness.own[group] for group in groups]
        tallies = [tally(own.late * (own.late < patience)) for own in starts]
        suspected = [suspects(counts, own.yardsticks) for counts, own in zip(tallies, starts, strict=True)]
        found.update(np.concatenate([group.ranks for group in groups])[beyond_chance(tallies, suspected)].tolist())
    return found


def _worst_group(matched: MatchedCalls, late: LateRank) -> Group:
    return matched.groups[int(np.bincount(late.delays["group"], late.charges).argmax())]


def _time_span(matched: MatchedCalls, late: LateRank) -> Times:
    """The first and the last use of the group that a rank delayed most."""
    last = lateness_of(matched).arrivals[_worst_group(matched, late)].last
    return np.array([last.min(), last.max()])


def _stalled(matched: MatchedCalls, patience: int) -> Intervals:
    """The intervals in which some group was stalled."""
    starts, ends = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
    for arrivals in lateness_of(matched).arrivals.values():
        long = arrivals.longest_wait >= patience
        starts.append(arrivals.first[long])
        ends.append(arrivals.last[long])
    return merged(np.concatenate(starts), np.concatenate(ends))


def _find_stragglers(matched: MatchedCalls, patience: int) -> list[Stragglers]:
    unusual = _standing_out(matched, patience)
    # Garbage collection is worth reporting even if it makes every rank late in turn.
    wanted = unusual | {rank for rank, member in matched.members.items() if len(member.trace.notes.pauses)}
    chosen = {}
    for group, starts in lateness_of(matched).own.items():
        if any(rows := [rank in wanted for rank in group.ranks]):
            chosen[group] = starts, (starts.late >= NOTICEABLE) & (starts.late < patience) & np.array(rows)[:, None]
    often = [late for late in late_ranks(matched, chosen) if late.times >= FEWEST_DELAYS]
    causes = {late.rank: why_late(matched, late) for late in often}

    stalled = _stalled(matched, patience) if often else ()

    def is_costly(ranks: list[LateRank]) -> bool:
        """Rare long waits, as for checkpoints, neither make a straggler nor hide one."""
        charges, span = np.sort(charged(delays_of(ranks))), _time_span(matched, ranks[0])
        recurring = np.minimum(charges, charges[-FEWEST_DELAYS]).sum()
        return bool(recurring >= SMALLEST_SHARE * np.ptp(span - covered_by(span, *stalled)))

    collecting = [late for late in often if causes[late.rank].name == "gc"]
    sets = [collecting] if collecting and is_costly(collecting) else []
    for cause in ("allocator_retries", "own_code"):
        slow = [late for late in often if late.rank in unusual and causes[late.rank].name == cause]
        sets += late_together([late for late in slow if is_costly([late])])
    if not sets:
        return []
    ends = np.cumsum([sum(len(late.delays) for late in ranks) for ranks in sets])
    charges = np.split(charged(delays_of(late for ranks in sets for late in ranks)), ends[:-1])
    found = [
        Stragglers(ranks, [causes[late.rank] for late in ranks], own) for ranks, own in zip(sets, charges, strict=True)
    ]
    return sorted(found, key=lambda stragglers: -stragglers.charges.sum())


def straggler_sets(matched: MatchedCalls, patience: int) -> list[Stragglers]:
    return matched.cache.get(
        Stragglers,
        lambda: _find_stragglers(matched, patience),
        reads=CALL_TABLES,
        given=patience,
        lag=UNTIL_THE_NEXT_CALL,
    )


def _typical(late: LateRank) -> int:
    return int(np.median(late.occasions))


def _call_of(matched: MatchedCalls, late: LateRank, place: int) -> tuple[Group, CallRecord, DelayRecord]:
    """The group and the call of one of a rank's delays, with that delay."""
    delay = late.delays[place]
    group = matched.groups[int(delay["group"])]
    call = group.call(late.rank, delay["sequence"])
    assert call is not None
    return group, call, delay


def _usual_calls(matched: MatchedCalls, late: LateRank) -> tuple[Mask, bool]:
    """A mask of a rank's delays at the line that it is usually late to, and whether nearly all are at that operation.

    One long delay, as at start-up, counts no more than a usual one.
    """
    group = _worst_group(matched, late)
    places = np.flatnonzero(late.delays["group"] == matched.groups.index(group))
    calls = group.calls[late.rank]
    order = np.argsort(calls["sequence"], kind="stable")
    calls = calls[order[np.searchsorted(calls["sequence"], late.delays["sequence"][places], sorter=order)]]
    charges = np.minimum(late.charges[places], _typical(late))
    is_usual = calls["operation"] == np.bincount(calls["operation"], charges + 1).argmax()
    owners, owner = np.unique(calls["owner"], return_inverse=True)
    at_the_line = is_usual & (calls["owner"] == owners[np.bincount(owner, (charges + 1) * is_usual).argmax()])
    return np.isin(np.arange(len(late.delays)), places[at_the_line]), bool(is_usual.sum() >= _NEARLY_ALL * late.times)


def _straggler(matched: MatchedCalls, found: Stragglers) -> Finding:
    worst, ranks, cost = found.ranks[0], sorted(late.rank for late in found.ranks), int(found.charges.sum())
    usual, is_nearly_all = _usual_calls(matched, worst)
    places = np.flatnonzero(usual & (worst.charges >= np.median(worst.charges[usual])))
    group, call, delay = _call_of(matched, worst, int(places[worst.charges[places].argmin()]))
    member = matched.members[worst.rank]
    owner, place = member.owner(call), at_place(member.owner(call))
    if not owner.outside_torch and (seen := last_seen(member, int(call["issued_at"]))) and seen.outside_torch:
        owner, place = seen, f" after {seen.place}"  # The call came from an autograd thread.
    typical = [_typical(late) for late in found.ranks]
    least, most = format_duration(min(typical)), format_duration(max(typical))
    length = f"{least} to {most}" if max(typical) > 1.2 * min(typical) else f"about {format_duration(typical[0])}"
    fewest, times = min(late.times for late in found.ranks), max(late.times for late in found.ranks)
    delayed = (matched.groups[number] for number in np.unique(delays_of(found.ranks)["group"]).tolist())
    others = {rank for each in delayed for rank in each.members}.difference(ranks)
    losers = format_ranks(others).capitalize() if len(others) == 1 else f"The other {len(others):,} ranks"
    sentences = [
        f"{format_ranks(ranks)} arrived {length} late to {member.label(call['operation'])}{place}"
        f"{'' if is_nearly_all else ' and to other calls'}, {'up to ' if fewest < times else ''}{times:,} times.",
        f"{losers if others else 'The ranks'} lost {format_duration(cost)}{'' if len(others) == 1 else ' each'} "
        f"({cost / max(int(np.ptp(_time_span(matched, worst))), cost, 1):.0%} of the elapsed time).",
        shared_hosts(matched.run, ranks),
        advice(found.causes),
    ]
    notes = [
        f"Rank {late.rank}: about {format_duration(usually)} late, {late.times:,} times, "
        f"{format_duration(late.cost)} in all"
        for late, usually in zip(found.ranks[:_MOST_NOTES], typical, strict=False)
        if len(ranks) > 1
    ]
    details = Details(group=group.name, sequence=int(call["sequence"]), late_ns=typical[0], cost_ns=cost, times=times)
    details |= Details(rank=worst.rank, hosts=hosts_of(matched.run, ranks))
    message, cause = " ".join(filter(None, sentences)), found.causes[0].name
    return Finding("straggler", message, ranks, int(delay["end"]), cause, owner=owner, details=details, notes=notes)


def stragglers(matched: MatchedCalls, patience: int) -> list[Finding]:
    progress.reached("looking for stragglers", 0.75)
    return [_straggler(matched, found) for found in straggler_sets(matched, patience)]


def _stall(
    matched: MatchedCalls, blamed: list[int], group: Group, call: CallRecord, span: tuple[int, int], times: int
) -> Finding:
    """`call` is that of the first rank in `blamed`."""
    member, (start, end) = matched.members[blamed[0]], span
    length = end - start
    owner = member.owner(call)
    sentences = [
        f"{format_ranks(blamed)} kept {group.title} waiting for {format_duration(length)} before "
        f"{member.label(call['operation'])}{at_place(owner)}, and then the job continued.",
        f"That is the longest of {times:,} such waits." if times > 1 else "",
        shared_hosts(matched.run, blamed),
    ]
    details = Details(group=group.name, sequence=int(call["sequence"]), late_ns=length, times=times)
    details |= Details(rank=blamed[0], hosts=hosts_of(matched.run, blamed))
    message = " ".join(filter(None, sentences))
    return Finding("stall", message, sorted(blamed), end, "own_code", owner=owner, details=details)


def _stalled_messages(matched: MatchedCalls, patience: int) -> list[Finding]:
    lateness, ahead, found = lateness_of(matched), offsets(matched.run), {}
    for group in matched.groups:
        for rank, calls in group.messages.items():
            long = (calls["started_at"] > 0) & (calls["ended_at"] - calls["started_at"] >= patience)
            for call in calls[long & (calls["error"] == 0)][-MOST_FINDINGS:]:
                start, end = span = int(call["started_at"]) - ahead[rank], int(call["ended_at"]) - ahead[rank]
                if (peer := group.peer(call)) is None or peer not in group.messages:
                    continue
                if np.diff(covered_by(np.array(span), *lateness.all_waits(peer)))[0] * 2 < end - start:
                    theirs = group.messages[peer]
                    answer = theirs[np.argmin(np.abs(theirs["started_at"] - ahead[peer] - end))]
                    found[peer] = _stall(matched, [peer], group, answer, span, 1)
    return list(found.values())


def stalls(matched: MatchedCalls, patience: int) -> list[Finding]:
    lateness, chosen, found = lateness_of(matched), {}, []
    for group, arrivals in lateness.arrivals.items():
        if (long := arrivals.longest_wait >= patience).any():
            ended = (group.column("ended_at").min(axis=0) > 0) & ~group.failed  # Otherwise it is a hang.
            starts = lateness.behind_the_first(group, np.flatnonzero(long & ended[arrivals.whole]))
            chosen[group] = starts, starts.late >= patience
    for ranks in late_together(late_ranks(matched, chosen)):
        worst = ranks[0]
        group, call, delay = _call_of(matched, worst, int(worst.charges.argmax()))
        span, times = (int(delay["end"] - delay["late"]), int(delay["end"])), worst.times
        found.append(_stall(matched, [late.rank for late in ranks], group, call, span, times))
    told = {rank for finding in found for rank in finding.ranks}
    return found + [each for each in _stalled_messages(matched, patience) if each.ranks[0] not in told][:MOST_FINDINGS]
