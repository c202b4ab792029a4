"""The Owners tab: who holds what is live at the cursor, and the ledger of the whole device."""

from __future__ import annotations

from typing import ClassVar

import numpy as np
from bokeh import models

from ..analysis.blocks import live_at
from ..analysis.holdings import Holding, by_owner, by_site
from ..analysis.ledger import Entry, ledger
from ..analysis.memory.composition import composition
from ..analysis.text import printable
from ..units import MIB, format_size
from . import markup, palette, style
from .annotations import set_data
from .flame import HEIGHT, FlameGraph
from .focus import Focus, Scene
from .holders import HoldersPanel

MOST_ROWS = 1000
_TEXT_COLUMNS = {"place": ("Line", 140), "module": ("Module", 124), "phase": ("Phase", 76), "code": ("Code", 330)}
_SEARCH = """
    const words = box.value_input.toLowerCase().split(/\\s+/)
    const {place, module, phase, code} = source.data
    return place.map((_, i) => {
      const text = `${place[i]} ${module[i]} ${phase[i]} ${code[i]}`.toLowerCase()
      return words.every((word) => text.includes(word))
    })
"""


class OwnersView:
    title: ClassVar[str] = "Owners"

    def __init__(self, focus: Focus, axis: style.TimeAxis) -> None:
        self._focus = focus
        self._rows = models.ColumnDataSource(
            {name: [] for name in ("mib", "blocks", "colour", "owner", *_TEXT_COLUMNS)}, name="owners"
        )
        self._rows.selected.on_change("indices", lambda attr, old, new: self._selected(new))
        search = models.TextInput(placeholder="Search", margin=0, width=210)
        matching = models.CustomJSFilter(args={"box": search}, code=_SEARCH)
        search.js_on_change("value_input", models.CustomJS(args={"matching": matching}, code="matching.change.emit()"))
        self._flame = FlameGraph(focus)
        table = self._table(matching)
        # A filtered table is not drawn again for new values unless its set of rows changes too.
        self._rows.js_on_change("data", models.CustomJS(args={"view": table.view}, code="view.change.emit()"))
        self._switch = style.switch(focus, ["Table", "Flame graph"], [table, self._flame.root])
        self._switch.js_on_change("active", models.CustomJS(args={"box": search}, code="box.visible = !cb_obj.active"))
        self._side = style.side_panel("owner-details")
        self._holders = HoldersPanel(focus, "owner-holders")
        controls = style.row(self._switch, search, style.div(), self._holders.button, margin=(6, 0, 4, 0))
        main = style.column(controls, table, self._flame.root)
        self._placeholder = style.Placeholder(style.beside(main, self._side))
        self.root = self._placeholder.root

    def _table(self, matching: models.Filter) -> models.DataTable:
        def number(field: str, title: str, pattern: str, width: int) -> models.TableColumn:
            formatter = models.NumberFormatter(format=pattern, text_align="right")
            return models.TableColumn(
                field=field, title=title, width=width, formatter=formatter, default_sort="descending"
            )

        swatch = models.HTMLTemplateFormatter(template='<i class="swatch" style="background:<%- value %>"></i>')
        columns = [
            models.TableColumn(field="colour", title="", width=22, formatter=swatch),
            number("mib", "MiB", "0,0.00", 76),
            number("blocks", "Blocks", "0,0", 60),
            *(
                models.TableColumn(field=name, title=title, width=width)
                for name, (title, width) in _TEXT_COLUMNS.items()
            ),
        ]
        return models.DataTable(
            source=self._rows,
            view=models.CDSView(filter=matching),
            columns=columns,
            autosize_mode="none",  # a narrow table scrolls: fitting it would cut digits off
            index_position=None,
            reorderable=False,
            row_height=22,
            height=HEIGHT,
            margin=0,
            sizing_mode="stretch_width",
        )

    def draw(self, scene: Scene, *, everything: bool) -> None:
        blocks = None if scene.device is None else live_at(scene.trace, scene.device, scene.cursor)
        reason = "The lines that hold memory will be listed here." if scene.device is None else style.TRIMMED
        if self._placeholder.explain(reason if blocks is None else None) or blocks is None:
            return
        holdings = by_owner(scene.owners, blocks)
        if everything or self._switch.active == 0:
            self._draw_table(scene, by_site(holdings)[:MOST_ROWS])
        if everything or self._switch.active == 1:
            self._flame.draw(scene, holdings)
        focus = self._focus
        selected = markup.owner(scene, focus.owner) if focus.owner is not None else ""
        selected = selected if focus.block is None else markup.block(scene, focus.block)
        hint = "Click a row or a box for its stack." if holdings else "Nothing is live at the cursor."
        entries = [Entry(0, "Tensors", int(blocks["size"].sum()), "As far as the recording knows")]
        if scene.device is not None and scene.trace.has_segments(scene.device) and scene.layout:
            entries = ledger(scene.trace, scene.device, scene.cursor, scene.layout)
        account = markup.tag("h4", f"At the cursor: {format_size(blocks['size'].sum())} live") + markup.ledger(entries)
        if focus.stack_by == "role" and scene.device is not None:
            account = markup.composition(composition(scene.trace, scene.device, blocks)) + account
        self._side.text = (
            self._holders.draw(scene) + selected + account + ("" if selected else markup.tag("p", hint, "faint"))
        )

    def _draw_table(self, scene: Scene, rows: list[Holding]) -> None:
        owners = [row.owner for row in rows]
        slots = scene.palette.slots_of(np.array([row.number for row in rows], int)).tolist()
        set_data(
            self._rows,
            mib=[row.bytes / MIB for row in rows],
            blocks=[row.blocks for row in rows],
            colour=[palette.OWNERS[slot] for slot in slots],
            owner=[row.number for row in rows],
            place=[printable(owner.place) for owner in owners],
            module=[printable(owner.folded_module or "") for owner in owners],
            phase=[owner.phase or "" for owner in owners],
            code=[printable(owner.code) for owner in owners],
        )

    def _selected(self, indices: list[int]) -> None:
        owners = self._rows.data["owner"]
        if indices and indices[0] < len(owners):
            self._focus.set(owner=owners[indices[0]], block=None, cursor=self._focus.drawn_cursor)
