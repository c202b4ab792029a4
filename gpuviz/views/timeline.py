"""Memory over time, stacked by owner. Zoomed in, each allocation is its own shape."""

from __future__ import annotations

from typing import Any

import numpy as np
from bokeh import events, models
from bokeh.transform import linear_cmap

from ..analysis import timeline
from ..analysis.ledger import driver_at
from ..analysis.owners import GROUPINGS
from ..analysis.timeline import Columns, Singles
from ..core import NEVER, Rows
from ..units import SECOND
from . import markup, style
from .annotations import Annotations
from .focus import Focus, Scene
from .palette import ALARM, BANDS, INK, OTHER, OWNERS
from .what_if import WhatIf

STACKINGS = (*GROUPINGS, "role")
HEIGHT = 240
MOST_PIECES = 5000

_COLUMN_TIP = """
    const lines = [`${row.x.toFixed(3)} s: ${size(row.allocated)} allocated, ${size(row.reserved)} reserved`]
    legend.data.slot.forEach((slot, i) => {
      const bytes = row[`bytes${slot}`]
      if (bytes > 0) lines.push(`${size(bytes)}  ${legend.data.name[i]}`)
    })
    return lines.join("\\n")
"""
_SINGLE_TIP = """
    const life = blocks.data.life[row.block]
    const lived = life >= 0 ? `, lived ${duration(life)}` : ""
    return `${size(blocks.data.size[row.block])}${lived}\\n${blocks.data.name[row.block]}`
"""


def stacking_order(columns: Columns) -> list[int]:
    """Steady groups lie at the bottom, where they do not wave about."""
    steadiness = np.round(4 * columns.stacked.mean(axis=0) / np.maximum(columns.stacked.max(axis=0, initial=0), 1))
    return np.lexsort((columns.groups, -steadiness)).tolist()


def _pieces(singles: Singles, floor: Rows) -> tuple[Rows, Rows, Rows, Rows]:
    """Rectangles (block, first column, last column, bottom): a block shifts down when one below it is freed."""
    heights = singles.live * singles.blocks["size"][:, None]
    bottoms = np.where(singles.live, floor + heights.cumsum(axis=0) - heights, -1)
    edges = np.diff(bottoms, axis=1, prepend=-1, append=-1) != 0
    block, first = np.nonzero(edges[:, :-1] & singles.live)
    return block, first, np.nonzero(edges[:, 1:] & singles.live)[1], bottoms[block, first]


