"""The timeline: memory over time, stacked by role or owner. Large allocations are outlined, if they are few."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
from bokeh import events, models

from gpuviz.analysis.attribution.owners import GROUPINGS, Author, Owners
from gpuviz.analysis.blocks import timeline
from gpuviz.analysis.blocks.grouping import Grouping
from gpuviz.analysis.blocks.ledger import outside_torch
from gpuviz.analysis.blocks.timeline import Columns
from gpuviz.core import BLOCK, NEVER
from gpuviz.core.array_types import Blocks
from gpuviz.units import SECOND
from gpuviz.views.drawing import style
from gpuviz.views.drawing.renderer import Action, Renderer
from gpuviz.views.drawing.time_axis import TimeAxis
from gpuviz.views.frames import Empty
from gpuviz.views.palette import ALARM, INK, OUTSIDE, OWNERS, ROLE_SLOTS
from gpuviz.views.picture_frames import AtCursor, Band, Singles, TimelineFrame
from gpuviz.views.state.capacity import capacity
from gpuviz.views.state.focus import Focus
from gpuviz.views.state.one_step import one_step
from gpuviz.views.state.scene import Scene

from .annotations import Annotations
from .what_if import WhatIf

STACKINGS = ("role", *GROUPINGS)
HEIGHT = 250
WIDTHS = 200, 1600  # The fewest and the most pixels that are sampled across the screen.
STEADINESS_GRADES = 4
# A library's own variables mean nothing to the user.
_TARGET = re.compile(r"^(?:return |\w+(?:, \w+)* = )?(?:self\.)?")


def caption(owners: Owners, lines: Grouping, group: int) -> str:
    """A caption for a line, since a library's file and line number mean little to the user."""
    members = (owners[number] for number in np.flatnonzero(lines.of_owner == group).tolist())
    if (first := next(members, None)) is None:
        return ""
    if first.code:
        return _TARGET.sub("", first.code) if first.inner and first.inner.author is Author.LIBRARY else first.code
    if first.folded_module and all(other.folded_module == first.folded_module for other in members):
        return first.folded_module
    function = first.inner.function if first.inner and first.inner != first.site else ""
    return "" if function == "forward" else function  # Every module has a function of that name.


def bands(scene: Scene, columns: Columns) -> list[Band]:
    """Steady groups go at the bottom, so that they are not pushed up and down by the others."""
    highest = np.maximum(columns.stacked.max(axis=0, initial=0), 1)
    steadiness = np.round(STEADINESS_GRADES * columns.stacked.mean(axis=0) / highest)
    names, slots, groups = scene.palette.grouping.names, scene.palette.slots, columns.groups.tolist()
    height = [list(ROLE_SLOTS).index(names[group]) for group in groups] if scene.palette.is_fixed else -steadiness
    order = sorted(range(len(groups)), key=lambda band: (height[band], names[groups[band]]))
    return [
        Band(
            name=names[groups[band]],
            caption=caption(scene.owners, scene.palette.grouping, groups[band]) if scene.stack_by == "line" else "",
            slot=slots[groups[band]],
            bytes=columns.stacked[:, band],
        )
        for band in order
    ]


def at_cursor(scene: Scene, shown: list[Band]) -> AtCursor | None:
    if scene.held is None:
        return None
    by_name = {scene.palette.grouping.names[group]: size for group, size in scene.held.items()}
    return AtCursor(allocated=sum(by_name.values()), bands=[by_name.get(band["name"], 0) for band in shown])


def _moment(scene: Scene) -> str | None:
    if scene.oom:
        return "oom"
    if scene.follows and scene.focus.cursor is None:
        return "now"
    return "peak" if scene.totals and scene.cursor == scene.totals.peak_at else None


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
    """Returns the sources, the bands and the limit's line, as the parts that the script fills in."""
    by_slot = [f"{name}{slot}" for slot in range(len(OWNERS)) for name in ("low", "high", "bytes")]
    by_slot += ["outside_low", "outside_high"]
    columns = style.step_source(
        "x", "next", "allocated", "reserved", "outside", "hover", *by_slot, name="timeline-columns"
    )
    pieces = style.source(*style.SIDES, "edge", "block", "life", "summary", name="timeline-singles")
    names = style.source("slot", "name", name="legend")
    style.band(plot, columns, "outside_low", "outside_high", OUTSIDE)
    first = len(plot.renderers)
    for slot, colour in enumerate(OWNERS):
        style.band(plot, columns, f"low{slot}", f"high{slot}", colour)
    areas = [renderer.glyph for renderer in plot.renderers[first:]]
    drawn = style.boxes(plot, pieces, None, None)
    edge = models.Segment(x0="left", y0="top", x1="right", y1="top", line_alpha="edge", line_width=0.7)
    plot.add_glyph(pieces, edge)
    plot.add_glyph(columns, models.Step(x="x", y="reserved", mode="after", line_color=INK, line_width=1.5))
    cover = style.boxes(plot, columns, None, None, left="x", right="next", top="hover", bottom=0)
    style.tooltip(plot, cover, "timeline.column", legend=names, folds=folds)
    style.tooltip(plot, drawn, "timeline.single")
    plot.add_layout(limit := models.Span(dimension="width", line_color=ALARM, line_dash="dashed", visible=False))
    return {"columns": columns, "pieces": pieces, "names": names, "limit": limit, "areas": areas}


