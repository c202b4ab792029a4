"""Diagnoses a hang by following who waits for whom, across groups, to the ranks that wait for nobody."""

from __future__ import annotations

from gpuviz.analysis.finding import Details, Finding, at_place
from gpuviz.analysis.owners import Owner
from gpuviz.units import SECOND, format_duration, format_ranks, listed

from .clocks import offsets
from .liveness import Liveness, last_seen, liveness
from .matching import MatchedCalls
from .waits import Wait, open_waits

DEFAULT_HANG_AFTER = 8  # In seconds. Reading the other ranks' files adds up to two more.
_MOST_TOLD = 3
_JUST_BEGUN = SECOND // 2


def _liveness(matched: MatchedCalls, rank: int, wait: Wait) -> Liveness:
    lost = bool(wait.error) and "time" not in (wait.error or "").lower() and wait.error != "aborted"
    return liveness(matched.members.get(rank), wait.until + offsets(matched.run).get(rank, 0), connection_lost=lost)


def _has_lasted(matched: MatchedCalls, wait: Wait, patience: int) -> bool:
    if wait.length >= patience or (wait.error and "time" in wait.error.lower()):
        return True
    if wait.error:
        return any(_liveness(matched, rank, wait).cause in ("dead", "exited") for rank in sorted(wait.absent)[:64])
    if any(matched.members[rank].trace.has_heartbeats for rank in wait.calls):
        return False
    # A Flight Recorder dump is usually taken because of a hang. It shows a wait's length only if a call had started.
    timed = any(call["started_at"] for call in wait.calls.values())
    telling = wait.absent <= matched.members.keys() or len(matched.members) > max(len(wait.absent), 1)
    return bool(wait.absent) and telling and (not timed or wait.length >= _JUST_BEGUN)


def _held_up_by(roots: set[int], waits: list[Wait]) -> list[Wait]:
    """The waits that those ranks cause, the direct ones first."""
    found, stuck, rest = [], set(roots), waits
    while nearest := [wait for wait in rest if wait.absent & stuck]:
        found += sorted(nearest, key=lambda wait: (-len(wait.calls), wait.since))
        rest = [wait for wait in rest if not wait.absent & stuck]
        stuck.update(rank for wait in nearest for rank in wait.calls)
    return found


def _finding(
    matched: MatchedCalls, chain: list[Wait], blamed: set[int], cause: str, why: str, owner: Owner | None
) -> Finding:
    wait = chain[0]
    rank, call = min(wait.calls.items())
    member, many = matched.members[rank], len(wait.calls) > 1
    timed = member.trace.has_heartbeats or wait.length >= _JUST_BEGUN
    length = f" for {format_duration(wait.length)}" if timed else ""
    verb = "waited" if wait.error else f"{'have' if many else 'has'} been waiting"
    message = (
        f"{why} {format_ranks(wait.calls).capitalize()} {verb}{length} in {wait.operation} {wait.sequence:,} "
        f"of {wait.group.title}{at_place(member.owner(call))}"
    ) + (f", and failed: {wait.error.rstrip('.')}." if wait.error else ".")
    victims = {rank for link in chain for rank in link.calls} - blamed
    if behind := victims - wait.calls.keys():
        message += f" That holds up {format_ranks(behind)} too."
    notes = [
        f"{format_ranks(link.calls).capitalize()}: in {link.operation} {link.sequence:,} of {link.group.title}"
        + (f", waiting for {format_ranks(link.absent)}" if link.absent else "")
        for link in chain[:12]
    ]
    details = Details(group=wait.group.name, sequence=wait.sequence, operation=wait.operation)
    details |= Details(inside=sorted(wait.calls), waiting=sorted(victims), waited_ns=wait.length if timed else None)
    owner = owner or member.owner(call)
    return Finding("hang", message, sorted(blamed), wait.until, cause, int(call["bytes"]), owner, None, details, notes)


