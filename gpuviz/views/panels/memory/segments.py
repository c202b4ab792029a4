"""The Segments tab: a map of every segment at the cursor, a picture of addresses over time, and the selected block."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
from bokeh import events, models
from bokeh.transform import linear_cmap

from gpuviz.analysis.blocks import addresses
from gpuviz.analysis.blocks.lifetimes import PENDING_FREE, Layout, layout_at
from gpuviz.analysis.ranks.calls import buffers
from gpuviz.core.array_types import Sizes
from gpuviz.session.cache import Cache, Lag
from gpuviz.session.tables.versions import NOTES, Table
from gpuviz.session.trace import Trace
from gpuviz.views import palette
from gpuviz.views.drawing import style
from gpuviz.views.drawing.renderer import Action, Renderer
from gpuviz.views.drawing.time_axis import TimeAxis
from gpuviz.views.frames import Empty
from gpuviz.views.panels.details import block_details
from gpuviz.views.picture_frames import Buffer, Keeper, Named, Segments, SegmentsFrame, Shapes
from gpuviz.views.state.focus import Focus, MapZoom
from gpuviz.views.state.scene import Scene

from .holders import HoldersButton
from .segment_shapes import free_bytes, heading, holes, keepers, named, of_the_small_pool, place_of, shapes

HEIGHT = style.PANEL_HEIGHT - 28
PICTURE_SHAPE = (HEIGHT - 24, 500)
PICTURE_PANE = 1
ROW_NAME_WIDTH = 92


def why_no_segments(trace: Trace, device: int | None) -> str | None:
    """The reason that this device has no map at any time, if there is one."""
    if device is None:
        return "no_device"
    if device < 0:
        return "cpu"
    if trace.mode == "counters":
        return "counters"
    return None if trace.has_segments(device) else "totals_only"


def _segment_map() -> dict[str, Any]:
    """The map's plot and sources, as the parts that the script fills in."""
    x_range = models.Range1d(0, 1, bounds="auto", syncable=False)
    y_range = models.Range1d(HEIGHT, 0, bounds=(0, HEIGHT), syncable=False)
    label = "Segments at the cursor. Arrow keys select a block, and Escape clears the selection."
    plot = style.plot(HEIGHT, label, x_range=x_range, y_range=y_range, name="segment-map")
    described = ("edge", "colour", "size", "state", "segment_size", "count", "summary", "age", "registered")
    blocks = style.source(*style.SIDES, *described, name="segment-blocks")
    in_use = style.source(*style.SIDES, "call", name="segment-buffers")
    registered = style.source(*style.SIDES, name="segment-registered")
    outlines = style.source(*style.SIDES, "colour", name="segment-outlines")
    headings = style.source("y", "text", name="segment-headings")
    frames = style.source(*style.SIDES, "edge", name="segment-frames")
    request = style.source(*style.SIDES, "fill", "colour", name="segment-request")
    inks = ("#1f2328", "#fff", palette.INK, palette.ALARM)
    labels = style.source("x", "y", "text", *inks, name="segment-labels")
    rows = style.source("y", "text", name="segment-rows")
    pointers = style.source("x", "y", name="segment-pointers")
    colours = (*palette.OWNERS, palette.PENDING, palette.FREE)
    drawn = style.boxes(
        plot,
        blocks,
        linear_cmap("colour", colours, -0.5, len(colours) - 0.5),
        "#000",
        line_width=0.5,
        line_alpha="edge",
    )
    style.boxes(plot, frames, None, palette.INK, line_width=0.8, line_alpha="edge")
    style.boxes(plot, request, "fill", "colour", line_width=1.5)
    style.boxes(plot, in_use, None, "white", hatch_pattern="x", hatch_color="white", hatch_scale=7)
    style.boxes(plot, registered, None, palette.REGISTERED, line_dash="dashed", line_width=1.5)
    style.boxes(plot, outlines, None, "colour", line_width=2)
    plot.add_glyph(headings, models.Text(x=0, y="y", text="text", y_offset=-2, text_color=palette.INK, **style.FONT))
    for ink in inks:  # With a column of colours, BokehJS reads past its end when the labels become fewer.
        plot.add_glyph(
            labels, models.Text(x="x", y="y", text=ink, text_color=ink, text_baseline="middle", **style.FONT)
        )
    pointer = {"marker": "inverted_triangle", "size": 10, "fill_color": palette.ALARM, "line_color": "white"}
    plot.add_glyph(pointers, models.Scatter(x="x", y="y", **pointer))
    row_name = models.CustomJSTickFormatter(
        args={"rows": rows}, code="return rows.data.text[rows.data.y.indexOf(tick)] ?? ''"
    )
    plot.add_layout(style.bare_axis(ticker=(ticker := models.FixedTicker()), formatter=row_name), "left")
    plot.min_border_left = ROW_NAME_WIDTH
    style.tooltip(plot, drawn, "tabs.block", buffers=in_use)
    wheel, pan = models.WheelZoomTool(maintain_focus=False, speed=1 / 300), models.PanTool()
    plot.add_tools(wheel, pan)
    plot.toolbar.update(active_scroll=wheel, active_drag=pan)
    sources = {
        "blocks": blocks,
        "buffers": in_use,
        "registered": registered,
        "outlines": outlines,
        "headings": headings,
    }
    drawn_over = {"frames": frames, "request": request, "labels": labels, "pointers": pointers}
    return {"map": plot, "rows": rows, "ticker": ticker, **sources, **drawn_over}


