"""One row a segment, grouped by pool and stream, as at the cursor. A row's height follows its size."""

from __future__ import annotations

from typing import Any

import numpy as np
from bokeh import events, models
from bokeh.transform import linear_cmap

from ..analysis.blocks import FREE, LIVE, Layout
from ..analysis.ranks import buffers
from ..core import Rows
from ..session.notes import Notes
from ..units import SECOND, counted, format_size
from . import markup, palette, style
from .annotations import set_data
from .focus import Focus, Scene

HEIGHT = style.PANEL_HEIGHT - 28
HEADING_PX = 17
MOST_SHAPES = 4000
_WHOLE = (0.0, 1.0, 0.0, float(HEIGHT))
COLOURS = (*palette.OWNERS, palette.PENDING, palette.FREE)

_TIP = """
    if (row.count > 1) return `${row.count} small blocks, ${size(row.size)}\\nZoom in to tell them apart`
    const state = ["live", "pending free", "free"][row.state]
    const lines = [`${size(row.size)}, ${state}, in a segment of ${size(row.segment)}`]
    if (row.state < 2) lines.push(names.data.name[row.name])
    if (row.state === 1) lines.push("waiting for another stream to finish with it")
    const mark = marks.data.left.findIndex((left, i) => left === row.left && marks.data.top[i] === row.top)
    if (mark >= 0) lines.push(marks.data.text[mark])
    if (row.registered) lines.push("registered with NCCL (inferred from torch's settings)")
    if (row.age >= 0) lines.push(`allocated ${duration(row.age)} before the cursor`)
    return lines.join("\\n")
"""


def heading(notes: Notes, origin_number: int) -> str:
    origin = notes.origin(origin_number)
    pool = f"Private pool {origin.pool}" if origin and (origin.pool_high or origin.pool_low) else "Default pool"
    return f"{pool}, " + (f"stream {origin.stream:#x}" if origin and origin.stream else "default stream")


def _arrange(notes: Notes, segments: Rows) -> tuple[Rows, Rows, list[tuple[float, str]]]:
    """Each segment's top and height in pixels, and the groups' headings."""
    origins, index = np.unique(segments["origin"], return_inverse=True)
    names, group = np.unique([heading(notes, number) for number in origins.tolist()], return_inverse=True)
    group, sizes = group[index], segments["size"]
    gap = min(HEADING_PX, HEIGHT / 2 / len(names))
    room = HEIGHT - gap * len(names)
    least = min(9, room * 0.5 / len(sizes))
    heights = least + sizes * (room - least * len(sizes)) / sizes.sum()
    order = np.lexsort((segments["address"], -sizes, group))
    tops = np.empty(len(sizes))
    tops[order] = heights[order].cumsum() - heights[order] + gap * (group[order] + 1)
    headings = [
        (
            float(tops[mine].min()),
            f"{name}: {format_size(sizes[mine].sum())} in {counted(mine.sum(), 'segment')}",
        )
        for number, name in enumerate(names)
        if gap > 10 and (mine := group == number).any()
    ]
    return tops, heights, headings


def _runs(position: Rows, width: Rows) -> Rows:
    """Where each shape begins. Past a few thousand, neighbouring small blocks share a shape.

    `position` is the segment's number plus the share of it that lies before the block.
    """
    if len(position) <= MOST_SHAPES:
        return np.arange(len(position))
    cells = 2 ** int(np.log2(max(MOST_SHAPES / 2 / max(np.minimum(width, 1 / 64).sum(), 1e-9), 1)))
    return np.flatnonzero((np.diff(np.floor(position * cells), prepend=-1) != 0) | (width * cells >= 1))