def _blame_roots(matched: MatchedCalls, roots: set[int], chain: list[Wait], stuck_in: dict[int, Wait]) -> Finding:
    accounts: dict[tuple[str, str], list[int]] = {}
    owners: list[Owner | None] = []
    for rank in sorted(roots):
        wait, member = next(wait for wait in chain if rank in wait.absent), matched.members.get(rank)
        cause, words = _liveness(matched, rank, wait)
        owner = None
        if member and (own := stuck_in.get(rank)) and cause in ("alive", "absent", "gil"):
            cause, owner = "device", member.owner(own.calls[rank])
            started = own.calls[rank]["started_at"] or not member.trace.has_heartbeats
            words = f"is stuck on its GPU {'in' if started else 'before'} an earlier {own.operation}{at_place(owner)}"
            if own.error:
                words += f" ({own.error})"
            elif own.passed:
                words += " that the other members have finished"
        elif member and len(owners) < 64:
            owner = last_seen(member, wait.until + offsets(matched.run)[rank])
            words += f", last seen{at_place(owner)}" if owner else ""
        owners.append(owner)
        accounts.setdefault((cause, words), []).append(rank)
    told = [
        f"{'each of ' if len(ranks) > 1 else ''}{format_ranks(ranks)} {words}" for (_, words), ranks in accounts.items()
    ]
    why = "; ".join(told[:_MOST_TOLD]) + ("; and others." if len(told) > _MOST_TOLD else ".")
    return _finding(matched, chain, roots, next(iter(accounts))[0], why, owners[0])


def _blame_deadlock(matched: MatchedCalls, waits: list[Wait]) -> Finding:
    """The ranks wait for each other in a cycle. Blame those missing from the collective that most ranks entered."""
    cycle = waits
    while len(kept := [w for w in cycle if any(other.absent & w.calls.keys() for other in cycle)]) < len(cycle):
        cycle = kept
    cycle = sorted(cycle or waits, key=lambda wait: (-len(wait.calls), wait.since))
    best = [wait for wait in cycle if len(wait.calls) == len(cycle[0].calls)]
    blamed = {rank for wait in best for rank in wait.absent}
    elsewhere = next((wait for wait in cycle[1:] if wait.calls.keys() & cycle[0].absent), cycle[0])
    rank, call = min(elsewhere.calls.items())
    owner = matched.members[rank].owner(call)
    why = f"Deadlock: {format_ranks(elsewhere.calls)} went into {elsewhere.operation} of {elsewhere.group.title}"
    chain = cycle + [wait for wait in waits if wait not in cycle]
    return _finding(matched, chain, blamed, "deadlock", f"{why}{at_place(owner)} out of turn.", owner)


def _blame_nobody_absent(matched: MatchedCalls, wait: Wait, mismatches: list[Finding]) -> Finding:
    if disputed := [finding for finding in mismatches if finding.details["group"] == wait.group.name]:
        return _finding(matched, [wait], set(disputed[0].ranks), "mismatch", "The ranks' calls do not match.", None)
    states = {rank: _liveness(matched, rank, wait) for rank in wait.calls}
    if lost := {rank: state for rank, state in states.items() if state.cause in ("dead", "silent")}:
        why = listed([f"rank {rank} {state.words}" for rank, state in list(lost.items())[:_MOST_TOLD]]) + "."
        return _finding(matched, [wait], set(lost), next(iter(lost.values())).cause, why, None)
    if wait.passed:
        return _finding(
            matched, [wait], set(wait.calls), "device", "The other members have finished: suspect a GPU.", None
        )
    return _finding(matched, [wait], set(), "transfer", "No rank is absent: suspect the network or a GPU.", None)


def hangs(matched: MatchedCalls, patience: int, mismatches: list[Finding]) -> list[Finding]:
    waits = open_waits(matched)
    lasted = {wait for wait in waits if _has_lasted(matched, wait, patience)}
    if not lasted:
        return []
    # A rank that has issued the call counts as absent until its GPU starts it.
    for wait in waits:
        queued = {rank for rank, call in wait.calls.items() if not call["started_at"] and not call["error"]}
        if queued and queued != wait.calls.keys() and not wait.absent:
            wait.absent = queued
    waiting = {rank for wait in waits if wait.absent for rank in wait.calls.keys() - wait.absent}
    stuck_in = {rank: wait for wait in waits for rank in wait.calls if rank not in waiting}
    absent = {rank for wait in waits for rank in wait.absent}
    gone = {r for w in waits if not w.error for r in w.absent & waiting if _liveness(matched, r, w).cause == "dead"}
    roots = (absent - waiting) | gone
    explained, found = _held_up_by(roots, waits), []
    roots = {root for root in roots if len(roots) > 64 or lasted.intersection(_held_up_by({root}, waits))}
    if roots and lasted.intersection(chain := _held_up_by(roots, waits)):
        found.append(_blame_roots(matched, roots, chain, stuck_in))
    rest = [wait for wait in waits if wait in lasted and wait not in explained]
    if cycle := [wait for wait in rest if wait.absent]:
        found.append(_blame_deadlock(matched, cycle))
    if rest and not found:
        found.append(_blame_nobody_absent(matched, rest[0], mismatches))
    return found
