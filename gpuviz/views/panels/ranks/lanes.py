"""Draws collectives as a lane for each rank and group, on the same time axis as the memory timeline."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from bokeh import events, models
from bokeh.transform import linear_cmap
from numpy.typing import ArrayLike

from gpuviz.analysis.ranks import lanes, marks
from gpuviz.analysis.ranks.calls.clocks import offsets
from gpuviz.analysis.ranks.calls.matching import MatchedCalls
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
from .lane_choice import LaneKey, chosen_lanes, lane_labels

HEIGHT = style.PANEL_HEIGHT - 28
_HALF = 0.41  # Of a call's height, in lanes.
_LABEL = "Collectives over time. Up and Down select the call at the cursor in each lane"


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
        self.spans = style.source(*style.SIDES, "state", "alpha", "call", name="lanes")
        self.calls, self.kinds = style.source(*FIELDS, name="calls"), style.source("json", name="call-kinds")
        self._pauses = style.source(*style.SIDES, name="pauses")
        self.marks = style.source(*style.SIDES, "kind", "hatch", "text", name="lane-marks")
        self.labels = style.source("left", "middle", "label", "colour", name="lane-labels")  # The browser fills it.
        self.outlines = style.source(*style.SIDES, name="highlight")
        colour = linear_cmap("state", palette.LANE_STATES, -0.5, len(palette.LANE_STATES) - 0.5)
        pauses = style.boxes(plot, self._pauses, palette.PENDING, palette.PENDING, fill_alpha=0.55, line_alpha=0.55)
        spans = style.boxes(plot, self.spans, colour, colour, fill_alpha="alpha", line_alpha="alpha", line_width=0.7)
        colour = linear_cmap("kind", palette.LANE_MARKS, -0.5, len(palette.LANE_MARKS) - 0.5)
        hatching: dict[str, Any] = {
            "hatch_pattern": "hatch",
            "hatch_color": "#000",
            "hatch_alpha": 0.12,
            "hatch_scale": 8,
        }
        marked = style.boxes(plot, self.marks, colour, colour, line_width=1.5, **hatching)
        style.labels(plot, self.labels, "colour")
        style.boxes(plot, self.outlines, None, palette.CURSOR, line_width=2)
        style.tooltip(plot, spans, "ranks.call", calls=self.calls, kinds=self.kinds)
        style.tooltip(plot, pauses, "ranks.pause")
        style.tooltip(plot, marked, "ranks.mark")
        axis.add_marks(plot, folds_behind=True)
        plot.yaxis.ticker = models.FixedTicker(ticks=[])
        plot.yaxis.formatter = models.CustomJSTickFormatter(args={"labels": []}, code="return labels[tick] ?? ''")
        plot.on_event(events.Tap, lambda event: self.select(event.x, event.y))
        self._lanes: list[Lane] = []
        self._ahead = 0
        self.chosen: list[LaneKey] = []
        self.total = 0

    def draw(self, scene: Scene, matched: MatchedCalls, most_calls: int) -> None:
        """If the lanes hold more than `most_calls` calls in all, they are drawn in bins and not one by one."""
        hang = marks.hang_marks(matched, scene.findings)
        chosen, self.total = chosen_lanes(matched, scene.findings, hang, scene.trace.rank, scene.focus.call)
        self._ahead, self.chosen = scene.ahead, chosen
        start, end, origin = (time - scene.ahead for time in (scene.start, scene.end, scene.origin))
        self._lanes = [lanes.lane(matched, rank, group, start, end) for rank, group in chosen]
        singly = sum(len(lane.calls) for lane in self._lanes) <= most_calls
        parts: list[tuple[ArrayLike, ...]] = [tuple(np.zeros((len(self.spans.data), 0)))]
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
            half = np.where(state == lanes.QUEUED, 0.12, _HALF)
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
        columns = zip(self.spans.data, zip(*parts, strict=True), kinds, strict=True)
        style.set_data(self.spans, **{name: np.concatenate(values).astype(kind) for name, values, kind in columns})
        # An exported page cannot ask for a call's details later, so it gets them all now.
        table = call_table(matched, self._lanes if singly else [], origin, detailed=self._focus.exporting)
        style.set_data(self.calls, **table.columns)
        style.set_data(self.kinds, json=list(map(json.dumps, table.kinds)))
        self._draw_pauses(scene, matched, start, end)
        delays = marks.delay_marks(matched, scene.findings, {rank for rank, _ in chosen}, (start, end), most_calls // 4)
        self._draw_marks(scene, hang + delays)
        self.root.y_range.update(start=max(len(chosen), 4) - 0.5, end=-0.5)
        self.root.yaxis[0].ticker.ticks = list(range(len(chosen)))
        self.root.yaxis[0].formatter.args = {"labels": [printable(label) for label in lane_labels(matched, chosen)]}

    def _draw_pauses(self, scene: Scene, matched: MatchedCalls, start: int, end: int) -> None:
        boxes: list[tuple[float, ...]] = []
        for row, lane in enumerate(self._lanes):
            ahead = offsets(matched.run)[lane.rank]
            notes = (member := matched.members[lane.rank]).trace.notes
            # Imports collect garbage all the time, and delay no step.
            began = max([0, *notes.calls.rows["time"][:1].tolist(), *member.calls["issued_at"][:1].tolist()])
            pauses = notes.pauses.between(start + ahead, end + ahead + SECOND)
            pauses = pauses[pauses["start"] >= began]
            longest = pauses[np.sort(np.argsort(pauses["start"] - pauses["time"])[:100])].tolist()
            shift = scene.ahead - ahead
            boxes += [(scene.seconds(a + shift), scene.seconds(b + shift), row - 0.25, row + 0.25) for b, a in longest]
        _set_boxes(self._pauses, boxes)

    def _draw_marks(self, scene: Scene, every: list[marks.Mark]) -> None:
        rows = {(lane.rank, lane.group): row for row, lane in enumerate(self._lanes)}
        # The guilty come last, so that they are drawn on top.
        shown = sorted((mark for mark in every if (mark.rank, mark.group) in rows), key=lambda mark: -mark.kind)
        row = np.array([rows[mark.rank, mark.group] for mark in shown], float)
        left, right = (
            scene.seconds(np.array([getattr(mark, edge) for mark in shown], np.int64) + scene.ahead)
            for edge in ("start", "end")
        )
        style.set_data(
            self.marks,
            **{"left": left, "right": right, "top": row - _HALF, "bottom": row + _HALF},
            kind=np.array([mark.kind for mark in shown], np.uint8),
            hatch=["/" if mark.kind in (marks.GUILTY_ABSENT, marks.HELD_UP_ABSENT) else " " for mark in shown],
            text=[printable(mark.text) for mark in shown],
        )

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