class TimelineView:
    def __init__(self, focus: Focus, axis: style.TimeAxis) -> None:
        self._focus = focus
        self._plot = plot = axis.plot(HEIGHT, toolbar_location="right", name="timeline")
        plot.on_change("inner_width", lambda attr, old, new: focus.set(width=min(max(new, 200), 1600)))
        plot.on_event(events.Tap, self._clicked)
        self._drawn: tuple[Rows, Columns, dict[str, Rows], Rows] | None = None

        self._columns = models.ColumnDataSource(name="timeline-columns")
        self._names, self._blocks = (
            models.ColumnDataSource({"slot": [], "name": []}, name="legend"),
            models.ColumnDataSource({"size": [], "life": [], "name": []}, name="timeline-blocks"),
        )
        self._pieces = models.ColumnDataSource(name="timeline-singles")
        self._draw_columns(
            np.zeros(1), np.zeros((0, BANDS + 1)), np.zeros((0, BANDS + 1)), [], np.zeros(0), np.zeros(0)
        )
        self._clear_singles()
        for slot, colour in enumerate(OWNERS):
            style.band(plot, self._columns, f"low{slot}", f"high{slot}", colour)
        colour = linear_cmap("slot", OWNERS, -0.5, len(OWNERS) - 0.5)
        pieces = style.boxes(plot, self._pieces, colour, None, fill_alpha="alpha")
        edge = models.Segment(x0="left", y0="top", x1="right", y1="top", line_color="#00000070", line_width=0.6)
        plot.add_glyph(self._pieces, edge)
        plot.add_glyph(self._columns, models.Step(x="x", y="reserved", mode="after", line_color=INK, line_width=1.5))
        cover = style.boxes(plot, self._columns, None, None, left="x", right="next", top="hover", bottom=0)
        style.tooltip(plot, [cover], _COLUMN_TIP, legend=self._names)
        style.tooltip(plot, [pieces], _SINGLE_TIP, blocks=self._blocks)
        self._limit = models.Span(dimension="width", line_color=ALARM, line_dash="dashed", visible=False)
        plot.add_layout(self._limit)
        self._annotations, self._what_if = Annotations(plot), WhatIf(focus, plot)

        stack_by = models.RadioButtonGroup(
            labels=[name.title() for name in STACKINGS], active=0, margin=(0, 0, 0, 6), name="stack-by"
        )
        stack_by.on_change("active", lambda attr, old, new: focus.set(stack_by=STACKINGS[new]))
        self._peak_at = 0
        self._hint, self._legend = (
            style.div(name="timeline-hint"),
            style.div(name="timeline-legend", margin=(2, 30, 4, style.AXIS_WIDTH), min_height=36),
        )
        controls = style.row(
            self._hint,
            self._what_if.menu,
            stack_by,
            style.button("Peak", self._go_to_peak, "peak"),
            style.button("Show all", axis.show_everything, "show-all"),
            margin=(4, 0, 0, 0),
        )
        self._placeholder = style.Placeholder(style.column(controls, plot, self._legend), HEIGHT - 80)
        self.root = self._placeholder.root

    def draw(self, scene: Scene, columns: Columns | None) -> None:
        if self._placeholder.explain(
            None if columns is not None else style.NOTHING_YET if scene.run.live else "No memory was recorded."
        ):
            return
        assert columns is not None and scene.device is not None
        self._peak_at = scene.trace.totals(scene.device).peak_at
        edges = np.linspace(scene.seconds(scene.start), scene.seconds(scene.end), len(columns.time) + 1)
        slots = [scene.palette.slots[group] for group in columns.groups.tolist()]
        whole = np.zeros((len(columns.time), BANDS + 1), np.int64)
        whole[:, slots] = columns.stacked
        whole[:, OTHER] = columns.allocated - columns.stacked.sum(axis=1)
        order = [slots[band] for band in stacking_order(columns)] + [OTHER]

        singles = timeline.singles(scene.trace, scene.device, scene.start, scene.end, columns)
        bands = whole - self._draw_singles(scene, columns, edges, singles)
        reserved = np.where(edges[:-1] <= scene.seconds(scene.latest), columns.reserved, np.nan)
        self._draw_columns(edges, whole, bands, order, columns.allocated, reserved)
        zoomed_in = bool(len(self._pieces.data["left"])) and self._focus.window is not None
        self._fit(columns, int(bands.sum(axis=1).min()) if zoomed_in else None, self._what_if.draw(scene, edges))
        limit = driver_at(scene.trace, scene.device, scene.cursor)["limit"]
        style.assign(self._limit, visible=limit is not None, location=limit or 0)
        self._annotations.draw(scene, self._focus.width)
        self._draw_legend(scene, [slot for slot in order[::-1] if whole[:, slot].any()], limit)
        hint = (
            "Each shape is one allocation; click it for details."
            if zoomed_in
            else "Drag or scroll to zoom, click to set the cursor."
        )
        self._hint.text = markup.items([markup.figure(f"{scene.seconds(scene.cursor):,.3f} s", hint)])

    def _draw_columns(
        self, edges: Rows, whole: Rows, bands: Rows, order: list[int], allocated: Rows, reserved: Rows
    ) -> None:
        def closed(values: Rows) -> Rows:  # a step needs one more point to end at
            return np.append(values, values[-1:] if len(values) else 0).astype(np.float32)

        tops = np.zeros_like(bands)
        tops[:, order] = bands[:, order].cumsum(axis=1)
        data = {"x": edges, "next": np.append(edges[1:], edges[-1]), "allocated": closed(allocated)}
        data |= {
            "reserved": closed(reserved),
            "hover": closed(np.where(bands.sum(axis=1) < allocated, tops[:, OTHER], reserved)),
        }
        for slot in range(BANDS + 1):
            data[f"high{slot}"], data[f"low{slot}"] = closed(tops[:, slot]), closed(tops[:, slot] - bands[:, slot])
            data[f"bytes{slot}"] = closed(whole[:, slot])
        self._columns.data = data

    def _clear_singles(self) -> None:
        self._drawn = None
        if len(self._pieces.data.get("left", [0])):
            self._pieces.data = dict.fromkeys(["left", "right", "top", "bottom", "slot", "alpha", "block"], np.zeros(0))

    def _draw_singles(self, scene: Scene, columns: Columns, edges: Rows, singles: Singles | None) -> Rows | int:
        """Returns the bytes that they take out of each band."""
        while singles is not None and len(singles.blocks):
            blocks, sizes = singles.blocks, singles.blocks["size"]
            block, first, last, bottom = _pieces(singles, columns.allocated - sizes @ singles.live)
            if len(block) <= MOST_PIECES:
                break
            kept = np.sort(np.argsort(-sizes, kind="stable")[: len(sizes) // 2])
            singles = Singles(blocks.take(kept), singles.live[kept])
        else:
            self._clear_singles()
            return 0
        slots = scene.slots(blocks)
        self._pieces.data = data = {
            "left": edges[first],
            "right": edges[last + 1],
            "bottom": bottom.astype(float),
            "top": (bottom + sizes[block]).astype(float),
            "slot": slots[block],
            "alpha": np.where(block % 2, 0.72, 0.95).astype(np.float32),
            "block": block.astype(np.int32),
        }
        known = (blocks["allocated_at"] > 0) & (blocks["free_requested_at"] != NEVER)
        self._blocks.data = {
            "size": sizes.astype(float),
            "life": np.where(known, (blocks["free_requested_at"] - blocks["allocated_at"]) / SECOND, -1),
            "name": [scene.owners[number].summary for number in blocks["owner"].tolist()],
        }
        self._drawn = edges, columns, data, blocks
        return singles.live.T @ (sizes[:, None] * (slots[:, None] == np.arange(BANDS + 1)))

    def _fit(self, columns: Columns, floor: int | None, predicted: int) -> None:
        """With single allocations on show, the memory that does not change is cut off the bottom."""
        top = max(int(np.maximum(columns.reserved * (floor is None), columns.allocated).max()), 1024)
        top = max(top, predicted * (floor is None))
        bottom = 0.0 if floor is None else max(floor - (top - floor) * 0.12 - 1024, 0)
        end, shown = top + (top - bottom) * 0.22, self._plot.y_range
        if bottom != shown.start or not 0.97 < (end - bottom) / (shown.end - shown.start) < 1.03:
            shown.update(start=bottom, end=end)

    def _draw_legend(self, scene: Scene, slots: list[int], limit: int | None) -> None:
        named = {slot: scene.palette.grouping.names[group] for group, slot in scene.palette.slots.items()}
        names = [named.get(slot, "everything else") for slot in slots]
        if self._names.data != {"slot": slots, "name": names}:
            self._names.data = {"slot": slots, "name": names}
        keys = [markup.key(OWNERS[slot], name) for slot, name in zip(slots, names, strict=True)]
        keys += [markup.key(INK, "reserved", "line")] * ((scene.device or 0) >= 0)
        keys += [markup.key(ALARM, "limit", "line")] * (limit is not None)
        style.assign(self._legend, text=markup.items(keys + self._what_if.keys()))

    def _go_to_peak(self) -> None:
        focus, peak = self._focus, self._peak_at
        focus.set(cursor=peak, block=None)
        if focus.window and not focus.window[0] <= peak <= focus.window[1]:
            half = (focus.window[1] - focus.window[0]) // 2
            focus.set(window=(peak - half, peak + half), moved=True)

    def _clicked(self, event: Any) -> None:
        """The cursor goes to the moment that the column shows, and the allocation under it is selected."""
        if self._drawn is None or event.x is None or event.y is None:
            return
        edges, columns, pieces, blocks = self._drawn
        hit = (
            (pieces["left"] <= event.x)
            & (event.x < pieces["right"])
            & (pieces["bottom"] <= event.y)
            & (event.y < pieces["top"])
        )
        if hit.any():
            block = blocks[pieces["block"][hit.argmax()]]
            inside = block["allocated_at"] <= self._focus.time(event.x) < block["free_requested_at"]
            moment = (
                self._focus.time(event.x) if inside else int(columns.time[np.searchsorted(edges, event.x, "right") - 1])
            )
            self._focus.set(block=block, owner=None, cursor=moment)