class SegmentMap:
    def __init__(self, focus: Focus) -> None:
        self._focus = focus
        self._x = models.Range1d(0, 1, bounds="auto", syncable=False)
        self._y = models.Range1d(HEIGHT, 0, bounds=(0, HEIGHT), syncable=False)
        self._seen = _WHOLE
        self.root = plot = style.plot(HEIGHT, x_range=self._x, y_range=self._y, name="segment-map")
        columns = [
            "left",
            "right",
            "top",
            "bottom",
            "colour",
            "size",
            "state",
            "segment",
            "count",
            "name",
            "age",
            "registered",
        ]
        self._shapes = models.ColumnDataSource({name: [] for name in columns}, name="segment-blocks")
        self._names = models.ColumnDataSource({"name": []}, name="segment-names")
        self._headings = models.ColumnDataSource({"y": [], "text": []}, name="segment-headings")
        self._outlines = models.ColumnDataSource(
            {name: [] for name in (*columns[:4], "colour")}, name="segment-outlines"
        )
        self._marks = models.ColumnDataSource({name: [] for name in (*columns[:4], "text")}, name="segment-buffers")
        self._registered = models.ColumnDataSource({"top": [], "bottom": []}, name="segment-registered")
        colour = linear_cmap("colour", COLOURS, -0.5, len(COLOURS) - 0.5)
        shapes = style.boxes(plot, self._shapes, colour, "#00000040", line_width=0.4)
        style.boxes(plot, self._marks, None, "white", hatch_pattern="x", hatch_color="white", hatch_scale=7)
        style.boxes(
            plot, self._registered, None, palette.REGISTERED, left=0, right=1, line_dash="dashed", line_width=1.5
        )
        style.boxes(plot, self._outlines, None, "colour", line_width=2)
        plot.add_glyph(
            self._headings, models.Text(x=0, y="y", text="text", y_offset=-2, text_color=palette.INK, **style.FONT)
        )
        style.tooltip(plot, [shapes], _TIP, names=self._names, marks=self._marks)
        wheel, pan = models.WheelZoomTool(maintain_focus=False, speed=1 / 300), models.PanTool()
        plot.add_tools(wheel, pan)
        plot.toolbar.update(active_scroll=wheel, active_drag=pan)
        plot.on_event(events.Tap, self._clicked)
        plot.on_event(events.RangesUpdate, self._zoomed)
        self._drawn: tuple[Rows, dict[str, Rows]] | None = None
        self._drawn_for: object = None
        self._keys: list[str] = []

    def draw(self, scene: Scene, layout: Layout) -> list[str]:
        """Returns the keys that its marks need. A zoom of the timeline mostly leaves the map as it is."""
        grouping, trace = scene.palette.grouping, scene.trace
        colours = grouping, grouping.version, scene.palette.slots.copy()
        state = scene.cursor, colours, self._seen, trace.notes.count, trace.collectives.version
        if not self._drawn or self._drawn[0] is not layout.blocks or state != self._drawn_for:
            self._keys, self._drawn_for = self._draw_blocks(scene, layout), state
        assert self._drawn
        self._outline(layout, self._drawn[1])
        return self._keys

    def _draw_blocks(self, scene: Scene, layout: Layout) -> list[str]:
        blocks, segments, row = layout.blocks, layout.segments, layout.segment_of
        sizes, row_sizes = blocks["size"].copy(), segments["size"].astype(float)[row]
        tops, heights, headings = _arrange(scene.trace.notes, layout.segments)
        left, width = (blocks["address"] - segments["address"].copy()[row]) / row_sizes, sizes / row_sizes
        bottoms = tops + heights - np.minimum(heights / 8, 2)
        box = {"left": left, "right": left + width, "top": tops[row], "bottom": bottoms[row]}
        self._drawn = blocks, box

        shown, position = np.arange(len(blocks)), row + left
        if len(blocks) > MOST_SHAPES and self._seen != _WHOLE:
            x0, x1, y0, y1 = self._seen
            shown = np.flatnonzero((box["right"] >= x0) & (left <= x1) & (box["bottom"] >= y0) & (box["top"] <= y1))
            position, width, sizes = position[shown], width[shown], sizes[shown]
        begins = _runs(position, width)
        counts = np.diff(begins, append=len(shown))
        first, last = shown[begins], shown[begins + counts - 1]
        # The largest block gives its colour to a shape of several; its index rides in the low bits.
        tagged = np.minimum(sizes >> 9, 2**37) << 25 | shown
        largest = np.maximum.reduceat(tagged, begins) & (2**25 - 1) if len(shown) else shown
        owners, names = np.unique(blocks["owner"][largest], return_inverse=True)
        state, born = layout.state[largest], blocks["allocated_at"][largest]
        slots = scene.slots(blocks.take(largest))
        registered = buffers.registered(scene.trace, layout.segments)
        data = {name: values[last if name == "right" else first] for name, values in box.items()}
        self._shapes.data = data | {
            "colour": np.where(state == LIVE, slots, palette.OTHER + state).astype(np.uint8),
            "size": (blocks["address"][last] + blocks["size"][last] - blocks["address"][first]).astype(np.float32),
            "state": state.astype(np.uint8),
            "segment": row_sizes[first].astype(np.float32),
            "registered": registered[layout.segment_of[first]].astype(np.uint8),
            "count": counts.astype(np.int32),
            "name": names.astype(np.int32),
            "age": np.where(born > 0, (scene.cursor - born) / SECOND, -1).astype(np.float32),
        }
        set_data(self._names, name=[scene.owners[number].summary for number in owners.tolist()])
        set_data(self._headings, y=[y for y, _ in headings], text=[text for _, text in headings])
        in_use = buffers.in_collectives(scene.trace, scene.device or 0, scene.cursor, layout)
        sides = {name: side[list(in_use)].tolist() for name, side in box.items()}
        set_data(self._marks, **sides, text=[f"a buffer of {call}" for call in in_use.values()])
        set_data(
            self._registered,
            top=tops[registered].tolist(),
            bottom=bottoms[registered].tolist(),
        )
        keys = [markup.key(palette.INK, "in a collective", "hatched")] * bool(in_use)
        return keys + [markup.key(palette.REGISTERED, "NCCL-registered (inferred)", "line")] * bool(registered.any())

    def _outline(self, layout: Layout, box: dict[str, Rows]) -> None:
        marked = {}
        if len(holes := np.flatnonzero(layout.state == FREE)):
            marked[int(holes[layout.blocks["size"][holes].argmax()])] = palette.INK
        if (block := self._focus.block) is not None:
            marked |= dict.fromkeys(
                np.flatnonzero(layout.blocks["address"] == block["address"]).tolist(), palette.CURSOR
            )
        set_data(
            self._outlines,
            **{name: side[list(marked)].tolist() for name, side in box.items()},
            colour=[*marked.values()],
        )

    def _zoomed(self, event: Any) -> None:
        self._seen = (event.x0, event.x1, min(event.y0, event.y1), max(event.y0, event.y1))
        self._focus.set()

    def _clicked(self, event: Any) -> None:
        if self._drawn is None or event.x is None or event.y is None:
            return
        blocks, box = self._drawn
        across = (box["left"] <= event.x) & (event.x <= box["right"])
        distance = np.where(across, np.maximum(box["top"] - event.y, event.y - box["bottom"]), np.inf)
        block = blocks[distance.argmin()] if distance.min() < 2 else None
        self._focus.set(block=block, owner=None, cursor=self._focus.drawn_cursor)  # hold still to be read
