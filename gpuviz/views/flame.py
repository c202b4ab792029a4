"""A flame graph of what is live at the cursor: callers above, the lines and modules that they reach below."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from bokeh import events, models

from ..analysis.holdings import Branch, Holding, call_tree
from ..analysis.text import printable
from . import palette, style
from .annotations import clipped, set_data
from .focus import Focus, Scene

HEIGHT = style.PANEL_HEIGHT - 28
ROWS = 12
NARROWEST = 0.002
_COLUMNS = ("left", "right", "top", "bottom", "middle", "colour", "label", "name", "bytes", "owner")


def _boxes(branch: Branch, left: float, depth: int, scale: float) -> Iterator[tuple[str, Branch, float, int]]:
    for name, child in sorted(branch.children.items(), key=lambda item: -item[1].bytes):
        if child.bytes * scale < NARROWEST:
            return
        yield name, child, left, depth
        yield from _boxes(child, left, depth + 1, scale)
        left += child.bytes * scale


class FlameGraph:
    def __init__(self, focus: Focus) -> None:
        self._focus = focus
        self._seen = (0.0, 1.0)
        x_range = models.Range1d(0, 1, bounds="auto", syncable=False)
        self.root = plot = style.plot(HEIGHT, x_range=x_range, y_range=models.Range1d(ROWS, 0), name="flame-graph")
        self._boxes = models.ColumnDataSource({name: [] for name in _COLUMNS}, name="flame")
        boxes = style.boxes(plot, self._boxes, "colour", "#ffffff90")
        style.labels(plot, self._boxes, "#15181c")
        style.tooltip(plot, [boxes], "return `${size(row.bytes)}  ${row.name}`")
        wheel = models.WheelZoomTool(dimensions="width", maintain_focus=False, speed=1 / 300)
        plot.add_tools(wheel, pan := models.PanTool(dimensions="width"))
        plot.toolbar.update(active_scroll=wheel, active_drag=pan)
        plot.on_event(events.Tap, self._clicked)
        plot.on_event(events.RangesUpdate, self._zoomed)

    def draw(self, scene: Scene, holdings: list[Holding]) -> None:
        tree, slots = call_tree(holdings), scene.palette.slot_of_owner()
        scale, (start, end) = 1 / max(tree.bytes, 1), self._seen
        pixels = max(self._focus.width - style.SIDE_WIDTH + style.AXIS_WIDTH, 200) / (end - start)
        rows = []
        for name, branch, left, depth in _boxes(tree, 0, 0, scale):
            left, right = max(left, start), min(left + branch.bytes * scale, end)
            if left < right:
                leads_to_one = len(branch.children) < 2 and all(
                    not child.children for child in branch.children.values()
                )
                colour = palette.TINTS[
                    slots[branch.number] if leads_to_one and branch.number < len(slots) else palette.OTHER
                ]
                label = clipped(printable(f"{name}  {branch.text}"), (right - left) * pixels)
                box = (left, right, depth, depth + 1, depth + 0.5)
                rows.append((*box, colour, label, f"{name}\n{branch.text}", branch.bytes, branch.number))
        set_data(self._boxes, **{name: [row[i] for row in rows] for i, name in enumerate(_COLUMNS)})
        self.root.y_range.start = max([ROWS, *(row[3] for row in rows)])

    def _zoomed(self, event: Any) -> None:
        self._seen = event.x0, max(event.x1, event.x0 + 1e-9)
        self._focus.set()

    def _clicked(self, event: Any) -> None:
        boxes = zip(*(self._boxes.data[name] for name in (*_COLUMNS[:4], "owner")), strict=True)
        hits = (
            owner for left, right, top, bottom, owner in boxes if left <= event.x < right and top <= event.y < bottom
        )
        self._focus.set(owner=next(hits, None), block=None)
