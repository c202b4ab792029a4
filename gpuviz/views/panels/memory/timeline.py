"""The timeline: memory over time, stacked by owner. When it is zoomed in, each allocation is a shape of its own."""

from __future__ import annotations

from typing import Any

import numpy as np
from bokeh import events, models
from bokeh.transform import linear_cmap

from gpuviz.analysis.attribution.owners import GROUPINGS
from gpuviz.analysis.blocks import timeline
from gpuviz.analysis.blocks.ledger import driver_at, outside_torch
from gpuviz.analysis.blocks.timeline import Columns
from gpuviz.core import BLOCK, NEVER
from gpuviz.core.array_types import Blocks
from gpuviz.units import SECOND
from gpuviz.views.drawing import style
from gpuviz.views.drawing.renderer import Action, Renderer
from gpuviz.views.drawing.time_axis import TimeAxis
from gpuviz.views.frames import Empty
from gpuviz.views.palette import ALARM, INK, OUTSIDE, OWNERS, ROLE_SLOTS
from gpuviz.views.picture_frames import Band, Singles, TimelineFrame
from gpuviz.views.state.focus import Focus
from gpuviz.views.state.scene import Scene

from .annotations import Annotations
from .what_if import WhatIf

STACKINGS = (*GROUPINGS, "role")
HEIGHT = 250
WIDTHS = 200, 1600  # The fewest and the most pixels that are sampled across the screen.
STEADINESS_GRADES = 4


def bands(scene: Scene, columns: Columns) -> list[Band]:
    """Steady groups go at the bottom, so that they are not pushed up and down by the others."""
    highest = np.maximum(columns.stacked.max(axis=0, initial=0), 1)
    steadiness = np.round(STEADINESS_GRADES * columns.stacked.mean(axis=0) / highest)
    names, slots, groups = scene.palette.grouping.names, scene.palette.slots, columns.groups.tolist()
    height = [list(ROLE_SLOTS).index(names[group]) for group in groups] if scene.palette.is_fixed else -steadiness
    order = sorted(range(len(groups)), key=lambda band: (height[band], names[groups[band]]))
    return [Band(name=names[groups[band]], slot=slots[groups[band]], bytes=columns.stacked[:, band]) for band in order]


def _singles(scene: Scene, found: timeline.Singles) -> Singles:
    blocks, first = found.blocks, found.live.argmax(axis=1)
    known = (blocks["allocated_at"] > 0) & (blocks["free_requested_at"] != NEVER)
    return Singles(
        size=blocks["size"],
        slot=scene.slots(blocks),
        first=first,
        end=first + found.live.sum(axis=1),
        life=np.where(known, (blocks["free_requested_at"] - blocks["allocated_at"]) / SECOND, -1),
        summary=[scene.owners[number].summary for number in blocks["owner"].tolist()],
    )


def _add_glyphs(plot: Any, folds: Any) -> dict[str, Any]:
    """Returns the sources and the limit's line, as the parts that the script fills in."""
    by_slot = [f"{name}{slot}" for slot in range(len(OWNERS)) for name in ("low", "high", "bytes")]
    by_slot += ["outside_low", "outside_high"]
    columns = style.step_source(
        "x", "next", "allocated", "reserved", "outside", "hover", *by_slot, name="timeline-columns"
    )
    pieces = style.source(*style.SIDES, "slot", "alpha", "edge", "block", "life", "summary", name="timeline-singles")
    names = style.source("slot", "name", name="legend")
    style.band(plot, columns, "outside_low", "outside_high", OUTSIDE)
    for slot, colour in enumerate(OWNERS):
        style.band(plot, columns, f"low{slot}", f"high{slot}", colour)
    drawn = style.boxes(plot, pieces, linear_cmap("slot", OWNERS, -0.5, len(OWNERS) - 0.5), None, fill_alpha="alpha")
    edge = models.Segment(x0="left", y0="top", x1="right", y1="top", line_alpha="edge", line_width=0.6)
    plot.add_glyph(pieces, edge)
    plot.add_glyph(columns, models.Step(x="x", y="reserved", mode="after", line_color=INK, line_width=1.5))
    cover = style.boxes(plot, columns, None, None, left="x", right="next", top="hover", bottom=0)
    style.tooltip(plot, cover, "timeline.column", legend=names, folds=folds)
    style.tooltip(plot, drawn, "timeline.single")
    plot.add_layout(limit := models.Span(dimension="width", line_color=ALARM, line_dash="dashed", visible=False))
    return {"columns": columns, "pieces": pieces, "names": names, "limit": limit}


