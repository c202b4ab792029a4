"""Chooses which lanes to draw when there are too many, and names them."""

from __future__ import annotations

from collections.abc import Sequence

from gpuviz.analysis.finding import Finding
from gpuviz.analysis.ranks import lanes
from gpuviz.analysis.ranks.calls.group_names import given_name, number_of, short_names
from gpuviz.analysis.ranks.calls.matching import Group, MatchedCalls
from gpuviz.analysis.ranks.marks import FAILED, HELD_UP_ABSENT, WAITING, Mark
from gpuviz.units import counted, format_ranks
from gpuviz.views.state.focus import Call

MOST_LANES = 20
_LABEL_WIDTH = 10  # The characters that fit beside the axis, for the rank and the group together.
_MOST_KINDS = 6
LaneKey = tuple[int, Group]


def chosen_lanes(
    matched: MatchedCalls, findings: Sequence[Finding], hang: Sequence[Mark], own: int, call: Call | None
) -> tuple[list[LaneKey], int]:
    """The lanes to draw, and how many exist. `own` is the selected rank.

    In a hang, each rank's lane in it comes first. Then come the selected call, blamed ranks and the selected rank.
    """
    every, blamed = lanes.every_lane(matched), {rank for each in findings for rank in each.ranks[: MOST_LANES // 4]}
    named = {finding.details.get("group") for finding in findings}
    guilty = list(dict.fromkeys((mark.rank, mark.group) for mark in hang if mark.is_guilty))[: MOST_LANES // 2]
    # One waiting rank of each of the first few groups shows how the hang spreads.
    links = {mark.group: (mark.rank, mark.group) for mark in hang[::-1] if mark.kind in (WAITING, FAILED)}
    first = (
        guilty
        + sorted(links.values(), key=lambda lane: all(lane[1] is not group for _, group in guilty))[: MOST_LANES // 4]
    )
    marked = {(mark.rank, mark.group): mark.kind == HELD_UP_ABSENT for mark in hang}
    if marked and len(every) > MOST_LANES:  # Lanes that take no part in the hang would only hide it.
        candidates = [lane for lane in every if lane in marked or (call and lane[1].name == call.group)]
    else:
        candidates = every

    def precedence(lane: LaneKey) -> tuple[bool, ...]:
        rank, group = lane
        is_near = rank == own or rank in blamed
        is_selected = call is not None and group.name == call.group and (is_near or rank == call.rank)
        in_the_hang = (
            lane not in first,
            not is_selected,
            marked.get(lane, True),
            bool(marked) and group.name not in named,
        )
        return *in_the_hang, not (is_near and group.name in named), not is_near

    ranked = sorted(candidates, key=lambda lane: (precedence(lane), abs(lane[0] - own)))
    order = {(rank, group): (rank, len(group.name), group.name) for rank, group in ranked[:MOST_LANES]}
    return sorted(order, key=order.__getitem__), len(every)


def _short_names(matched: MatchedCalls, chosen: Sequence[LaneKey]) -> dict[Group, str]:
    """Groups of one use, such as every tensor-parallel group, share a name. A group with no name goes by its number."""
    width = _LABEL_WIDTH - len(str(max(matched.members, default=0)))
    names = {group: given_name(group.description) for group in matched.groups}
    short = short_names({name for _, group in chosen if (name := names[group])}, width)
    unnamed = {
        group: f"{'nccl' if group.is_communicator else 'pg'} {number_of(group.name)}"[:width]
        for _, group in chosen
        if not names[group]
    }
    return unnamed | {group: short[name] for group, name in names.items() if name and name in short}


def lane_labels(matched: MatchedCalls, chosen: Sequence[LaneKey]) -> list[str]:
    if len(matched.groups) == 1:
        return [f"rank {rank}" for rank, _ in chosen]
    names = _short_names(matched, chosen)
    return [f"{rank} · {names[group]}" for rank, group in chosen]


def group_key(matched: MatchedCalls, chosen: Sequence[LaneKey]) -> list[tuple[str, str]]:
    """What each short name in the lanes stands for."""
    names, kinds = _short_names(matched, chosen), dict[str, list[Group]]()
    for group, name in names.items():
        kinds.setdefault(name, []).append(group)
    key = []
    for name, (first, *others) in list(kinds.items())[:_MOST_KINDS]:
        members = format_ranks(first.members, 3)
        if others:
            members = f"{counted(1 + len(others), 'group')} of {counted(len(first.members), 'rank')}"
        full = given_name(first.description)
        key.append((name, f"{full}: {members}" if full not in (None, name) else members))
    return key
