"""The Owners tab: who holds what is live at the cursor, by line, as a flame graph or by layer, beside the ledger."""

from __future__ import annotations

from collections import Counter
from typing import Any, ClassVar

import numpy as np
from bokeh import events, models

from gpuviz.analysis.attribution.by_owner import by_owner, call_path
from gpuviz.analysis.attribution.shapes import forms_by_owner
from gpuviz.analysis.blocks.ledger import ledger
from gpuviz.analysis.blocks.lifetimes import live_at
from gpuviz.analysis.memory.composition import by_layer, composition
from gpuviz.core.array_types import Blocks
from gpuviz.views.drawing import style
from gpuviz.views.drawing.renderer import Action, Renderer
from gpuviz.views.drawing.time_axis import TimeAxis
from gpuviz.views.frames import Empty, OwnerRow, OwnersFrame, Part
from gpuviz.views.panels.details import block_details, code_link, owner_details
from gpuviz.views.state.focus import Focus
from gpuviz.views.state.scene import Scene

from .holders import HoldersButton

HEIGHT = style.PANEL_HEIGHT - 28
LAYERS_PANE = 2
MOST_PATHS = 2000  # Smaller owners are still in the table, but they would be too thin to see in the flame graph.


def _owner_rows(scene: Scene, blocks: Blocks) -> tuple[list[OwnerRow], list[tuple[str, str]]]:
    """The frame's rows and steps. Owners that differ only in their layer's number are merged, to keep it small."""
    totals, rows, steps = by_owner(scene.owners, blocks), dict[object, OwnerRow](), dict[tuple[str, str], int]()
    slots = scene.palette.slots_of(np.array([total.number for total in totals], int)).tolist()
    forms = forms_by_owner(scene.trace, blocks)
    for (number, owner, size, count), slot in zip(totals, slots, strict=True):
        path = [steps.setdefault(step, len(steps)) for step in call_path(owner)] if len(rows) < MOST_PATHS else []
        if row := rows.get(key := (owner.row, *path)):
            row["bytes"] += size
            row["blocks"] += count
            row["tensors"] = Counter(row["tensors"]) + forms[number]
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
                link=code_link(owner),
                tensors=forms[number],
                path=path,
            )
    return list(rows.values()), list(steps)


def _flame_graph(boxes: Any) -> Any:
    x_range, y_range = models.Range1d(0, 1, bounds="auto", syncable=False), models.Range1d(1, 0, syncable=False)
    plot = style.plot(HEIGHT, "Flame graph of the owners", x_range=x_range, y_range=y_range, name="flame-graph")
    style.tooltip(plot, style.boxes(plot, boxes, "colour", "#ffffff90"), "tabs.flame")
    style.labels(plot, boxes, "#15181c")
    wheel = models.WheelZoomTool(dimensions="width", maintain_focus=False, speed=1 / 300)
    plot.add_tools(wheel, pan := models.PanTool(dimensions="width"))
    plot.toolbar.update(active_scroll=wheel, active_drag=pan)
    return plot


class OwnersPanel:
    title: ClassVar[str] = "Owners"

    def __init__(self, focus: Focus, axis: TimeAxis) -> None:
        self._focus = focus
        boxes = style.source(*style.SIDES, "middle", "colour", "label", "name", "bytes", "number", name="flame")
        search = models.TextInput(placeholder="Search", margin=0, width=170)
        keys = style.takes_input("Owners. Up and Down select a row, and Left and Right change the order.")
        table = style.div(name="owners", height=HEIGHT, styles={"overflow-y": "auto", "container-type": "inline-size"})
        # The table would lose the focus each time that it is drawn, so a frame around it takes the keys.
        around = style.column(table, html_attributes=keys | {"tabindex": "0"})
        flame, side = _flame_graph(boxes), style.details("owner-details")
        side.styles |= {"container-type": "inline-size"}
        layers = style.div(name="layers", height=HEIGHT, styles={"overflow": "auto"})
        self._switch = style.Switch(
            ["Table", "Flame graph", "Layers"],
            lambda pane: focus.set(panes=focus.panes | {"owners": pane}),
            [around, flame, layers],
            [search],
            name="owners-panes",
        )
        self._holders = HoldersButton(focus, "owner-holders")
        controls = style.controls(self._switch.root, search, margin=(6, 0, 4, 0))
        content = style.beside(style.column(controls, around, flame, layers), self._holders.button, side)
        parts = {"table": table, "around": around, "search": search, "boxes": boxes, "flame": flame, "side": side}
        parts["layers"] = layers
        self._renderer = Renderer("owners", content, parts, self._select)
        for event in (events.Tap, events.RangesUpdate):
            flame.js_on_event(event, self._renderer.script)
        flame.js_on_change("inner_width", self._renderer.script)
        search.js_on_change("value_input", self._renderer.script)
        self.root = self._renderer.root

    def draw(self, scene: Scene, *, everything: bool) -> None:
        self._switch.draw(scene.focus.panes.get("owners", 0))
        self._renderer.show(self._frame(scene))

    def _frame(self, scene: Scene) -> OwnersFrame | Empty:
        trace, device, focus = scene.trace, scene.device, scene.focus
        if device is None:
            return Empty(empty="no_device")
        if (blocks := live_at(trace, device, scene.cursor)) is None:
            return Empty(empty="trimmed")
        owners, steps = _owner_rows(scene, blocks)
        layout = scene.layout if trace.has_segments(device) else None
        by_role, shows_layers = scene.stack_by == "role", focus.panes.get("owners") == LAYERS_PANE
        parts = composition(trace, device, blocks) if by_role or shows_layers else []
        made_of = [Part(role=part.name, bytes=part.bytes, modules=part.modules) for part in parts]
        layers = [(layer, *entry) for layer, roles in by_layer(parts).items() for entry in roles.items()]
        return OwnersFrame(
            cursor=scene.cursor - scene.origin,
            owners=owners,
            steps=steps,
            ledger=ledger(trace, device, scene.cursor, layout) if layout else None,
            made_of=made_of if by_role and made_of else None,
            layers=layers if shows_layers else None,
            block=block_details(scene, focus.block),
            owner=None if focus.owner is None else owner_details(scene.owners[focus.owner]),
            holders=self._holders.draw(scene),
        )

    def _select(self, action: Action) -> None:
        """This also pins the cursor, so that a live view holds still while it is read."""
        focus = self._focus
        focus.select(owner=action["owner"], cursor=focus.scale.origin + action["cursor"], tabs=focus.with_tab("owners"))
