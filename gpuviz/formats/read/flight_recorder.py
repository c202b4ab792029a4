"""Reads a dump of PyTorch's Flight Recorder."""

from __future__ import annotations

import json
import math
from typing import Any

from gpuviz.session.file.collectives import Flag
from gpuviz.session.run import MAX_RANKS
from gpuviz.session.tables.group_rows import ProgressRow

from . import nccl_names
from .builder import Builder, Call, GroupFacts, integer, text
from .stack_frames import StackReader


def recognises(document: Any) -> bool:
    return isinstance(document, dict) and ("pg_config" in document or ("version" in document and "entries" in document))


def rank_list(ranks: Any) -> list[int]:
    members = [
        integer(rank) for rank in (json.loads(ranks) if isinstance(ranks, str) and ranks.count("[") == 1 else ranks)
    ]
    if any(not 0 <= rank < MAX_RANKS for rank in members):
        raise ValueError(f"more than {MAX_RANKS:,} ranks")
    return members


def _groups(document: Any) -> dict[str, tuple[list[int], str | None]]:
    configured = document.get("pg_config") or {}
    return {
        text(name): (rank_list(group["ranks"]), text(group.get("desc") or "") or None)
        for name, group in configured.items()
    }


def _group_of(entry: Any) -> str:
    return text(entry["process_group"][0]) if "process_group" in entry else str(integer(entry.get("pg_id", 0)))


def possible_ranks(document: Any) -> set[int] | None:
    """The ranks that could have written this dump, which does not name its own.

    That rank is a member of every group in the dump, and is the first number in the name of any send or receive.
    """
    groups = {name: members for name, (members, _) in _groups(document).items() if members}
    for entry in document.get("entries") or []:
        members = groups.get(_group_of(entry), [])
        if (peers := nccl_names.PEERS.search(text(entry["profiling_name"]))) and int(peers[1]) < len(members):
            return {members[int(peers[1])]}
    return set.intersection(*map(set, groups.values())) if groups else None


def _bytes(shapes: Any, width: int) -> int:
    return integer(sum(math.prod(map(integer, shape[:64])) for shape in (shapes or [])[:MAX_RANKS]) * width)


def _call(entry: Any, stacks: StackReader) -> Call:
    backend, _, name = text(entry["profiling_name"]).partition(":")
    dtype, width = nccl_names.dtype(text((entry.get("input_dtypes") or entry.get("output_dtypes") or [""])[0]))
    sequence = integer(entry.get("collective_seq_id", entry.get("seq_id")))
    call = Call(_group_of(entry), nccl_names.operation(name), sequence, integer(entry["time_created_ns"]))
    if call.operation != "barrier":
        call.dtype, call.bytes = dtype, _bytes(entry.get("input_sizes"), width)
        call.output_bytes = _bytes(entry.get("output_sizes"), width)
    if peers := nccl_names.PEERS.search(name):
        call.peer = int(peers[2])
    call.owner, call.record = stacks.owner(entry.get("frames")), integer(entry.get("record_id", 0))
    call.device, call.flags = -1 if backend == "gloo" else 0, Flag.ESTIMATED
    if call.operation != "barrier" and not (width and "input_sizes" in entry):
        call.flags |= Flag.UNSIZED
    return call


def _time(call: Call, entry: Any, free_at: dict[str, int]) -> None:
    """Estimate a call's times. A dump has only its duration, so it is taken to start as soon as the group is free."""
    began = max(call.issued_at, free_at.get(call.group, 0))
    finished = entry.get("state") == "completed" or (entry.get("retired") and entry.get("state") != "started")
    if finished and entry.get("duration_ms") is not None:
        call.started_at, call.ended_at = began, integer(began + max(integer(entry["duration_ms"] * 1e6), 1))
        free_at[call.group] = call.ended_at
    elif finished:
        call.started_at = call.ended_at = call.issued_at
        call.flags |= Flag.UNTIMED
    elif entry.get("state") == "started":
        call.started_at = began


def _progress(document: Any, calls: list[Call]) -> dict[str, tuple[int, int]]:
    """For each group, the last sequence numbers issued and finished before the dump's entries begin."""
    progress = {}
    # `pg_status` is keyed by each group's local number. Those numbers follow the order of the groups' names.
    names, numbers = list(_groups(document)), sorted(document.get("pg_status") or {}, key=int)
    if len(names) == len(numbers) and all(name.isdecimal() for name in names):
        for name, number in zip(sorted(names, key=int), numbers, strict=True):
            status = document["pg_status"][number]
            issued, finished = (int(status.get(f"last_{what}_collective", 0)) for what in ("enqueued", "completed"))
            progress[name] = integer(issued), integer(finished)
    for call in reversed(calls):
        if not call.is_message:
            progress[call.group] = call.sequence, call.sequence - 1
    return progress


def read(document: Any, builder: Builder) -> None:
    stacks, calls, free_at = StackReader(builder.names), list[Call](), dict[str, int]()
    backends, waiting = {}, list[Call]()
    for entry in document.get("entries") or []:
        call = _call(entry, stacks)
        backends[call.group] = entry["profiling_name"].partition(":")[0]
        if call.operation == "coalesced":  # Only this entry is updated for the coalesced calls before it.
            for member in (member for member in waiting if member.group == call.group):
                _time(member, entry, free_at.copy())
            _time(call, entry, free_at)
            waiting = []
            continue
        _time(call, entry, free_at)
        calls.append(call)
        waiting = [] if call.started_at or (waiting and waiting[-1].sequence != call.sequence) else waiting
        if not call.started_at:
            waiting.append(call)
        if not call.ended_at:  # Dumping polls each unfinished call, which tells us when the dump was taken.
            builder.seen_at = max(builder.seen_at, integer(entry.get("time_discovered_started_ns") or 0))
    groups = _groups(document)
    for name in groups.keys() | backends.keys():
        # gloo's dumps may list their one group without its name.
        members, description = groups.get(name) or groups.get("", ([], None))
        if name:
            builder.groups[name] = GroupFacts(members, backends.get(name), description or None)
    builder.notes += [ProgressRow(name, reached) for name, reached in _progress(document, calls).items()]
    builder.dumped += calls
    builder.mode = builder.mode or "flight_recorder"
