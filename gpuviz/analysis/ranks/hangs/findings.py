"""Diagnoses a hang by following who waits for whom, across groups, to the ranks that wait for nobody."""

from __future__ import annotations

import numpy as np

from gpuviz.analysis import progress
from gpuviz.analysis.finding import Finding, at_place
from gpuviz.analysis.ranks.calls.clocks import offsets
from gpuviz.analysis.ranks.calls.matching import MatchedCalls
from gpuviz.analysis.ranks.calls.paths import habit, parting
from gpuviz.analysis.ranks.liveness import MISSED_BEATS
from gpuviz.units import SECOND, format_ranks

from .messages import JUST_BEGUN, account, hang
from .mismatches import out_of_step
from .waits import Wait, awaits_an_upload, may_be_behind, open_waits, state_of

DEFAULT_HANG_AFTER = 8  # In seconds. Reading the other ranks' files adds up to two more.
_MOST_FOLLOWED = 64  # With more ranks than this to look into, a sample is taken or the step is skipped.
_CLOCK_SLACK = SECOND // 4


def _first_to_go(matched: MatchedCalls, wait: Wait) -> set[int]:
    """The ranks whose exit ended a wait. The launcher then kills the rest, some of which were merely late."""
    ahead, moment = offsets(matched.run), (wait.failed_at or wait.until) + _CLOCK_SLACK
    states = {rank: state_of(matched, rank, wait) for rank in wait.absent}
    gone = {rank: state for rank, state in states.items() if state.since and state.since - ahead[rank] <= moment}
    if wait.error:
        return {rank for rank, state in gone.items() if state.cause != "dead"} or set(gone)
    if any(matched.members[rank].trace.finished for rank in wait.calls):
        return set()
    return {rank for rank, state in gone.items() if state.cause == "raised" and "KeyboardInterrupt" not in state.words}


def _has_lasted(matched: MatchedCalls, wait: Wait, patience: int) -> bool:
    if wait.length >= patience or wait.timed_out:
        return True
    if wait.error or any(matched.members[rank].trace.has_heartbeats for rank in wait.calls):
        return False
    # A Flight Recorder dump is usually taken because of a hang. It shows a wait's length only if a call had started.
    timed = any(call["started_at"] for call in wait.calls.values())
    telling = wait.absent <= matched.members.keys() or len(matched.members) > max(len(wait.absent), 1)
    return bool(wait.absent) and telling and (not timed or wait.length >= JUST_BEGUN)


class _Waits:
    """The open waits, and the ranks that each is held up by."""

    def __init__(self, matched: MatchedCalls, patience: int) -> None:
        self.matched, self.every = matched, open_waits(matched)
        self.lasted = {wait for wait in self.every if _has_lasted(matched, wait, patience)}
        self.blockers = {wait: wait.absent or self._stuck_inside(wait) for wait in self.every}
        for wait in self.every:
            if wait not in self.lasted and (gone := _first_to_go(matched, wait)):
                self.lasted.add(wait)
                self.blockers[wait] = gone
            elif wait not in self.lasted and wait.connection_lost:  # Those that are absent had not come yet.
                self.blockers[wait] = {rank for rank in wait.absent if self._has_failed(rank)}
        if undecided := [wait for wait in self.every if awaits_an_upload(matched, wait, patience)]:
            self.lasted.difference_update(self.chain_from(undecided))

    def _has_failed(self, rank: int) -> bool:
        return rank in self.matched.members and bool(self.matched.members[rank].unsettled["error"].any())

    def _stuck_inside(self, wait: Wait) -> set[int]:
        """With nobody absent, the ranks that went silent in the call, or else those that the others left behind."""
        lost = {rank for rank in wait.calls if state_of(self.matched, rank, wait).cause in ("dead", "silent")}
        return lost or (set(wait.calls) if wait.passed else set())

    def chain(self, ranks: set[int], first: list[Wait] | None = None) -> list[Wait]:
        """The waits that those ranks cause, the direct ones first. `first` are put before them all."""
        found, stuck = list(first or []), set(ranks)
        rest = list(set(self.every).difference(found))
        while nearest := [wait for wait in rest if not stuck.isdisjoint(self.blockers[wait])]:
            found += sorted(nearest, key=lambda w: (not w.absent, -len(w.calls), w.since, w.sequence, w.group.name))
            rest = list(set(rest).difference(nearest))
            stuck.update(rank for wait in nearest for rank in wait.calls)
        return found

    def chain_from(self, waits: list[Wait]) -> list[Wait]:
        return self.chain({rank for wait in waits for rank in wait.calls}, waits)


