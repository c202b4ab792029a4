"""Follows waits from rank to rank, across groups, to those who wait for nobody."""

from __future__ import annotations

from ...units import SECOND, format_duration, format_ranks, listed
from ..finding import Finding, at_place
from ..owners import Owner
from .clocks import offsets
from .meetings import Meetings
from .vitals import Vitals, last_seen, vitals
from .waits import Wait, open_waits

DEFAULT_HANG_AFTER = 8  # seconds; with a heartbeat and a look at the files, the verdict comes within ten
_MOST_TOLD = 3
_JUST_BEGUN = SECOND // 2


def _vitals(meetings: Meetings, rank: int, wait: Wait) -> Vitals:
    lost = bool(wait.error) and "time" not in (wait.error or "").lower() and wait.error != "aborted"
    return vitals(meetings.members.get(rank), wait.until + offsets(meetings.run).get(rank, 0), connection_lost=lost)


def _has_lasted(meetings: Meetings, wait: Wait, patience: int) -> bool:
    if wait.length >= patience or (wait.error and "time" in wait.error.lower()):
        return True
    if wait.error:
        return any(_vitals(meetings, rank, wait).cause in ("dead", "exited") for rank in sorted(wait.absent)[:64])
    if any(meetings.members[rank].trace.has_heartbeats for rank in wait.calls):
        return False
    # A dump is taken because something is wrong, and tells the time only if a call was seen to have started.
    timed = any(call["started_at"] for call in wait.calls.values())
    telling = wait.absent <= meetings.members.keys() or len(meetings.members) > max(len(wait.absent), 1)
    return bool(wait.absent) and telling and (not timed or wait.length >= _JUST_BEGUN)


def _held_up_by(roots: set[int], waits: list[Wait]) -> list[Wait]:
    """The waits that lead to those ranks, nearest first."""
    found, stuck, rest = [], set(roots), waits
    while nearest := [wait for wait in rest if wait.absent & stuck]:
        found += sorted(nearest, key=lambda wait: (-len(wait.calls), wait.since))
        rest = [wait for wait in rest if not wait.absent & stuck]
        stuck.update(rank for wait in nearest for rank in wait.calls)
    return found


def _finding(
    meetings: Meetings, chain: list[Wait], blamed: set[int], cause: str, why: str, owner: Owner | None
) -> Finding:
    wait = chain[0]
    rank, call = min(wait.calls.items())
    member, many = meetings.members[rank], len(wait.calls) > 1
    length = f" for {format_duration(wait.length)}" * (member.trace.has_heartbeats or wait.length >= _JUST_BEGUN)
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
        + f", waiting for {format_ranks(link.absent)}" * bool(link.absent)
        for link in chain[:12]
    ]
    details = {"group": wait.group.name, "sequence": wait.sequence, "operation": wait.operation}
    details |= {"inside": sorted(wait.calls), "waiting": sorted(victims), "waited_ns": wait.length if length else None}
    owner = owner or member.owner(call)
    return Finding("hang", message, sorted(blamed), wait.until, cause, int(call["bytes"]), owner, None, details, notes)


def _blame_roots(meetings: Meetings, roots: set[int], chain: list[Wait], stuck_in: dict[int, Wait]) -> Finding:
    accounts: dict[tuple[str, str], list[int]] = {}
    owners: list[Owner | None] = []
    for rank in sorted(roots):
        wait, member = next(wait for wait in chain if rank in wait.absent), meetings.members.get(rank)
        cause, words = _vitals(meetings, rank, wait)
        owner = None
        if member and (own := stuck_in.get(rank)) and cause in ("alive", "absent", "gil"):
            cause, owner = "device", member.owner(own.calls[rank])
            started = own.calls[rank]["started_at"] or not member.trace.has_heartbeats
            words = f"is stuck on its GPU {'in' if started else 'before'} an earlier {own.operation}{at_place(owner)}"
            words += f" ({own.error})" if own.error else " that the other members have finished" * bool(own.passed)
        elif member and len(owners) < 64:
            owner = last_seen(member, wait.until + offsets(meetings.run)[rank])
            words += f", last seen{at_place(owner)}" if owner else ""
        owners.append(owner)
        accounts.setdefault((cause, words), []).append(rank)
    told = [f"{'each of ' * (len(ranks) > 1)}{format_ranks(ranks)} {words}" for (_, words), ranks in accounts.items()]
    why = "; ".join(told[:_MOST_TOLD]) + "; and others" * (len(told) > _MOST_TOLD) + "."
    return _finding(meetings, chain, roots, next(iter(accounts))[0], why, owners[0])


