"""A lane for each rank and group, on the memory timeline's axis."""

from __future__ import annotations

from typing import Any

import numpy as np
from bokeh import events, models
from bokeh.transform import linear_cmap

from ..analysis.ranks import lanes
from ..analysis.ranks.clocks import offsets
from ..analysis.ranks.lanes import Lane
from ..analysis.ranks.meetings import Group, Meetings
from ..analysis.text import printable
from ..core import Rows
from ..units import SECOND
from . import markup, palette, style
from .annotations import set_data
from .focus import Call, Focus, Scene

HEIGHT = style.PANEL_HEIGHT - 28
MOST_LANES = 20
COLOURS = (palette.OWNERS[palette.OTHER], palette.OWNERS[1], palette.OWNERS[0], palette.ALARM)
_BOX = ("left", "right", "top", "bottom")
_CALL_FIELDS = (
    "name",
    "rank",
    "meeting",
    "sequence",
    "bytes",
    "issued",
    "queued",
    "waited",
    "moved",
    "algorithm",
    "bus",
    "row",
)

_TIP = """
    if (row.call < 0) return "Many collectives\\nZoom in to tell them apart"
    const call = Object.fromEntries(Object.entries(calls.data).map(([k, v]) => [k, v[row.call]]))
    const times = [["queued", call.queued], ["waiting", call.waited], ["transferring", call.moved]]
    return [`rank ${call.rank}, ${size(call.bytes)}: ${names.data.name[call.name]}`,
      times.filter(([, time]) => time > 0).map(([what, time]) => `${duration(time)} ${what}`).join(", ")].join("\\n")
"""


