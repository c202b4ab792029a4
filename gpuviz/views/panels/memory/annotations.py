"""Marks cells, named ranges, optimizer steps, OOMs and inexact spans on the timeline."""

from __future__ import annotations

from typing import Any

import numpy as np
from bokeh import models

from gpuviz.terminal import printable
from gpuviz.units import format_size
from gpuviz.views.drawing import style
from gpuviz.views.palette import ALARM, INK
from gpuviz.views.state.scene import Scene

LANE = 0.075  # A share of the plot's height.
LANES = 3
MOST_RANGES = 200


class Annotations:
    def __init__(self, plot: Any) -> None:
        plot.extra_y_ranges = {"share": models.Range1d(0, 1)}
        over = {"y_range_name": "share"}
        self.ranges = models.ColumnDataSource(
            {
                name: []
                for name in ("left", "right", "top", "bottom", "middle", "label", "name", "length", "first", "last")
            },
            name="ranges",
        )
        labels = style.source("left", "middle", "label", name="range-labels")  # The script fits them in.
        self._steps = models.ColumnDataSource({"x": []}, name="steps")
        self._ooms = models.ColumnDataSource({"x": [], "moment": [], "text": []}, name="ooms")
        phases = style.source(*style.SIDES, name="phases")
        self.parts = {"ranges": self.ranges, "labels": labels, "phases": phases, "ooms": self._ooms}
        self.parts["steps"] = self._steps
        self._gaps = models.ColumnDataSource({"left": [], "right": [], "text": []})

        ranges = style.boxes(plot, self.ranges, INK, INK, fill_alpha=0.16, line_alpha=0.4, **over)
        style.boxes(plot, phases, INK, None, fill_alpha=0.16, **over)  # An outline would cross a name that overhangs.
        for side in ("left", "right"):
            edge = models.Segment(x0=side, x1=side, y0=0, y1="bottom", line_color=INK, line_dash="dotted")
            plot.add_glyph(phases, edge, **over)
        style.labels(plot, labels, INK, **over)
        step = models.Scatter(
            x="x", y=0.012, marker="triangle", size=6, fill_color="white", line_color="#333", line_width=0.6
        )
        plot.add_glyph(self._steps, step, **over)
        gaps = style.boxes(plot, self._gaps, None, ALARM, top=1, bottom=0, hatch_pattern="/", hatch_color=ALARM, **over)
        plot.add_glyph(self._ooms, models.VSpan(x="x", line_color=ALARM, line_width=1.5))
        cross = models.Scatter(x="x", y=0.88, marker="x", size=11, line_width=3, line_color=ALARM)
        ooms = plot.add_glyph(self._ooms, cross, level="overlay", **over)  # The cursor often rests on it.
        style.tooltip(plot, ranges, "timeline.range")
        for renderer in (gaps, ooms):
            style.tooltip(plot, renderer, "timeline.incident")

    def draw(self, scene: Scene, width: int) -> None:
        notes, pixel = scene.trace.notes, (scene.seconds(scene.end) - scene.seconds(scene.start)) / width
        self._draw_ranges(scene, pixel)
        steps = notes.steps.between(scene.start, min(scene.end, scene.latest))["time"]
        style.set_data(self._steps, x=scene.seconds(steps[:: max(1, -(-len(steps) * 8 // width))]))
        shown = (oom for oom in notes.ooms if oom.device == scene.device and oom.time <= scene.latest)
        ooms = {scene.seconds(oom.time) // (4 * pixel): oom for oom in shown}.values()
        style.set_data(
            self._ooms,
            x=[scene.seconds(oom.time) for oom in ooms],
            moment=[oom.time - scene.origin for oom in ooms],
            text=[
                f"Out of memory, allocating {format_size(oom.requested)}\n{scene.owners[oom.owner].summary}"
                for oom in ooms
            ],
        )
        gaps = [gap for gap in notes.gaps if gap.device == scene.device][-MOST_RANGES:]
        style.set_data(
            self._gaps,
            left=[scene.seconds(gap.start) for gap in gaps],
            right=[scene.seconds(gap.end) for gap in gaps],
            text=[
                f"Inexact: {gap.dropped:,} events were dropped"
                if gap.dropped
                else "Inexact: events are missing or did not add up"
                for gap in gaps
            ],
        )

    def _draw_ranges(self, scene: Scene, pixel: float) -> None:
        notes = scene.trace.notes
        ranges, last = list(notes.ranges.values()), min(scene.end, scene.latest)
        times = np.array([(span.start, span.end or last) for span in ranges], np.int64).reshape(-1, 2)
        lefts, rights = scene.seconds(times.clip(scene.start, max(last, scene.start))).T
        widths = rights - lefts
        # A cell is drawn however short it is, so that it can be clicked.
        visible = (widths >= pixel) | ((widths > 0) & np.array([span.kind == "cell" for span in ranges], bool))
        widest = np.flatnonzero(visible)[np.argsort(-widths[visible], kind="stable")[:MOST_RANGES]]
        columns: dict[str, list[Any]] = {name: [] for name in self.ranges.data}
        lane_ends = np.full(LANES, -np.inf)
        for index in widest[np.lexsort((-rights[widest], lefts[widest]))].tolist():
            span, start, end = ranges[index], float(lefts[index]), float(rights[index])
            if not (free := np.flatnonzero(lane_ends <= start)).size:
                continue
            lane_ends[free[0]], top = end, 1 - LANE * int(free[0])
            label = f"[{span.name}]" if span.kind == "cell" else printable(span.name)
            cell = notes.cells.get(int(span.name)) if span.kind == "cell" else None
            source = cell.source.strip().splitlines() if cell else []
            values = (
                *(start, end, top, top - LANE * 0.92, top - LANE / 2),
                f"{label} {source[0][:80]}" if source and end - start > 90 * pixel else label,
                "\n".join([f"cell {label}" if source else label, *(line[:80] for line in source[:6])]),
                (min(span.end or scene.latest, scene.latest) - span.start) / 1e9,
                # `left` and `right` are cut to the screen, and these are not.
                *(scene.seconds(span.start), scene.seconds(min(span.end or scene.latest, scene.latest))),
            )
            for column, value in zip(columns.values(), values, strict=True):
                column.append(value)
        style.set_data(self.ranges, **columns)
