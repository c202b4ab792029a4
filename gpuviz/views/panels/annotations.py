"""Marks cells, named ranges, optimizer steps, OOMs and inexact spans on the timeline."""

from __future__ import annotations

from typing import Any

import numpy as np
from bokeh import models

from gpuviz.terminal import printable
from gpuviz.units import format_size
from gpuviz.views import style
from gpuviz.views.focus import Scene
from gpuviz.views.palette import ALARM, INK

LANE = 0.075  # A share of the plot's height.
LANES = 3
CHARACTER_PX = 6.4
MOST_RANGES = 200


def clipped(label: str, pixels: float) -> str:
    room = int((pixels - 6) / CHARACTER_PX)
    return label if len(label) <= room else label[: room - 1] + "…" if room > 3 else ""


class Annotations:
    def __init__(self, plot: Any) -> None:
        plot.extra_y_ranges = {"share": models.Range1d(0, 1)}
        over = {"y_range_name": "share"}
        self._ranges = models.ColumnDataSource(
            {name: [] for name in ("left", "right", "top", "bottom", "middle", "label", "name", "length")},
            name="ranges",
        )
        self._steps = models.ColumnDataSource({"x": []}, name="steps")
        self._ooms = models.ColumnDataSource({"x": [], "text": []}, name="ooms")
        self._gaps = models.ColumnDataSource({"left": [], "right": [], "text": []})

        ranges = style.boxes(plot, self._ranges, INK, INK, fill_alpha=0.16, line_alpha=0.4, **over)
        style.labels(plot, self._ranges, INK, **over)
        step = models.Scatter(
            x="x", y=0.012, marker="triangle", size=6, fill_color="white", line_color="#333", line_width=0.6
        )
        plot.add_glyph(self._steps, step, **over)
        gaps = style.boxes(plot, self._gaps, None, ALARM, top=1, bottom=0, hatch_pattern="/", hatch_color=ALARM, **over)
        plot.add_glyph(self._ooms, models.VSpan(x="x", line_color=ALARM, line_width=1.5))
        cross = models.Scatter(x="x", y=0.88, marker="x", size=11, line_width=3, line_color=ALARM)
        ooms = plot.add_glyph(self._ooms, cross, **over)
        style.tooltip(plot, [ranges], "return `${row.name}\\n${duration(row.length)}`")
        for renderer in (gaps, ooms):
            style.tooltip(plot, [renderer], "return row.text")

    def draw(self, scene: Scene, width: int) -> None:
        notes, pixel = scene.trace.notes, (scene.end - scene.start) / width
        self._draw_ranges(scene, pixel)
        steps = notes.steps.between(scene.start, scene.end)["time"]
        if len(steps) or len(self._steps.data["x"]):
            self._steps.data = {"x": scene.seconds(steps[:: max(1, -(-len(steps) * 8 // width))])}
        ooms = {
            (oom.time - scene.start) // (4 * pixel): oom for oom in notes.ooms if oom.device == scene.device
        }.values()
        style.set_data(
            self._ooms,
            x=[scene.seconds(oom.time) for oom in ooms],
            text=[
                f"Out of memory: {format_size(oom.requested)} refused\n{scene.owners[oom.owner].summary}"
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
        spans = [(s, max(s.start, scene.start), min(s.end or scene.latest, scene.end)) for s in notes.ranges.values()]
        spans = sorted((span for span in spans if span[2] - span[1] >= pixel), key=lambda span: span[1] - span[2])
        columns: dict[str, list[Any]] = {name: [] for name in self._ranges.data}
        lane_ends = np.zeros(LANES, np.int64)
        for span, start, end in sorted(spans[:MOST_RANGES], key=lambda span: (span[1], -span[2])):
            if not (free := np.flatnonzero(lane_ends <= start)).size:
                continue
            lane_ends[free[0]], top = end, 1 - LANE * int(free[0])
            label = f"[{span.name}]" if span.kind == "cell" else printable(span.name)
            cell = notes.cells.get(int(span.name)) if span.kind == "cell" else None
            source = cell.source.strip().splitlines() if cell else []
            values = (
                *(scene.seconds(start), scene.seconds(end), top, top - LANE * 0.92, top - LANE / 2),
                clipped(
                    f"{label} {source[0]}" if source and end - start > 90 * pixel else label, (end - start) / pixel
                ),
                "\n".join([f"cell {label}" if source else label, *(line[:80] for line in source[:6])]),
                ((span.end or scene.latest) - span.start) / 1e9,
            )
            for column, value in zip(columns.values(), values, strict=True):
                column.append(value)
        style.set_data(self._ranges, **columns)