def _chosen_lanes(scene: Scene, meetings: Meetings) -> tuple[list[tuple[int, Group]], int]:
    """With too many to read: the ranks to blame, the selected one and its neighbours."""
    every = [(rank, group) for group in meetings.groups for rank in group.calls.keys() | group.messages.keys()]
    blamed = {rank for finding in scene.findings for rank in finding.ranks[: MOST_LANES // 4]}
    own = scene.trace.rank
    kept = sorted(every, key=lambda lane: (lane[0] != own and lane[0] not in blamed, abs(lane[0] - own)))[:MOST_LANES]
    return sorted(kept, key=lambda lane: (lane[0], len(lane[1].name), lane[1].name)), len(every)


class Lanes:
    def __init__(self, focus: Focus, axis: style.TimeAxis) -> None:
        self._focus = focus
        self.root = plot = axis.plot(HEIGHT, sizes=False, name="lanes-plot")
        plot.min_border_right = 8
        self._spans = models.ColumnDataSource({name: [] for name in (*_BOX, "state", "alpha", "call")}, name="lanes")
        self._calls = models.ColumnDataSource({name: [] for name in _CALL_FIELDS}, name="calls")
        self._names = models.ColumnDataSource({"name": [], "group": [], "stack": []}, name="call-names")
        self._pauses = models.ColumnDataSource({name: [] for name in _BOX}, name="pauses")
        self._outlines = models.ColumnDataSource({name: [] for name in _BOX}, name="highlight")
        colour = linear_cmap("state", COLOURS, -0.5, len(COLOURS) - 0.5)
        pauses = style.boxes(plot, self._pauses, palette.PENDING, palette.PENDING, fill_alpha=0.55, line_alpha=0.55)
        spans = style.boxes(plot, self._spans, colour, colour, fill_alpha="alpha", line_alpha="alpha", line_width=0.7)
        style.boxes(plot, self._outlines, None, palette.CURSOR, line_width=2)
        style.tooltip(plot, [spans], _TIP, calls=self._calls, names=self._names)
        style.tooltip(plot, [pauses], "return `Python's garbage collector: ${duration(row.right - row.left)}`")
        plot.yaxis.ticker = models.FixedTicker(ticks=[])
        plot.yaxis.formatter = models.CustomJSTickFormatter(args={"labels": []}, code="return labels[tick] ?? ''")
        plot.on_event(events.Tap, self._clicked)
        self._lanes: list[Lane] = []
        self._ahead = 0
        self.note = ""

    def draw(self, scene: Scene, meetings: Meetings, most_calls: int) -> None:
        """`most_calls` is for all lanes together; past it they are drawn by the pixel."""
        chosen, total = _chosen_lanes(scene, meetings)
        self._ahead, self.note = scene.ahead, f"{len(chosen)} of {total:,} lanes" * (len(chosen) < total)
        start, end, origin = (time - scene.ahead for time in (scene.start, scene.end, scene.origin))
        self._lanes = [lanes.lane(meetings, rank, group, start, end) for rank, group in chosen]
        singly = sum(len(lane.calls) for lane in self._lanes) <= most_calls
        parts, first = [], 0
        for row, lane in enumerate(self._lanes):
            if singly:
                left, right, state, call = lanes.spans(lane)
                alpha, call, first = np.ones(len(call)), call + first, first + len(lane.calls)
            else:
                left, right, state, alpha = lanes.binned_spans(lane, start, end, max(self._focus.width // 5, 50))
                call = np.full(len(left), -1)
            half = np.where(state == lanes.QUEUED, 0.12, 0.38)
            parts.append(
                ((left - origin) / SECOND, (right - origin) / SECOND, row - half, row + half, state, alpha, call)
            )
        kinds = (float, float, np.float32, np.float32, np.uint8, np.float32, np.int32)
        columns = zip(self._spans.data, zip(*parts, strict=True), kinds, strict=True)
        self._spans.data = {name: np.concatenate(values).astype(kind) for name, values, kind in columns}
        self._describe_calls(meetings, self._lanes if singly else [], origin)
        self._draw_pauses(meetings, start, end, origin)
        self._highlight(origin)
        several = len({group for _, group in chosen}) > 1
        labels = {
            row: f"{rank} · g{group.name[:5]}" if several else f"rank {rank}"
            for row, (rank, group) in enumerate(chosen)
        }
        self.root.y_range.update(start=max(len(chosen), 4) - 0.5, end=-0.5)
        self.root.yaxis[0].ticker.ticks = list(labels)
        self.root.yaxis[0].formatter.args = {"labels": [printable(label) for label in labels.values()]}

    def _describe_calls(self, meetings: Meetings, shown: list[Lane], origin: int) -> None:
        """For the tooltip, and for an exported page, which has no kernel to ask."""
        names: dict[tuple[str, str, str], int] = {}
        parts: list[tuple[Rows, ...]] = [tuple(np.zeros(0, int) for _ in _CALL_FIELDS)]
        for row, lane in enumerate(shown):
            member, calls, group = meetings.members[lane.rank], lane.calls, lane.group
            keys = calls["owner"].astype(np.int64) << 32 | calls["operation"].astype(np.int64) << 16 | calls["error"]
            _, firsts, index = np.unique(keys, return_index=True, return_inverse=True)
            numbers, factors = [], []
            for call in calls[firsts]:
                operation, owner = member.label(call["operation"]), member.owner(call)
                lines = filter(None, [f"{operation} in {group.title}", owner.place, member.label(call["error"])])
                stack = markup.stack(owner, "Called at") if self._focus.exporting else ""
                numbers.append(names.setdefault(("\n".join(map(printable, lines)), group.name, stack), len(names)))
                factors.append(lanes.bus_factor(operation, len(group.members)))
            meeting = np.where(
                lane.is_message, -1, calls["sequence"] * len(meetings.groups) + meetings.groups.index(group)
            )
            times = np.diff(lane.edges, axis=1, prepend=origin).T / SECOND
            speed = lanes.algorithm_bandwidth(calls, lane.edges)
            who = (
                np.array(numbers, int)[index],
                np.full(len(calls), lane.rank),
                meeting,
                calls["sequence"],
                calls["bytes"],
            )
            parts.append((*who, *times, speed, speed * np.array(factors)[index], np.full(len(calls), row)))
        columns = zip(_CALL_FIELDS, zip(*parts, strict=True), strict=True)
        self._calls.data = {name: np.concatenate(values).astype(float) for name, values in columns}
        set_data(self._names, **{column: [name[i] for name in names] for i, column in enumerate(self._names.data)})

    def _draw_pauses(self, meetings: Meetings, start: int, end: int, origin: int) -> None:
        boxes: list[tuple[float, ...]] = []
        for row, lane in enumerate(self._lanes):
            ahead = offsets(meetings.run)[lane.rank]
            pauses = meetings.members[lane.rank].trace.notes.pauses.between(start + ahead, end + ahead + SECOND)
            longest = pauses[np.sort(np.argsort(pauses["start"] - pauses["time"])[:100])].tolist()
            boxes += [
                ((a - ahead - origin) / SECOND, (b - ahead - origin) / SECOND, row - 0.25, row + 0.25)
                for b, a in longest
            ]
        set_data(self._pauses, **{name: [box[i] for box in boxes] for i, name in enumerate(_BOX)})

    def _highlight(self, origin: int) -> None:
        call, boxes = self._focus.call, list[tuple[float, ...]]()
        for row, lane in enumerate(self._lanes):
            if call and lane.group.name == call.group and call.rank in lane.group.members:
                same = (lane.calls["sequence"] == call.sequence) & (lane.is_message == (call.message is not None))
                if call.message is not None:
                    same &= (lane.calls["id"] == call.message) & (lane.rank == call.rank)
                boxes += [
                    ((a - origin) / SECOND, (b - origin) / SECOND, row - 0.45, row + 0.45)
                    for a, _, _, b in lane.edges[same].tolist()
                ]
        set_data(self._outlines, **{name: [box[i] for box in boxes] for i, name in enumerate(_BOX)})

    def _clicked(self, event: Any) -> None:
        row = -1 if event.x is None or event.y is None else round(event.y)
        if not 0 <= row < len(self._lanes) or not len((lane := self._lanes[row]).calls):
            return self._focus.set(call=None)
        time = self._focus.time(event.x) - self._ahead
        away = np.maximum(np.maximum(lane.edges[:, 1] - time, time - lane.edges[:, 3]), 0)
        index = int(np.lexsort((lane.edges[:, 3], away))[0])
        call = lane.calls[index]
        message = int(call["id"]) if lane.is_message[index] else None
        return self._focus.set(call=Call(lane.rank, lane.group.name, int(call["sequence"]), message))