class TimelinePanel:
    def __init__(self, focus: Focus, axis: TimeAxis) -> None:
        self._focus = focus
        self._scene: Scene | None = None
        self._single_blocks: Blocks = np.zeros(0, BLOCK)
        plot = axis.plot(HEIGHT, "Memory over time", toolbar_location="right", name="timeline")
        # A plot that is hidden has no width.
        plot.on_change(
            "inner_width", lambda attr, old, new: focus.set(width=int(np.clip(new, *WIDTHS))) if new else None
        )
        parts = _add_glyphs(plot, axis.folds)
        self._annotations, self._what_if = Annotations(plot), WhatIf(focus, plot)
        self._stack_by = style.Switch(
            [name.title() for name in STACKINGS], lambda i: focus.set(stack_by=STACKINGS[i]), name="stack-by"
        )
        hint, legend = style.filler("timeline-hint"), style.details("timeline-legend")
        verdict = style.div(name="what-if-verdict", visible=False, margin=(0, 0, 2, style.AXIS_WIDTH))
        controls = style.controls(
            hint,
            self._what_if.menu,
            self._stack_by.root,
            style.button("Peak", self._go_to_peak, "peak"),
            style.button("Show all", axis.show_everything, "show-all"),
            margin=(6, 0, 0, 0),
        )
        parts |= {"plot": plot, "hint": hint, "legend": legend, "verdict": verdict}
        parts |= {"ranges": self._annotations.ranges, "labels": self._annotations.labels, "folds": axis.folds}
        content = style.column(controls, style.beside(plot, legend), verdict)
        self._renderer = Renderer("timeline", content, parts, self._select, empty_height=None)
        plot.js_on_event(events.Tap, self._renderer.script)
        plot.js_on_change("inner_width", self._renderer.script)
        self.root = self._renderer.root
        self._renderer.show(Empty(empty="no_recording"))

    def draw(self, scene: Scene) -> None:
        self._scene, columns = scene, scene.columns
        if columns is None or scene.device is None:
            return self._renderer.show(Empty(empty="nothing_yet" if scene.run.live else "no_memory"))
        self._stack_by.draw(STACKINGS.index(scene.focus.stack_by))
        self._annotations.draw(scene, scene.focus.width)
        singles = timeline.singles(scene.trace, scene.device, scene.start, min(scene.end, scene.latest), columns)
        self._single_blocks = singles.blocks if singles else np.zeros(0, BLOCK)
        return self._renderer.show(
            TimelineFrame(
                start=scene.seconds(scene.start),
                end=scene.seconds(scene.end),
                latest=scene.seconds(scene.latest),
                cursor=scene.seconds(scene.cursor),
                elapsed=(scene.cursor - scene.origin) / SECOND,
                zoomed=scene.focus.window is not None,
                on_gpu=scene.device >= 0,
                allocated=columns.allocated,
                reserved=columns.reserved,
                outside=outside_torch(scene.trace, scene.device, scene.edges(len(columns.time))[:-1]),
                bands=bands(scene, columns),
                singles=_singles(scene, singles) if singles else None,
                limit=driver_at(scene.trace, scene.device, scene.cursor).limit,
                prediction=self._what_if.draw(scene, len(columns.time)),
            )
        )

    def _go_to_peak(self) -> None:
        if self._scene and self._scene.totals:
            peak, window = self._scene.totals.peak_at, self._focus.window
            start, end = window or (peak, peak)
            if not start <= peak <= end:
                half = (end - start) // 2
                window = peak - half, peak + half
            self._focus.set(cursor=peak, block=None, window=window)

    def _select(self, action: Action) -> None:
        """Select the allocation that was clicked, and put the cursor at the nearest moment of its life."""
        for block in self._single_blocks[action["single"] :][:1]:
            cursor = max(self._focus.time(action["x"]), int(block["allocated_at"]))
            self._focus.select(block=block, cursor=min(cursor, int(block["free_requested_at"]) - 1))