def _blame_mismatches(waits: _Waits, mismatches: list[Finding]) -> tuple[list[Finding], set[Wait]]:
    """The findings for groups that hang because their ranks' calls differ, and the waits in those groups."""
    matched, found, explained = waits.matched, list[Finding](), set[Wait]()
    by_name = {finding.details["group"]: finding for finding in mismatches[::-1]}
    by_group: dict[object, list[Wait]] = {}
    for wait in waits.every:
        by_group.setdefault(wait.group, []).append(wait)
    for own in by_group.values():
        first, group = own[0], own[0].group
        mismatch = by_name.get(group.name)
        if not mismatch and (parted := parting(matched, group)):
            sides = set(parted.strays), set(parted.others)
            # In a loop of one call, the only sign of an extra one is that just those ranks are left waiting.
            if any(first.calls.keys() <= side and first.absent.isdisjoint(side) for side in sides):
                mismatch = out_of_step(matched, group, parted)
        if not mismatch or first.sequence < mismatch.details["sequence"]:
            continue
        causes = {state_of(matched, rank, first).cause for rank in first.absent}
        still_apart = mismatch.cause in ("path", "operation") and causes.isdisjoint(("dead", "raised", "gil", "silent"))
        if still_apart or first.sequence <= mismatch.details["sequence"] + 1:
            explained.update(own)
            if not waits.lasted.isdisjoint(chain := waits.chain_from(own)):
                why = f"The calls of {format_ranks(mismatch.ranks)} do not match the others'."
                why = "The ranks' calls do not match." if len(mismatch.ranks) == len(group.members) else why
                found += [] if mismatch in mismatches else [mismatch]
                found.append(hang(matched, chain, mismatch.ranks, "mismatch", why, mismatch.owner))
    return found, explained


def _without_the_unsure(matched: MatchedCalls, awaited_in: dict[int, Wait]) -> set[int]:
    """Leave out the ranks whose files may only be out of date, unless nothing else can explain the wait."""
    unsure = {rank for rank, wait in awaited_in.items() if may_be_behind(matched, rank, wait)}
    if sure := awaited_in.keys() - unsure:
        return sure
    ahead, now = offsets(matched.run), max(wait.until for wait in awaited_in.values())
    current = {t.header.get("host") for t in matched.run.traces if t.end - ahead[t.rank] > now - MISSED_BEATS}
    return {
        rank
        for rank, wait in awaited_in.items()
        if matched.members[rank].trace.header.get("host") in current or state_of(matched, rank, wait).cause == "dead"
    }


def _ended_well(matched: MatchedCalls, rank: int, wait: Wait) -> bool:
    cause = state_of(matched, rank, wait).cause
    return cause == "left" or (cause == "exited" and bool(matched.members[rank].trace.notes.info.get("succeeded")))


def _blame_roots(waits: _Waits, roots: set[int], stuck_in: dict[int, Wait]) -> Finding:
    matched, chain = waits.matched, waits.chain(roots)
    awaited_in = {rank: wait for wait in chain[::-1] for rank in waits.blockers[wait] & roots}
    blamed = _without_the_unsure(matched, awaited_in)
    unknown = f"The files of {format_ranks(roots - blamed)} end too early to tell whether they arrived"
    if len(roots - blamed) == 1:
        unknown = f"The file of {format_ranks(roots - blamed)} ends too early to tell whether it arrived"
    if not blamed:
        return hang(matched, chain, blamed, "silent", f"{unknown}: a host is down, or the filesystem is behind.")
    chain = chain if blamed == roots else waits.chain(blamed)
    wait = chain[0]
    outnumbered = len(wait.calls) < len(wait.absent) and wait.absent == blamed
    if outnumbered and all(_ended_well(matched, rank, wait) for rank in blamed):
        why = f"{format_ranks(wait.calls)} made an extra call: {format_ranks(blamed)} had finished with no error."
        return hang(matched, chain, wait.calls.keys(), "extra_call", why)
    cause, why, owner = account(matched, {rank: awaited_in[rank] for rank in blamed}, stuck_in)
    if outnumbered and cause == "alive":
        why += f" Those ranks are the majority, so {format_ranks(wait.calls)} may instead have made an extra call."
    return hang(matched, chain, blamed, cause, why if blamed == roots else f"{why} {unknown}.", owner)