class TimelinePanel:
    def __init__(self, focus: Focus, axis: TimeAxis) -> None:
        self._focus = focus
        self._scene: Scene | None = None
        self._sampled: tuple[Columns, dict[str, Any]] | None = None
        self._single_blocks: Blocks = np.zeros(0, BLOCK)
        plot = axis.plot(HEIGHT, "Memory over time", toolbar_location="right", name="timeline")
        # A plot that is hidden has no width.
        plot.on_change(
            "inner_width", lambda attr, old, new: focus.set(width=int(np.clip(new, *WIDTHS))) if new else None
        )
        parts = _add_glyphs(plot, axis.folds)
        self._annotations, self._what_if = Annotations(plot), WhatIf(focus, plot)
        axis.add_marks(plot)
        self._stack_by = style.Switch(
            [name.title() for name in STACKINGS], lambda i: focus.set(stack_by=STACKINGS[i]), name="stack-by"
        )
        hint, legend = style.div(name="timeline-hint", styles={"flex": "1 1 60px"}), style.details("timeline-legend")
        verdict = style.div(name="what-if-verdict", visible=False, margin=(4, 0, 0, 0))
        self._one_step = style.button("One step", self._go_to_a_step, "one-step")
        controls = style.controls(
            hint,
            self._what_if.menu,
            self._stack_by.root,
            style.button("Show all", axis.show_everything, "show-all"),
            self._one_step,
            style.button("Peak", self._go_to_peak, "peak"),
            margin=(6, 0, 0, 0),
        )
        parts |= {"plot": plot, "hint": hint, "legend": legend, "verdict": verdict}
        parts |= {**self._annotations.parts, "folds": axis.folds}
        content = style.column(controls, verdict, style.beside(plot, legend))
        self._renderer = Renderer("timeline", content, parts, self._act, empty_height=None)
        plot.js_on_event(events.Tap, self._renderer.script)
        plot.js_on_change("inner_width", self._renderer.script)
        self.root = self._renderer.root
        self._renderer.show(Empty(empty="no_recording"))

    def draw(self, scene: Scene) -> None:
        self._scene, columns = scene, scene.columns
        if columns is None or scene.device is None:
            return self._renderer.show(Empty(empty="nothing_yet" if scene.run.live else "no_memory"))
        self._stack_by.draw(STACKINGS.index(scene.stack_by))
        style.assign(self._one_step, visible=bool(len(scene.trace.notes.steps)))
        if self._sampled is None or self._sampled[0] is not columns:
            self._sampled = columns, self._draw_span(scene, scene.device, columns)
        figures, limit, step = self._sampled[1], capacity(scene.trace, scene.device), scene.focus.step
        return self._renderer.show(
            TimelineFrame(
                start=scene.seconds(scene.start),
                end=scene.seconds(scene.end),
                latest=scene.seconds(scene.latest),
                cursor=scene.seconds(scene.cursor),
                elapsed=(scene.cursor - scene.origin) / SECOND,
                moment=_moment(scene),
                is_held=scene.follows and scene.focus.cursor is not None,
                at_cursor=at_cursor(scene, figures["bands"]),
                phases=[(name, scene.seconds(a), scene.seconds(b)) for name, a, b in (step.phases if step else ())],
                zoomed=scene.focus.window is not None,
                on_gpu=scene.device >= 0,
                allocated=columns.allocated,
                reserved=columns.reserved,
                outside=figures["outside"],
                bands=figures["bands"],
                singles=figures["singles"],
                limit=limit.bytes if limit else None,
                prediction=self._what_if.draw(scene, len(columns.time)),
            )
        )

    def _draw_span(self, scene: Scene, device: int, columns: Columns) -> dict[str, Any]:
        """All that does not depend on the cursor."""
        self._annotations.draw(scene, scene.focus.width)
        singles = timeline.singles(scene.trace, device, scene.start, min(scene.end, scene.latest), columns)
        self._single_blocks = singles.blocks if singles else np.zeros(0, BLOCK)
        return {
            "outside": outside_torch(scene.trace, device, scene.edges(len(columns.time))[:-1]),
            "bands": bands(scene, columns),
            "singles": _singles(scene, singles) if singles else None,
        }

    def _go_to_a_step(self) -> None:
        if (scene := self._scene) and scene.device is not None:
            with scene.run.lock:
                step = one_step(scene.trace, scene.device, scene.latest)
            if step:
                self._focus.set(step=step, window=step.window, cursor=step.peak_at, block=None)

    def _go_to_peak(self) -> None:
        if self._scene and self._scene.totals:
            peak, window = self._scene.totals.peak_at, self._focus.window
            start, end = window or (peak, peak)
            if not start <= peak <= end:
                half = (end - start) // 2
                window = peak - half, peak + half
            self._focus.set(cursor=peak, block=None, window=window)

    def _act(self, action: Action) -> None:
        if "single" in action:
            self._select(action)
        elif self._scene:
            self._focus.set(cursor=self._scene.origin + action["cursor"], block=None)

    def _select(self, action: Action) -> None:
        """Select the allocation that was clicked, and put the cursor at the nearest moment of its life."""
        for block in self._single_blocks[action["single"] :][:1]:
            cursor = max(self._focus.time(action["x"]), int(block["allocated_at"]))
            self._focus.select(block=block, cursor=min(cursor, int(block["free_requested_at"]) - 1))
