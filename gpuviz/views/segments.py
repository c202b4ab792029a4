"""The Segments tab: the map at the cursor, the address-by-time picture, and the selected block."""

from __future__ import annotations

from typing import ClassVar

import numpy as np
from bokeh import models

from ..analysis import addresses
from ..analysis.blocks import FREE, PENDING_FREE, Layout
from ..units import SECOND, counted, format_size
from . import markup, palette, style
from .focus import Focus, Scene
from .holders import HoldersPanel
from .segment_map import HEIGHT, SegmentMap

PICTURE_SHAPE = (HEIGHT - 24, 500)
_CPU = "CPU tensors have no segments: PyTorch caches memory only on a GPU. The Owners tab shows who holds this memory."
_NONE = "PyTorch had reserved nothing on this device at the cursor. Click a later moment on the timeline."


class SegmentsView:
    title: ClassVar[str] = "Segments"

    def __init__(self, focus: Focus, axis: style.TimeAxis) -> None:
        self._focus = focus
        self._map = SegmentMap(focus)
        self._history = axis.plot(HEIGHT, name="address-picture")
        self._history.min_border_right = 8
        self._image = models.ColumnDataSource({"image": [], "x": [], "width": [], "height": []}, name="addresses")
        colours = ["#00000000", palette.FREE, palette.PENDING, *palette.OWNERS]
        mapper = models.LinearColorMapper(colours, low=-0.5, high=len(colours) - 0.5)
        style.image(self._history, self._image, mapper, 0)
        self._switch = style.switch(focus, ["At the cursor", "Over time"], [self._map.root, self._history])
        self._summary, self._side = style.div(name="segment-summary"), style.side_panel("segment-details")
        self._holders = HoldersPanel(focus, "block-holders")
        controls = style.row(self._switch, self._summary, self._holders.button, margin=(6, 0, 4, 0))
        main = style.column(controls, self._map.root, self._history)
        self._placeholder = style.Placeholder(style.beside(main, self._side))
        self.root = self._placeholder.root

    def draw(self, scene: Scene, *, everything: bool) -> None:
        layout = scene.layout
        if self._placeholder.explain(self._why_empty(scene)) or layout is None:
            return
        keys = [markup.key(palette.FREE, "free"), markup.key(palette.PENDING, "pending free")]
        if everything or self._switch.active == 0:
            keys += self._map.draw(scene, layout)
        self._summary.text = markup.items([*keys, markup.figure(format_size(layout.largest_hole), "largest hole")])
        if everything or self._switch.active == 1:
            self._draw_history(scene)
        block = self._focus.block
        self._side.text = self._holders.draw(scene) + (
            self._overview(layout) if block is None else markup.block(scene, block)
        )

    @staticmethod
    def _why_empty(scene: Scene) -> str | None:
        if scene.device is None:
            return "Each GPU segment will be a row here."
        if scene.device < 0:
            return _CPU
        if scene.trace.mode == "counters":
            return "This allocator tells how much it holds, but not where. PyTorch's default allocator has the map."
        if not scene.trace.has_segments(scene.device):
            return (
                "This source tells how much was reserved, but not where. A recording or a memory snapshot has the map."
            )
        return style.TRIMMED if scene.layout is None else None if len(scene.layout.segments) else _NONE

    @staticmethod
    def _overview(layout: Layout) -> str:
        holes = np.sort(layout.blocks["size"][layout.state == FREE])[::-1]
        unused = np.isin(layout.segments["address"], layout.blocks["address"][layout.state == FREE])
        unused &= np.bincount(layout.segment_of) == 1
        rows: list[tuple[str, object]] = [
            ("Free", f"{format_size(holes.sum())} in {counted(len(holes), 'hole')}"),
            ("Largest holes", ", ".join(format_size(size).replace(" ", "\N{NBSP}") for size in holes[:3]) or None),
            ("In unused segments", format_size(layout.segments["size"][unused].sum())),
            ("Pending free", format_size(layout.total(PENDING_FREE))),
        ]
        hint = "Click a block for its size, age, module and stack. Scroll to zoom. The largest hole is outlined."
        return markup.tag("h4", "At the cursor") + markup.facts(rows) + markup.tag("p", hint, "faint")

    def _draw_history(self, scene: Scene) -> None:
        assert scene.device is not None
        span = scene.start, min(scene.end, scene.latest)
        picture = addresses.picture(scene.trace, scene.device, *span, scene.cursor, PICTURE_SHAPE, scene.slots)
        if picture is None:
            self._image.data = {name: [] for name in self._image.data}
            return
        if (picture.start, picture.end) != span:
            self._summary.text = markup.tag("span", "Drawn near the cursor only: the whole span is too long.", "faint")
        self._history.y_range.end = picture.bytes
        self._image.data = {
            "image": [picture.pixels],
            "x": [scene.seconds(picture.start)],
            "width": [(picture.end - picture.start) / SECOND],
            "height": [picture.bytes],
        }