def _blame_circle(meetings: Meetings, waits: list[Wait]) -> Finding:
    """Each waits for another. Those absent from the best attended meeting went the wrong way."""
    circle = waits
    while len(kept := [w for w in circle if any(other.absent & w.calls.keys() for other in circle)]) < len(circle):
        circle = kept
    circle = sorted(circle or waits, key=lambda wait: (-len(wait.calls), wait.since))
    best = [wait for wait in circle if len(wait.calls) == len(circle[0].calls)]
    blamed = {rank for wait in best for rank in wait.absent}
    elsewhere = next((wait for wait in circle[1:] if wait.calls.keys() & circle[0].absent), circle[0])
    rank, call = min(elsewhere.calls.items())
    owner = meetings.members[rank].owner(call)
    why = f"Deadlock: {format_ranks(elsewhere.calls)} went into {elsewhere.operation} of {elsewhere.group.title}"
    chain = circle + [wait for wait in waits if wait not in circle]
    return _finding(meetings, chain, blamed, "deadlock", f"{why}{at_place(owner)} out of turn.", owner)


def _blame_nobody_absent(meetings: Meetings, wait: Wait, mismatches: list[Finding]) -> Finding:
    if disputed := [finding for finding in mismatches if finding.details["group"] == wait.group.name]:
        return _finding(meetings, [wait], set(disputed[0].ranks), "mismatch", "The ranks' calls do not match.", None)
    states = {rank: _vitals(meetings, rank, wait) for rank in wait.calls}
    if lost := {rank: state for rank, state in states.items() if state.cause in ("dead", "silent")}:
        why = listed([f"rank {rank} {state.words}" for rank, state in list(lost.items())[:_MOST_TOLD]]) + "."
        return _finding(meetings, [wait], set(lost), next(iter(lost.values())).cause, why, None)
    if wait.passed:
        return _finding(
            meetings, [wait], set(wait.calls), "device", "The other members have finished: suspect a GPU.", None
        )
    return _finding(meetings, [wait], set(), "transfer", "No rank is absent: suspect the network or a GPU.", None)


def hangs(meetings: Meetings, patience: int, mismatches: list[Finding]) -> list[Finding]:
    waits = open_waits(meetings)
    lasted = {wait for wait in waits if _has_lasted(meetings, wait, patience)}
    if not lasted:
        return []
    # A rank whose call has not started is itself absent from it, until its GPU gets there.
    for wait in waits:
        queued = {rank for rank, call in wait.calls.items() if not call["started_at"] and not call["error"]}
        if queued and queued != wait.calls.keys() and not wait.absent:
            wait.absent = queued
    waiting = {rank for wait in waits if wait.absent for rank in wait.calls.keys() - wait.absent}
    stuck_in = {rank: wait for wait in waits for rank in wait.calls if rank not in waiting}
    absent = {rank for wait in waits for rank in wait.absent}
    gone = {r for w in waits if not w.error for r in w.absent & waiting if _vitals(meetings, r, w).cause == "dead"}
    roots = (absent - waiting) | gone
    explained, found = _held_up_by(roots, waits), []
    roots = {root for root in roots if len(roots) > 64 or lasted.intersection(_held_up_by({root}, waits))}
    if roots and lasted.intersection(chain := _held_up_by(roots, waits)):
        found.append(_blame_roots(meetings, roots, chain, stuck_in))
    rest = [wait for wait in waits if wait in lasted and wait not in explained]
    if circle := [wait for wait in rest if wait.absent]:
        found.append(_blame_circle(meetings, circle))
    if rest and not found:
        found.append(_blame_nobody_absent(meetings, rest[0], mismatches))
    return found
