"""The Collectives tab: lanes, lateness and every rank's memory, beside the selected collective."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from ..analysis.ranks import lanes
from ..analysis.ranks.clocks import offsets
from ..analysis.ranks.meetings import Meetings, meetings_of
from ..session.collectives import Flag, has
from ..units import counted, format_duration, format_ranks, format_size
from . import markup, palette, style
from .focus import Call, Focus, Scene
from .lanes import COLOURS, Lanes
from .rank_grids import LatenessMap, MemoryByRank

MOST_CALLS, MOST_EXPORTED_CALLS = 1200, 40_000
_NONE = (
    "No collective has run. They appear here once the job uses torch.distributed, in this process or in its workers. "
    "For a script: torchrun --nproc-per-node 8 -m gpuviz run -o run/ train.py"
)


def _details(meetings: Meetings, chosen: Call) -> str | None:
    group = next((g for g in meetings.groups if g.name == chosen.group and chosen.rank in g.members), None)
    if group is None or chosen.rank not in meetings.members:
        return None
    lane, member = lanes.lane(meetings, chosen.rank, group, 0, 2**62), meetings.members[chosen.rank]
    same = (
        lane.calls["id"] == chosen.message
        if chosen.message
        else (lane.calls["sequence"] == chosen.sequence) & ~lane.is_message
    )
    if not same.any():
        return None
    call, (queued, waited, moved) = lane.calls[same][0], np.diff(lane.edges[same][0]).tolist()
    operation, ahead = member.label(call["operation"]), offsets(meetings.run)
    calls = {} if chosen.message else {rank: group.call(rank, chosen.sequence) for rank in group.ranks}
    came = sorted(
        (int(c["started_at"]) - ahead[rank], rank) for rank, c in calls.items() if c is not None and c["started_at"]
    )
    absent = set(group.members) - {rank for _, rank in came} if not (chosen.message or call["ended_at"]) else set()
    speed = lanes.algorithm_bandwidth(lane.calls[same], lane.edges[same])[0] / 1e9
    rows: list[tuple[str, object]] = [
        ("Group", f"{group.title.removeprefix('the ')}, {counted(len(group.members), 'rank')}"),
        ("Size", f"{format_size(int(call['bytes']))} {member.label(call['dtype']) or ''}"),
        ("Peer", f"rank {group.peer(call)}" if chosen.message and group.peer(call) is not None else None),
        ("Queued", format_duration(queued) if queued else None),
        ("Waiting", format_duration(waited)),
        ("Transferring", format_duration(moved) if call["ended_at"] or moved else None),
        ("Algorithm bandwidth", f"{speed:.3g} GB/s" if speed else None),
        ("Bus bandwidth", f"{speed * lanes.bus_factor(operation, len(group.members)):.3g} GB/s" if speed else None),
        (
            "Arrival skew",
            f"{format_duration(came[-1][0] - came[0][0])}, rank {came[-1][1]} last" if len(came) > 1 else None,
        ),
        ("Absent", format_ranks(absent) if absent else None),
        ("Error", member.label(call["error"])),
        ("Times", "estimated" if has(lane.calls[same], Flag.ESTIMATED)[0] else None),
    ]
    title = f"{operation} {chosen.sequence:,} on rank {chosen.rank}" + ", in flight" * (not call["ended_at"])
    return markup.tag("h4", title) + markup.facts(rows) + markup.stack(member.owner(call), "Called at")


def _overview(meetings: Meetings, note: str) -> str:
    rows = [
        (f"g{group.name[:12]}", f"{group.description or 'group'}, {format_ranks(group.members, 3)}")
        for group in meetings.groups[:6]
    ]
    count = sum(member.trace.collectives.count for member in meetings.members.values())
    hints = [
        "Click a collective to see it on every rank, with its size, bandwidth, skew and stack.",
        f"Showing {note}: those to blame, and the selected rank's neighbours." if note else "",
        "" if meetings.complete else "Only the latest collectives are drawn; zoom in to see earlier ones.",
    ]
    heading = markup.tag("h4", f"{counted(count, 'call')} in {counted(len(meetings.groups), 'group')}")
    return heading + markup.facts(rows) + "".join(markup.tag("p", hint, "faint") for hint in hints if hint)


class CollectivesView:
    title: ClassVar[str] = "Collectives"

    def __init__(self, focus: Focus, axis: style.TimeAxis) -> None:
        self._focus = focus
        self._lanes, self._lateness, self._memory = Lanes(focus, axis), LatenessMap(focus), MemoryByRank(focus, axis)
        self._legends, self._sides = [style.div() for _ in range(3)], [style.side_panel() for _ in range(3)]
        self._sides[0].name = "call-details"
        plots = [self._lanes.root, self._lateness.root, self._memory.root]
        self._switch = style.switch(focus, ["Lanes", "Lateness", "Memory"], plots, self._legends, self._sides)
        keys = [markup.key(colour, state.split()[0]) for colour, state in zip(COLOURS[:3], lanes.STATES, strict=False)]
        self._legends[0].text = markup.items([*keys, markup.key(palette.PENDING, "GC")])
        main = style.column(style.row(self._switch, *self._legends, margin=(6, 0, 4, 0)), *plots)
        self._placeholder = style.Placeholder(style.beside(main, *self._sides))
        self.root = self._placeholder.root
        self._pane_chosen = False

    def draw(self, scene: Scene, *, everything: bool) -> None:
        meetings = meetings_of(scene.run)
        if self._placeholder.explain(None if meetings.groups or len(scene.run.traces) > 1 else _NONE):
            return
        if not meetings.complete and self._focus.window and scene.end < scene.latest:
            meetings = meetings_of(scene.run, scene.end)
        if not self._pane_chosen and not meetings.groups and not scene.run.live:
            self._switch.active = 2
        self._pane_chosen = True
        if meetings.groups and (everything or self._switch.active == 0):
            self._lanes.draw(scene, meetings, MOST_EXPORTED_CALLS if self._focus.exporting else MOST_CALLS)
            details = self._focus.call and _details(meetings, self._focus.call)
            self._sides[0].text = details or _overview(meetings, self._lanes.note)
        if everything or self._switch.active == 1:
            self._legends[1].text, self._sides[1].text = self._lateness.draw(scene, meetings)
        if everything or self._switch.active == 2:
            self._legends[2].text, self._sides[2].text = self._memory.draw(scene, self._focus.width // 3)