class SegmentsPanel:
    title: ClassVar[str] = "Segments"

    def __init__(self, focus: Focus, axis: TimeAxis) -> None:
        self._focus = focus
        self._scene: Scene | None = None
        self._cache: Cache | None = None
        self._has_guessed, self._corrections = False, 0  # Shapes with provisional colours are worked out again.
        parts = _segment_map()
        self._picture = axis.plot(HEIGHT, "Addresses over time", name="address-picture")
        self._image = style.source("image", "x", "width", "height", name="addresses")
        colours = ["#00000000", palette.FREE, palette.PENDING, *palette.OWNERS]
        style.image(self._picture, self._image, models.LinearColorMapper(colours, low=-0.5, high=len(colours) - 0.5), 0)
        axis.add_marks(self._picture)
        self._switch = style.Switch(
            ["At the cursor", "Over time"],
            lambda index: focus.set(panes=focus.panes | {"segments": index}),
            [parts["map"], self._picture],
            name="segments-panes",
        )
        parts |= {"summary": style.filler("segment-summary"), "side": style.details("segment-details")}
        parts["picture"] = self._picture
        self._holders = HoldersButton(focus, "block-holders")
        controls = style.controls(self._switch.root, parts["summary"], margin=(6, 0, 4, 0))
        content = style.beside(style.column(controls, parts["map"], self._picture), self._holders.button, parts["side"])
        self._renderer = Renderer("segments", content, parts, self._act)
        for event in (events.Tap, events.RangesUpdate):
            parts["map"].js_on_event(event, self._renderer.script)
        for side in ("inner_width", "inner_height"):
            parts["map"].js_on_change(side, self._renderer.script)
        self.root = self._renderer.root

    def draw(self, scene: Scene, *, everything: bool) -> None:
        self._scene, pane = scene, scene.focus.panes.get("segments", 0)
        self._switch.draw(pane)
        if reason := why_no_segments(scene.trace, scene.device):
            self._renderer.show(Empty(empty=reason))
        elif scene.layout is None or not len(scene.layout.segments):
            self._renderer.show(Empty(empty="trimmed" if scene.layout is None else "nothing_reserved"))
        else:
            narrowed = (everything or pane == PICTURE_PANE) and self._draw_picture(scene)
            self._renderer.show(self._frame(scene, scene.layout, picture_narrowed=narrowed))

    def _frame(self, scene: Scene, layout: Layout, *, picture_narrowed: bool) -> SegmentsFrame:
        trace, grouping, block, zoom = scene.trace, scene.palette.grouping, scene.focus.block, scene.focus.map_zoom
        if self._cache is None or self._cache.versions is not trace.versions:
            self._cache = Cache(trace.versions)
        # Zooming the timeline changes none of this, and so does not go through every block again.
        moment = scene.device, scene.cursor
        # Events after the cursor leave its blocks as they were, but those in the same chunk can change their roles.
        replay = trace.replay_at(scene.device or 0, scene.cursor) if scene.stack_by == "role" else None
        lag = Lag(Table.EVENTS, renew_on=(len(layout.blocks), replay and replay.now))
        colours = None if scene.palette.is_fixed else (grouping.version, scene.palette.slots.copy())
        self._corrections += self._has_guessed and not scene.palette.is_provisional

        def work_out() -> tuple[Shapes, list[str], Sizes, list[Named], list[Keeper]]:
            self._has_guessed = scene.palette.is_provisional
            (drawn, summaries), free = shapes(scene, layout, zoom), free_bytes(layout)
            return drawn, summaries, free, named(scene, layout, drawn), keepers(scene, layout, free)

        drawn, summaries, free, names, keeping = self._cache.get(
            shapes,
            work_out,
            reads=NOTES,
            given=(*moment, zoom, grouping, colours, self._corrections),
            lag=lag,
        )
        origins, heading_of = np.unique(layout.segments["origin"], return_inverse=True)
        in_use = buffers.in_collectives(trace, scene.device or 0, scene.cursor, layout)
        selected = [] if block is None else np.flatnonzero(layout.blocks["address"] == block["address"]).tolist()
        return SegmentsFrame(
            cursor=scene.cursor - scene.origin,
            segments=Segments(
                size=layout.segments["size"],
                free=free,
                is_small=of_the_small_pool(layout.segments).astype(np.uint8),
                heading=heading_of.astype(np.int32),
                registered=buffers.registered(trace, layout.segments).astype(np.uint8),
            ),
            headings=[heading(trace.notes, number) for number in origins.tolist()],
            shapes=drawn,
            summaries=summaries,
            buffers=[Buffer(**place_of(layout, index), call=call) for index, call in in_use.items()],
            holes=self._cache.get(holes, lambda: holes(layout), reads=NOTES, given=moment, lag=lag),
            named=names,
            keepers=keeping,
            failed=scene.oom.requested if scene.oom else None,
            pending=layout.total(PENDING_FREE),
            thinned=False,
            selected_place=place_of(layout, selected[0]) if selected else None,
            block=block_details(scene, block),
            holders=self._holders.draw(scene),
            picture_narrowed=picture_narrowed,
        )

    def _draw_picture(self, scene: Scene) -> bool:
        """Returns whether the span was too long to draw whole."""
        assert scene.device is not None
        span = scene.start, min(scene.end, scene.latest)
        picture = addresses.picture(
            scene.trace, scene.device, *span, scene.cursor, PICTURE_SHAPE, scene.slots, scene.scale
        )
        if picture is None:
            self._image.data = {name: [] for name in self._image.data}
            return False
        self._picture.y_range.end = picture.bytes
        self._image.data = {
            "image": [picture.pixels],
            "x": [scene.seconds(picture.start)],
            "width": [scene.seconds(picture.end) - scene.seconds(picture.start)],
            "height": [picture.bytes],
        }
        return (picture.start, picture.end) != span

    def _act(self, action: Action) -> None:
        if zoom := action.get("zoom"):
            self._focus.set(map_zoom=MapZoom(zoom["left"], zoom["right"], tuple(zoom["segments"])))
        elif (scene := self._scene) and scene.device is not None:
            # The cursor is pinned to the frame that was clicked, which in a live view may not be the latest.
            cursor, index = scene.origin + action["cursor"], action["block"]
            with scene.run.lock:
                layout = layout_at(scene.trace, scene.device, cursor)
            block = layout.blocks[index] if layout and index is not None and index < len(layout.blocks) else None
            self._focus.select(block=block, cursor=cursor)