def _out_of_habit(matched: MatchedCalls, cycle: list[Wait]) -> set[int]:
    """The awaited ranks that reached their own call in a new order, while the others kept their usual order."""
    calls = {rank: call for wait in cycle for rank, call in wait.calls.items()}
    awaited = {rank for wait in cycle for rank in wait.absent} & calls.keys()
    if not 0 < len(awaited) <= _MOST_FOLLOWED:
        return set()
    habits = {}
    for rank in awaited.union(list(calls)[:_MOST_FOLLOWED]):
        own = matched.members[rank].calls
        own = own[: np.searchsorted(own["id"], calls[rank]["id"]) + 1]
        habits[rank] = habit(own["group"].astype(np.int64) << 32 | own["owner"])
    usual = sorted(habits.values())[len(habits) // 2]
    return {rank for rank in awaited if 2 * habits[rank] + 2 < usual}


def _blame_deadlock(matched: MatchedCalls, waits: list[Wait]) -> Finding:
    """Diagnose ranks that wait for each other in a cycle.

    Blame those that changed their usual order of calls, or else those that are missing from the collective that most
    ranks entered.
    """
    cycle, size = waits, 0
    while size != len(cycle):
        awaited, size = {rank for wait in cycle for rank in wait.absent}, len(cycle)
        cycle = [wait for wait in cycle if not awaited.isdisjoint(wait.calls)]
    cycle = sorted(cycle or waits, key=lambda wait: (-len(wait.calls), wait.since))
    best = [wait for wait in cycle if len(wait.calls) == len(cycle[0].calls)]
    blamed = _out_of_habit(matched, cycle) or {rank for wait in best for rank in wait.absent}
    first = next(wait for wait in cycle if wait.absent & blamed)
    elsewhere = next((wait for wait in cycle if wait.calls.keys() & first.absent & blamed), first)
    strays = elsewhere.calls.keys() & blamed or elsewhere.calls.keys()
    member, call = matched.members[min(strays)], elsewhere.calls[min(strays)]
    why = f"Deadlock: {format_ranks(strays)} entered {member.label(call['operation'])} of {elsewhere.group.title}"
    chain, owner = list(dict.fromkeys([first, *cycle, *waits])), member.owner(call)
    return hang(matched, chain, blamed, "deadlock", f"{why}{at_place(owner)} out of order.", owner)


def hangs(matched: MatchedCalls, patience: int, mismatches: list[Finding]) -> list[Finding]:
    """The hangs, and any mismatch that only a hang confirms."""
    progress.reached("following waits", 0.9)
    waits = _Waits(matched, patience)
    if not waits.lasted:
        return []
    found, disputed = _blame_mismatches(waits, mismatches)
    rest = [wait for wait in waits.every if wait not in disputed]
    waiting = {rank for wait in waits.every for rank in wait.calls.keys() - waits.blockers[wait]}
    waiting.update(rank for wait in disputed for rank in wait.calls)
    stuck_in = {rank: wait for wait in rest for rank in wait.calls if rank not in waiting}
    roots = {rank for wait in rest for rank in waits.blockers[wait] - waiting}
    # A rank whose file stops while it waits is not known to be waiting still.
    for wait in (wait for wait in rest if not wait.error):
        roots |= {r for r in wait.absent & waiting if state_of(matched, r, wait).cause in ("dead", "silent")}
    explained = set(waits.chain(roots)).union(waits.chain_from(list(disputed)))
    if len(roots) <= _MOST_FOLLOWED:
        roots = {root for root in roots if not waits.lasted.isdisjoint(waits.chain({root}))}
    if roots and not waits.lasted.isdisjoint(waits.chain(roots)):
        found.append(_blame_roots(waits, roots, stuck_in))
    rest = [wait for wait in rest if wait in waits.lasted and wait not in explained]
    jammed = [wait for wait in rest if not waits.blockers[wait]]
    behind = waits.chain_from(jammed)
    if cycle := [wait for wait in rest if wait.absent and wait not in behind]:
        found.append(_blame_deadlock(matched, cycle))
    if jammed and not found:
        found.append(hang(matched, behind, [], "transfer", "No rank is absent: suspect the network or a GPU."))
    return found
