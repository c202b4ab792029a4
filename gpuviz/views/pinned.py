"""The Pinned host tab: page-locked memory over time, and the lines that hold it."""

from __future__ import annotations

from typing import ClassVar

import numpy as np
from bokeh import models

from ..analysis import timeline
from ..analysis.blocks import live_at
from ..analysis.holdings import by_owner, by_site
from ..core import PINNED, Rows
from ..units import format_duration, format_size
from . import markup, palette, style
from .focus import Focus, Scene

MOST_SITES = 6
_HELD, _IN_USE = palette.OWNERS[4], palette.OWNERS[0]
_NONE = (
    "No host memory has been pinned. It appears here once a GPU job uses pin_memory=True in a DataLoader, "
    "or calls .pin_memory() on a tensor."
)
_TIP = "return `${size(row.held)} held` + (row.in_use >= 0 ? `\\n${size(row.in_use)} in use` : '')"


def _highest_by_column(rows: Rows, standing: str, highest: str, edges: Rows) -> Rows:
    """Samples as columns: what stood when each began, or any higher value inside it. -1 is unknown."""
    before = np.searchsorted(rows["time"], edges[:-1], "right") - 1
    values = np.where(before >= 0, rows[standing][before], 0)
    inside = rows[rows["time"] > edges[0]]
    np.maximum.at(values, np.searchsorted(edges, inside["time"]).clip(1, len(values)) - 1, inside[highest])
    return values


def _saw_every_pin(scene: Scene) -> bool:
    return bool(scene.trace.notes.value("info", "saw_every_pin"))


class PinnedView:
    title: ClassVar[str] = "Pinned host"

    def __init__(self, focus: Focus, axis: style.TimeAxis) -> None:
        self._focus = focus
        self._plot = plot = axis.plot(style.PANEL_HEIGHT - 28, name="pinned-plot")
        plot.min_border_right = 8
        # One point to begin with: BokehJS never returns from painting an empty step area.
        self._columns = models.ColumnDataSource({name: [0] for name in ("x", "next", "held", "in_use")}, name="pinned")
        style.band(plot, self._columns, 0, "held", _HELD, 0.3)
        style.band(plot, self._columns, 0, "in_use", _IN_USE)
        cover = style.boxes(plot, self._columns, None, None, left="x", right="next", top="held", bottom=0)
        style.tooltip(plot, [cover], _TIP)
        keys = markup.items([markup.key(_IN_USE, "in use"), markup.key(_HELD + "4d", "held, and cached for reuse")])
        self._side = style.side_panel()
        main = style.column(style.div(text=keys, margin=(9, 0, 6, style.AXIS_WIDTH)), plot)
        self._placeholder = style.Placeholder(style.beside(main, self._side))
        self.root = self._placeholder.root

    def draw(self, scene: Scene, *, everything: bool) -> None:
        trace, series = scene.trace, scene.trace.notes.pinned
        if self._placeholder.explain(None if series.rows["peak_held"].any() else _NONE):
            return
        count = max(self._focus.width - style.SIDE_WIDTH, 100) // style.COLUMN_PX
        edges = scene.start + np.linspace(0, scene.end - scene.start, count + 1).astype(np.int64)
        rows = series.between(scene.start, scene.end) if series.rows["time"][0] <= scene.end else series.rows[:1]
        held, in_use = (_highest_by_column(rows, *names, edges) for names in (("held", "peak_held"), ("in_use",) * 2))
        if trace.has(PINNED):  # blocks are seen at once, where the counters are only sampled
            blocks = timeline.columns(trace, PINNED, scene.palette.grouping, scene.start, scene.end, count, 0)
            in_use = blocks.allocated if _saw_every_pin(scene) else in_use
            held = np.maximum(held, blocks.allocated)
        held, in_use = (np.append(values * (edges[:-1] <= scene.latest), 0).astype(float) for values in (held, in_use))
        x = np.asarray(scene.seconds(edges))
        self._columns.data = {"x": x, "next": np.append(x[1:], x[-1]), "held": held, "in_use": in_use}
        self._plot.y_range.end = max(held.max() * 1.1, 1024)
        live = live_at(trace, PINNED, scene.cursor)
        self._side.text = self._counters(scene, live) + self._sites(scene, live)

    @staticmethod
    def _counters(scene: Scene, live: Rows | None) -> str:
        series = scene.trace.notes.pinned
        sample = (scene.cursor >= series.rows["time"][0] and series.at(scene.cursor)) or {"held": 0, "in_use": 0}
        held, in_use = sample["held"] or 0, sample["in_use"]
        if live is not None and _saw_every_pin(scene):
            in_use = int(live["size"].sum())
            if in_use > held:  # pinned since the last sample, so the next one tells more
                later = series.rows["time"][series.rows["time"] > scene.cursor]
                sample = (len(later) and series.at(int(later[0]))) or sample
                held = max(sample["held"] or 0, in_use)
        rows = [
            ("Held", format_size(held)),
            ("In use", format_size(in_use)),
            ("Cached", format_size(None if in_use is None else held - in_use)),
            ("Blocks", f"{sample.get('blocks') or 0:,}"),
            ("Calls to pin", f"{sample.get('pin_calls') or 0:,}"),
            ("Time pinning", format_duration(sample.get("pin_ns") or 0)),
        ]
        why = "This torch miscounts what is in use. Start recording before anything is pinned and gpuviz counts it."
        return markup.tag("h4", "At the cursor") + markup.facts(rows) + markup.tag("p", why, "faint") * (in_use is None)

    @staticmethod
    def _sites(scene: Scene, blocks: Rows | None) -> str:
        if blocks is None or not len(blocks):
            return ""
        rows = [
            (f"{format_size(site.bytes)} in {site.blocks}", site.owner.place)
            for site in by_site(by_owner(scene.owners, blocks))[:MOST_SITES]
        ]
        rounding = ("Lost to rounding", format_size((blocks["size"] - blocks["requested"]).sum()))
        return markup.tag("h4", "Live blocks") + markup.facts([*rows, rounding])
