"""The Owners tab: who holds what is live at the cursor, as a table or a flame graph, beside the device's ledger."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
from bokeh import events, models

from gpuviz.analysis.blocks import live_at
from gpuviz.analysis.by_owner import by_owner, call_path
from gpuviz.analysis.ledger import ledger
from gpuviz.analysis.memory.composition import composition
from gpuviz.core import Rows
from gpuviz.views import style
from gpuviz.views.details import block_details, owner_details
from gpuviz.views.focus import Focus, Scene
from gpuviz.views.frames import Empty, OwnerRow, OwnersFrame, Part
from gpuviz.views.renderer import Action, Renderer

from .holders import HoldersButton

HEIGHT = style.PANEL_HEIGHT - 28
MOST_PATHS = 2000  # Smaller owners are still in the table, but they would be too thin to see in the flame graph.
_TEXT_COLUMNS = {"place": ("Line", 140), "module": ("Module", 124), "phase": ("Phase", 76), "code": ("Code", 330)}
_SEARCH = """
    const words = box.value_input.toLowerCase().split(/\\s+/)
    const {place, module, phase, code} = source.data
    return place.map((_, i) => {
      const text = `${place[i]} ${module[i]} ${phase[i]} ${code[i]}`.toLowerCase()
      return words.every((word) => text.includes(word))
    })
"""


def _owner_rows(scene: Scene, blocks: Rows) -> tuple[list[OwnerRow], list[tuple[str, str]]]:
    """The frame's rows and steps. Owners that differ only in their layer's number are merged, to keep it small."""
    totals, rows, steps = by_owner(scene.owners, blocks), dict[object, OwnerRow](), dict[tuple[str, str], int]()
    slots = scene.palette.slots_of(np.array([total.number for total in totals], int)).tolist()
    for (number, owner, size, count), slot in zip(totals, slots, strict=True):
        path = [steps.setdefault(step, len(steps)) for step in call_path(owner)] if len(rows) < MOST_PATHS else []
        if row := rows.get(key := (owner.row, *path)):
            row["bytes"] += size
            row["blocks"] += count
        else:
            rows[key] = OwnerRow(
                number=number,
                bytes=size,
                blocks=count,
                slot=slot,
                place=owner.place,
                module=owner.folded_module or "",
                phase=owner.phase or "",
                code=owner.code,
                path=path,
            )
    return list(rows.values()), list(steps)


def _table(rows: Any, search: Any) -> Any:
    def number(field: str, title: str, pattern: str, width: int) -> models.TableColumn:
        formatter = models.NumberFormatter(format=pattern, text_align="right")
        return models.TableColumn(field=field, title=title, width=width, formatter=formatter, default_sort="descending")

    swatch = models.HTMLTemplateFormatter(template='<i class="swatch" style="background:<%- value %>"></i>')
    columns = [
        models.TableColumn(field="colour", title="", width=22, formatter=swatch),
        number("mib", "MiB", "0,0.00", 76),
        number("blocks", "Blocks", "0,0", 60),
        *(models.TableColumn(field=name, title=title, width=width) for name, (title, width) in _TEXT_COLUMNS.items()),
    ]
    view = models.CDSView(filter=models.CustomJSFilter(args={"box": search}, code=_SEARCH))
    search.js_on_change("value_input", models.CustomJS(args={"view": view}, code="view.filter.change.emit()"))
    # Bokeh does not redraw a filtered table for new values unless its set of rows changes too.
    rows.js_on_change("data", models.CustomJS(args={"view": view}, code="view.change.emit()"))
    return models.DataTable(
        source=rows,
        view=view,
        columns=columns,
        autosize_mode="none",  # A narrow table scrolls. Fitting its columns would cut digits off.
        index_position=None,
        reorderable=False,
        row_height=22,
        height=HEIGHT,
        margin=0,
        sizing_mode="stretch_width",
    )


def _flame_graph(boxes: Any) -> Any:
    x_range, y_range = models.Range1d(0, 1, bounds="auto", syncable=False), models.Range1d(1, 0, syncable=False)
    plot = style.plot(HEIGHT, x_range=x_range, y_range=y_range, name="flame-graph")
    style.tooltip(plot, [style.boxes(plot, boxes, "colour", "#ffffff90")], "return `${size(row.bytes)}  ${row.name}`")
    style.labels(plot, boxes, "#15181c")
    wheel = models.WheelZoomTool(dimensions="width", maintain_focus=False, speed=1 / 300)
    plot.add_tools(wheel, pan := models.PanTool(dimensions="width"))
    plot.toolbar.update(active_scroll=wheel, active_drag=pan)
    return plot


class OwnersPanel:
    title: ClassVar[str] = "Owners"

    def __init__(self, focus: Focus, axis: style.TimeAxis) -> None:
        self._focus = focus
        rows = style.source("mib", "blocks", "colour", "number", *_TEXT_COLUMNS, name="owners")
        boxes = style.source(*style.SIDES, "middle", "colour", "label", "name", "bytes", "number", name="flame")
        search = models.TextInput(placeholder="Search", margin=0, width=210)
        table, flame, side = _table(rows, search), _flame_graph(boxes), style.side_panel("owner-details")
        switch = style.switch(focus, ["Table", "Flame graph"], [table, flame])
        switch.js_on_change("active", models.CustomJS(args={"box": search}, code="box.visible = !cb_obj.active"))
        self._holders = HoldersButton(focus, "owner-holders")
        controls = style.row(switch, search, style.div(), self._holders.button, margin=(6, 0, 4, 0))
        content = style.beside(style.column(controls, table, flame), side)
        parts = {"rows": rows, "boxes": boxes, "flame": flame, "side": side}
        self._renderer = Renderer("owners", content, parts, self._select)
        for event in (events.Tap, events.RangesUpdate):
            flame.js_on_event(event, self._renderer.script)
        flame.js_on_change("inner_width", self._renderer.script)
        rows.selected.js_on_change("indices", self._renderer.script)
        self.root = self._renderer.root

    def draw(self, scene: Scene, *, everything: bool) -> None:
        self._renderer.show(self._frame(scene))

    def _frame(self, scene: Scene) -> OwnersFrame | Empty:
        trace, device, focus = scene.trace, scene.device, self._focus
        if device is None:
            return Empty(empty="no_device")
        if (blocks := live_at(trace, device, scene.cursor)) is None:
            return Empty(empty="trimmed")
        owners, steps = _owner_rows(scene, blocks)
        layout = scene.layout if trace.has_segments(device) else None
        parts = composition(trace, device, blocks) if focus.stack_by == "role" else []
        return OwnersFrame(
            cursor=scene.cursor - scene.origin,
            owners=owners,
            steps=steps,
            ledger=ledger(trace, device, scene.cursor, layout) if layout else None,
            made_of=[Part(role=part.name, bytes=part.bytes, modules=part.modules) for part in parts] or None,
            block=block_details(scene, focus.block),
            owner=None if focus.owner is None else owner_details(scene.owners[focus.owner]),
            holders=self._holders.answer(scene),
        )

    def _select(self, action: Action) -> None:
        """This also pins the cursor, so that a live view holds still while it is read."""
        self._focus.set(owner=action["owner"], block=None, cursor=self._focus.origin + action["cursor"])
