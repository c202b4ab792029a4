"""Merges one rank's collectives from Flight Recorder dumps and profiler traces, so that each call counts once."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter

from gpuviz.session.file.collectives import Flag
from gpuviz.units import MILLISECOND

from .builder import Builder, Call, GroupFacts

_SAME_MOMENT = 20 * MILLISECOND  # The most by which the two tools' times for one call differ.


def _by_group(calls: list[Call]) -> dict[str, list[Call]]:
    groups: dict[str, list[Call]] = {}
    for call in sorted(calls, key=lambda call: call.issued_at):
        if not call.is_message:
            groups.setdefault(call.group, []).append(call)
    return groups


def _shift(profiled: list[Call], dumped: list[Call]) -> int | None:
    """The number to add to the profiler's sequence numbers to get Flight Recorder's. None if no calls line up."""
    times, votes = [call.issued_at for call in dumped], Counter[int]()
    for call in profiled:
        index = bisect_left(times, call.issued_at)
        near = [other for other in dumped[max(index - 1, 0) : index + 1] if other.operation == call.operation]
        nearest = min(near, key=lambda other: abs(other.issued_at - call.issued_at), default=None)
        if nearest and abs(nearest.issued_at - call.issued_at) < _SAME_MOMENT:
            votes[nearest.sequence - call.sequence] += 1
    return votes.most_common(1)[0][0] if votes else None


def _without_repeats(builder: Builder) -> None:
    # Of two entries for one call, the one that got further is kept.
    dumped = sorted(builder.dumped, key=lambda call: (call.ended_at > 0, call.started_at > 0))
    builder.dumped = list({(call.group, call.record, call.sequence, call.issued_at): call for call in dumped}.values())
    builder.profiled = list({(call.group, call.started_at, call.stream): call for call in builder.profiled}.values())
    for calls in _by_group(builder.profiled).values():
        if not all(call.sequence for call in calls):
            for number, call in enumerate(calls, 1):
                call.sequence, call.flags = number, call.flags | Flag.LATE_GROUP


def _joined(builder: Builder, shifts: dict[str, int], dumped_groups: set[str]) -> list[Call]:
    dumped = {(call.group, call.sequence): call for call in builder.dumped if not call.is_message}
    replaced = set()
    for call in builder.profiled:
        if call.group in shifts and not call.is_message:
            call.sequence, call.flags = call.sequence + shifts[call.group], call.flags & ~Flag.LATE_GROUP
            if twin := dumped.get((call.group, call.sequence)):
                replaced.add(id(twin))
                call.owner, call.operation, call.dtype = twin.owner or call.owner, twin.operation, twin.dtype
                call.bytes, call.output_bytes = twin.bytes, twin.output_bytes
                call.flags = call.flags & ~Flag.UNSIZED | twin.flags & Flag.UNSIZED
        elif call.group in dumped_groups and call.flags & Flag.LATE_GROUP:  # The two cannot be aligned.
            builder.groups[f"{call.group} (profiled)"] = builder.groups.get(call.group, GroupFacts([]))
            call.group += " (profiled)"
    # One kernel may carry several sends and receives, so for those the dump is the better source.
    with_messages = {call.group for call in builder.dumped if call.is_message}
    kept = [call for call in builder.profiled if not (call.group in with_messages and call.is_message)]
    calls = sorted(
        [*(call for call in builder.dumped if id(call) not in replaced), *kept], key=lambda call: call.issued_at
    )
    sent = Counter[tuple[str, str, int]]()
    for call in calls:
        if call.is_message:
            sent[call.group, call.operation, call.peer] += 1
            call.sequence, call.flags = sent[call.group, call.operation, call.peer], call.flags | Flag.LATE_GROUP
    return calls


def merged_calls(builders: dict[int, Builder]) -> dict[int, list[Call]]:
    shifts: dict[int, dict[str, int]] = {}
    for rank, builder in builders.items():
        _without_repeats(builder)
        dumped = _by_group(builder.dumped)
        found = {group: _shift(calls, dumped.get(group, [])) for group, calls in _by_group(builder.profiled).items()}
        shifts[rank] = {group: shift for group, shift in found.items() if shift is not None}
    shared = {group: shift for own in shifts.values() for group, shift in own.items()}  # For ranks with no dump.
    dumped_groups = {call.group for builder in builders.values() for call in builder.dumped}
    merged = {rank: _joined(builder, shared | shifts[rank], dumped_groups) for rank, builder in builders.items()}
    for rank, builder in builders.items():  # If no file lists a group's members, they are the ranks that used it.
        for group in {call.group for call in merged[rank]}:
            if not (facts := builder.groups.get(group, GroupFacts([]))).members:
                members = [other for other in sorted(builders) if any(call.group == group for call in merged[other])]
                builder.groups[group] = facts._replace(members=members)
    return merged
