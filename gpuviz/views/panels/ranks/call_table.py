"""Works out the figures of collective calls, for their tooltips and for the details of the selected one."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpuviz.analysis.ranks import lanes
from gpuviz.analysis.ranks.calls.bandwidth import bandwidths
from gpuviz.analysis.ranks.calls.matching import MatchedCalls
from gpuviz.analysis.ranks.lanes import Lane
from gpuviz.core.array_types import Floats
from gpuviz.session.file.collectives import Flag, has
from gpuviz.units import SECOND, format_ranks
from gpuviz.views.frames import CallKind
from gpuviz.views.panels.details import owner_details

# `collective` is the same on every rank that took part, and is -1 for a send or a receive. `row` is the call's lane.
FIELDS = (
    *("kind", "row", "rank", "collective", "sequence", "bytes", "finished"),
    *("issued", "queued", "waited", "moved", "algorithm", "bus", "skew", "last_rank", "awaited"),
)


class CallTable(NamedTuple):
    columns: dict[str, Floats]  # One array for each of FIELDS. Times are seconds, and bandwidths are bytes per second.
    kinds: list[CallKind]


def _kind(matched: MatchedCalls, lane: Lane, index: int, *, detailed: bool) -> CallKind:
    member, group, call, is_message = matched.members[lane.rank], lane.group, lane.calls[index], lane.is_message[index]
    waiting = detailed and not is_message and not call["ended_at"]
    absent = lanes.absent_ranks(group, int(call["sequence"])) if waiting else set()
    kind = CallKind(
        operation=member.label(call["operation"]),
        group=group.name,
        group_title=group.title,
        members=len(group.members),
        dtype=member.label(call["dtype"]),
        peer=group.peer(call) if is_message else None,
        absent=format_ranks(absent) if absent else None,
        error=member.label(call["error"]),
        estimated=bool(has(call, Flag.ESTIMATED)),
        source="nccl" if group.is_communicator else "replay" if has(call, Flag.REPLAY) else "call",
        spans_a_graph=bool(has(call, Flag.REPLAY) and has(call, Flag.ESTIMATED)),
        place=member.owner(call).place,
    )
    if detailed:
        kind["owner"] = owner_details(member.owner(call))
    return kind


def call_table(matched: MatchedCalls, shown: list[Lane], origin: int, *, detailed: bool) -> CallTable:
    """Describe every call in these lanes. Stacks, speeds, skews and absent ranks need `detailed`."""
    kinds: list[CallKind] = []
    parts: list[tuple[ArrayLike, ...]] = [tuple(np.zeros(0) for _ in FIELDS)]
    for row, lane in enumerate(shown):
        calls, group, unknown = lane.calls, lane.group, np.full(len(lane.calls), -1)
        finished = calls["ended_at"] > 0
        shared = [calls[name] for name in ("owner", "operation", "dtype", "error", "peer", "flags")]
        keys = np.column_stack([*shared, np.where(finished, 0, calls["id"])])
        _, firsts, kind_of = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        own = [_kind(matched, lane, index, detailed=detailed) for index in firsts.tolist()]
        kind_of = kind_of.ravel()
        collective = np.where(
            lane.is_message, -1, calls["sequence"] * len(matched.groups) + matched.groups.index(group)
        )
        speeds = np.nan_to_num(bandwidths(matched, lane.rank, calls)) if detailed else (unknown, unknown)
        skew, last_rank = lanes.arrival_skew(matched, lane) if detailed else (unknown, unknown)
        identity = kind_of + len(kinds), np.full(len(calls), row), np.full(len(calls), lane.rank), collective
        times = np.diff(lane.edges, axis=0, prepend=origin) / SECOND
        parts.append(
            (
                *identity,
                calls["sequence"],
                calls["bytes"],
                finished,
                *times,
                *speeds,
                skew / SECOND,
                last_rank,
                lane.awaited,
            )
        )
        kinds += own
    columns = zip(FIELDS, zip(*parts, strict=True), strict=True)
    return CallTable({name: np.concatenate(values).astype(float) for name, values in columns}, kinds)
