"""Puts a hang into words: who waits where, and what the ranks to blame are doing instead."""

from __future__ import annotations

from collections.abc import Collection

from gpuviz.analysis.attribution.owners import Owner
from gpuviz.analysis.finding import Details, Finding, at_place
from gpuviz.analysis.ranks.calls.clocks import offsets
from gpuviz.analysis.ranks.calls.matching import MatchedCalls
from gpuviz.analysis.ranks.hosts import hosts_of, shared_hosts
from gpuviz.analysis.ranks.liveness import is_over, last_call, last_seen
from gpuviz.units import SECOND, format_duration, format_ranks, shortened

from .mismatches import size_of
from .waits import Wait, state_of

JUST_BEGUN = SECOND // 2
_MOST_TOLD, _MOST_NOTES, _MOST_LOCATED = 3, 12, 64
_CUT_AT = 160  # The hooks keep this many characters of a backend's error.


def _whole_words(error: str) -> str:
    return shortened(error, _CUT_AT - 1)


def _sides(matched: MatchedCalls, wait: Wait) -> list[tuple[str, list[int]]]:
    """The ranks in a wait, by the operation that each called. The most common comes first."""
    sides: dict[str, list[int]] = {}
    for rank, call in sorted(wait.calls.items()):
        sides.setdefault(matched.members[rank].label(call["operation"]) or wait.operation, []).append(rank)
    return [(name, sides[name]) for name in sorted(sides, key=lambda name: -len(sides[name]))]


def hang(
    matched: MatchedCalls, chain: list[Wait], blamed: Collection[int], cause: str, why: str, owner: Owner | None = None
) -> Finding:
    """`chain` starts with the wait to describe, and goes on with those that are held up by it or by its cause."""
    wait = chain[0]
    (operation, ranks), *other_sides = _sides(matched, wait)
    member, call = matched.members[ranks[0]], wait.calls[ranks[0]]
    timed = member.trace.has_heartbeats or wait.length >= JUST_BEGUN
    length = f" for {format_duration(wait.length)}" if timed else ""
    is_past = wait.error or is_over(member.trace)
    verb = "waited" if is_past else f"{'have' if len(ranks) > 1 else 'has'} been waiting"
    message = " ".join(filter(None, [why, shared_hosts(matched.run, blamed), format_ranks(ranks).capitalize()]))
    message += f" {verb}{length} in {operation} #{wait.sequence:,} of {wait.group.title}{at_place(member.owner(call))}"
    for other, (first, *rest) in other_sides[:_MOST_TOLD]:
        place = at_place(matched.members[first].owner(wait.calls[first]))
        message += f", and {format_ranks([first, *rest])} in {other}{place}"
    message += f", and failed: {_whole_words(wait.error).rstrip('.')}." if wait.error else "."
    victims = {rank for link in chain for rank in link.calls}.difference(blamed)
    if behind := victims - wait.calls.keys():
        message += f" That holds up {format_ranks(behind)} too."
    notes = [
        f"{format_ranks(side).capitalize()}: in {called} #{link.sequence:,} of {link.group.title}"
        + (f", waiting for {format_ranks(link.awaited)}" if link.absent else "")
        for link in chain[:_MOST_NOTES]
        for called, side in _sides(matched, link)[:_MOST_TOLD]
    ]
    details = Details(group=wait.group.name, sequence=wait.sequence, operation=operation, inside=sorted(wait.calls))
    details |= Details(waiting=sorted(victims), waited_ns=wait.length if timed else None)
    details["hosts"] = hosts_of(matched.run, blamed)
    owner = owner or member.owner(call)
    return Finding("hang", message, sorted(blamed), wait.until, cause, size_of(call), owner, None, details, notes)


def _stuck(matched: MatchedCalls, rank: int, own: Wait, *, is_awaited_elsewhere: bool) -> tuple[str, Owner]:
    """Describe a rank that is inside a call which waits for nobody else."""
    member, call = matched.members[rank], own.calls[rank]
    started = call["started_at"] or not member.trace.has_heartbeats
    words = f"is stuck{' on its GPU' if call['device'] >= 0 else ''} {'in' if started else 'before'} "
    words += f"{'an earlier' if is_awaited_elsewhere else 'its'} {member.label(call['operation'])}"
    words += at_place(member.owner(call))
    if own.error:
        return f"{words} ({_whole_words(own.error)})", member.owner(call)
    return words + (" that the other members have finished" if own.passed else ""), member.owner(call)


def _sighting(matched: MatchedCalls, rank: int, wait: Wait) -> tuple[str, Owner | None]:
    member, until = matched.members[rank], wait.until + offsets(matched.run)[rank]
    owner, call = last_seen(member, until, has_ended=bool(wait.error)), last_call(member, until)
    if owner and call is not None and call["ended_at"] and owner is member.owner(call):
        return f", last seen after its previous {member.label(call['operation'])}{at_place(owner)}", owner
    return f", last seen{at_place(owner)}" if owner else "", owner


def account(
    matched: MatchedCalls, awaited_in: dict[int, Wait], stuck_in: dict[int, Wait]
) -> tuple[str, str, Owner | None]:
    """The cause, a sentence and a line for the ranks that these waits are held up by."""
    accounts: dict[tuple[str, str], list[int]] = {}
    owners: list[Owner | None] = []
    for rank, wait in sorted(awaited_in.items()):
        cause, words, _ = state_of(matched, rank, wait)
        owner = None
        if (own := stuck_in.get(rank)) and cause in ("alive", "absent", "gil"):
            cause, (words, owner) = "device", _stuck(matched, rank, own, is_awaited_elsewhere=own is not wait)
        elif rank in matched.members and len(owners) < _MOST_LOCATED:
            seen, owner = _sighting(matched, rank, wait)
            words += seen
        owners.append(owner)
        accounts.setdefault((cause, words), []).append(rank)
    told = [
        f"{'each of ' if len(ranks) > 1 else ''}{format_ranks(ranks)} {words}" for (_, words), ranks in accounts.items()
    ]
    why = "; ".join(told[:_MOST_TOLD]) + ("; and others." if len(told) > _MOST_TOLD else ".")
    (cause, _), *_ = accounts
    return cause, why, owners[0]
