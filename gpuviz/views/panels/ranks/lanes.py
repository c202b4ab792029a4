"""Draws collectives as a lane for each rank and group, on the same time axis as the memory timeline."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from bokeh import events, models
from bokeh.transform import linear_cmap
from numpy.typing import ArrayLike

from gpuviz.analysis.ranks import lanes
from gpuviz.analysis.ranks.calls.clocks import offsets
from gpuviz.analysis.ranks.calls.matching import Group, MatchedCalls
from gpuviz.analysis.ranks.lanes import Lane
from gpuviz.core.array_types import Mask
from gpuviz.terminal import printable
from gpuviz.units import SECOND
from gpuviz.views import palette
from gpuviz.views.drawing import style
from gpuviz.views.drawing.time_axis import TimeAxis
from gpuviz.views.frames import Outline
from gpuviz.views.state.focus import Call, Focus
from gpuviz.views.state.scene import Scene

from .call_table import FIELDS, call_table

HEIGHT = style.PANEL_HEIGHT - 28
MOST_LANES = 20
_LABEL = "Collectives over time. Up and Down select the call at the cursor in each lane"


def _chosen_lanes(scene: Scene, matched: MatchedCalls) -> tuple[list[tuple[int, Group]], int]:
    """The lanes to draw, and how many exist. The selected call, blamed ranks and the selected rank come first."""
    every, call, own = lanes.every_lane(matched), scene.focus.call, scene.trace.rank
    blamed = {rank for finding in scene.findings for rank in finding.ranks[: MOST_LANES // 4]}
    named = {finding.details.get("group") for finding in scene.findings}

    def precedence(lane: tuple[int, Group]) -> tuple[bool, bool, bool, int]:
        rank, group = lane
        is_near = rank == own or rank in blamed
        is_selected = call is not None and group.name == call.group and (is_near or rank == call.rank)
        return not is_selected, not (is_near and group.name in named), not is_near, abs(rank - own)

    order = {
        (rank, group): (rank, len(group.name), group.name) for rank, group in sorted(every, key=precedence)[:MOST_LANES]
    }
    return sorted(order, key=order.__getitem__), len(every)


def part_of(call: Call, lane: Lane) -> Mask:
    """A mask of the calls in a lane that belong to the selected collective."""
    if call.message is None:
        return (lane.calls["sequence"] == call.sequence) & ~lane.is_message
    return (lane.calls["id"] == call.message) & (lane.rank == call.rank)


def _set_boxes(source: Any, boxes: Sequence[tuple[float, ...]]) -> None:
    style.set_data(source, **{name: [box[i] for box in boxes] for i, name in enumerate(style.SIDES)})


class Lanes:
    def __init__(self, focus: Focus, axis: TimeAxis) -> None:
        self._focus = focus
        self.root = plot = axis.plot(HEIGHT, _LABEL, sizes=False, name="lanes-plot")
        self._spans = style.source(*style.SIDES, "state", "alpha", "call", name="lanes")
        self._calls, self._kinds = style.source(*FIELDS, name="calls"), style.source("json", name="call-kinds")
        self._pauses = style.source(*style.SIDES, name="pauses")
        self._absences = style.source(*style.SIDES, name="absences")
        self.outlines = style.source(*style.SIDES, name="highlight")
        colour = linear_cmap("state", palette.LANE_STATES, -0.5, len(palette.LANE_STATES) - 0.5)
        pauses = style.boxes(plot, self._pauses, palette.PENDING, palette.PENDING, fill_alpha=0.55, line_alpha=0.55)
        hatching: dict[str, Any] = {"hatch_pattern": "/", "hatch_color": palette.ALARM, "hatch_scale": 7}
        absences = style.boxes(plot, self._absences, None, palette.ALARM, **hatching)
        spans = style.boxes(plot, self._spans, colour, colour, fill_alpha="alpha", line_alpha="alpha", line_width=0.7)
        style.boxes(plot, self.outlines, None, palette.CURSOR, line_width=2)
        style.tooltip(plot, spans, "ranks.call", calls=self._calls, kinds=self._kinds)
        style.tooltip(plot, pauses, "ranks.pause")
        style.tooltip(plot, absences, "ranks.absence")
        plot.yaxis.ticker = models.FixedTicker(ticks=[])
        plot.yaxis.formatter = models.CustomJSTickFormatter(args={"labels": []}, code="return labels[tick] ?? ''")
        plot.on_event(events.Tap, lambda event: self.select(event.x, event.y))
        self._lanes: list[Lane] = []
        self._ahead = 0
        self.shown = self.total = 0

    def draw(self, scene: Scene, matched: MatchedCalls, most_calls: int) -> None:
        """If the lanes hold more than `most_calls` calls in all, they are drawn in bins and not one by one."""
        chosen, self.total = _chosen_lanes(scene, matched)
        self._ahead, self.shown = scene.ahead, len(chosen)
        start, end, origin = (time - scene.ahead for time in (scene.start, scene.end, scene.origin))
        self._lanes = [lanes.lane(matched, rank, group, start, end) for rank, group in chosen]
        singly = sum(len(lane.calls) for lane in self._lanes) <= most_calls
        parts: list[tuple[ArrayLike, ...]] = [tuple(np.zeros((len(self._spans.data), 0)))]
        first, scale = 0, scene.scale.shifted(-scene.ahead)
        for row, lane in enumerate(self._lanes):
            if singly:
                left, right, state, call = lanes.spans(lane)
                alpha, call, first = np.ones(len(call)), call + first, first + len(lane.calls)
            else:
                pieces = scale.pieces(start, end, max(scene.focus.width // 5, 50))
                binned = [lanes.binned_spans(lane, a, b, bins) for a, b, bins in pieces if (a, b) not in scale.folds]
                left, right, state, alpha = map(np.concatenate, zip(*binned or [lanes.NO_SPANS], strict=True))
                call = np.full(len(left), -1)
            half = np.where(state == lanes.QUEUED, 0.12, 0.38)
            parts.append(
                (
                    scale.position(left) / SECOND,
                    scale.position(right) / SECOND,
                    row - half,
                    row + half,
                    state,
                    alpha,
                    call,
                )
            )
        kinds = (float, float, np.float32, np.float32, np.uint8, np.float32, np.int32)
        columns = zip(self._spans.data, zip(*parts, strict=True), kinds, strict=True)
        style.set_data(self._spans, **{name: np.concatenate(values).astype(kind) for name, values, kind in columns})
        # An exported page cannot ask for a call's details later, so it gets them all now.
        table = call_table(matched, self._lanes if singly else [], origin, detailed=self._focus.exporting)
        style.set_data(self._calls, **table.columns)
        style.set_data(self._kinds, json=list(map(json.dumps, table.kinds)))
        self._draw_pauses(scene, matched, start, end)
        self._draw_absences(scene, matched)
        several = len({group for _, group in chosen}) > 1
        labels = {
            row: f"{rank} · g{group.name[:5]}" if several else f"rank {rank}"
            for row, (rank, group) in enumerate(chosen)
        }
        self.root.y_range.update(start=max(len(chosen), 4) - 0.5, end=-0.5)
        self.root.yaxis[0].ticker.ticks = list(labels)
        self.root.yaxis[0].formatter.args = {"labels": [printable(label) for label in labels.values()]}

    def _draw_pauses(self, scene: Scene, matched: MatchedCalls, start: int, end: int) -> None:
        boxes: list[tuple[float, ...]] = []
        for row, lane in enumerate(self._lanes):
            ahead = offsets(matched.run)[lane.rank]
            pauses = matched.members[lane.rank].trace.notes.pauses.between(start + ahead, end + ahead + SECOND)
            longest = pauses[np.sort(np.argsort(pauses["start"] - pauses["time"])[:100])].tolist()
            shift = scene.ahead - ahead
            boxes += [(scene.seconds(a + shift), scene.seconds(b + shift), row - 0.25, row + 0.25) for b, a in longest]
        _set_boxes(self._pauses, boxes)

    def _draw_absences(self, scene: Scene, matched: MatchedCalls) -> None:
        """A wait is drawn only once it is a finding, since a running job is nearly always waiting for some rank."""
        boxes = [
            (scene.seconds(since + scene.ahead), scene.seconds(until + scene.ahead), row - 0.38, row + 0.38)
            for row, lane in enumerate(self._lanes if any(each.kind == "hang" for each in scene.findings) else ())
            for since, until in lanes.absences(matched, lane)
        ]
        _set_boxes(self._absences, boxes)

    def selected_outlines(self, scene: Scene) -> list[Outline]:
        """Where the selected collective lies in each lane."""
        call, outlines = self._focus.call, list[Outline]()
        for row, lane in enumerate(self._lanes):
            if call and lane.group.name == call.group and call.rank in lane.group.members:
                part = lane.only(part_of(call, lane))
                starts, ends = (scene.seconds(times + scene.ahead).tolist() for times in (part.issued, part.ended))
                outlines += [Outline(row=row, start=start, end=end) for start, end in zip(starts, ends, strict=True)]
        return outlines

    def select(self, x: float | None, y: float | None) -> None:
        """Select the call that is nearest to that place on the plot."""
        row = -1 if x is None or y is None else round(y)
        if not 0 <= row < len(self._lanes) or not len((lane := self._lanes[row]).calls):
            return self._focus.set(call=None)
        time = self._focus.time(x or 0) - self._ahead
        away = np.maximum(np.maximum(lane.started - time, time - lane.ended), 0)
        index = int(np.lexsort((lane.ended, away))[0])
        call = lane.calls[index]
        message = int(call["id"]) if lane.is_message[index] else None
        return self._focus.set(call=Call(lane.rank, lane.group.name, int(call["sequence"]), message))
