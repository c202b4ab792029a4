"""The Pinned host tab: page-locked memory over time, and the lines that hold it."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from gpuviz.analysis.attribution.by_owner import by_owner, by_site
from gpuviz.analysis.blocks import timeline
from gpuviz.analysis.blocks.lifetimes import live_at
from gpuviz.core import BLOCK, PINNED
from gpuviz.core.array_types import Blocks, Records, Sizes, Times
from gpuviz.session.tables.rows import PinnedSample
from gpuviz.session.trace import Trace
from gpuviz.units import SECOND
from gpuviz.views import palette
from gpuviz.views.drawing import style
from gpuviz.views.drawing.renderer import Renderer
from gpuviz.views.drawing.time_axis import TimeAxis
from gpuviz.views.frames import Empty, PinnedCounters, PinnedFrame, PinnedMoment, PinnedSite
from gpuviz.views.state.focus import Focus
from gpuviz.views.state.scene import Scene

MOST_SITES = 6
COLUMNS, EXPORTED_COLUMNS = 320, 3200


def _highest_by_column(rows: Records, standing: str, highest: str, edges: Times) -> Sizes:
    """For each column, the value of `standing` when it begins, or any higher value of `highest` inside it."""
    before = np.searchsorted(rows["time"], edges[:-1], "right") - 1
    values = np.where(before >= 0, rows[standing][before], 0)
    inside = rows[(rows["time"] > edges[0]) & (rows["time"] <= edges[-1])]
    np.maximum.at(values, np.searchsorted(edges, inside["time"]).clip(1, len(values)) - 1, inside[highest])
    return values


def _curves(scene: Scene) -> tuple[Sizes, Sizes]:
    """The bytes held and the bytes in use, for each column."""
    trace, series = scene.trace, scene.trace.notes.pinned
    count = EXPORTED_COLUMNS if scene.focus.exporting else COLUMNS
    edges = scene.edges(count)
    rows = series.between(scene.start, scene.end) if series.rows["time"][0] <= scene.end else series.rows[:1]
    held, in_use = (_highest_by_column(rows, *names, edges) for names in (("held", "peak_held"), ("in_use", "in_use")))
    if not trace.has(PINNED):
        return held, in_use
    # Blocks are recorded as they happen, while the counters are only sampled.
    span = scene.start, scene.end
    blocks = timeline.columns(trace, PINNED, scene.palette.grouping, *span, count, 0, scene.scale).allocated
    return np.maximum(held, blocks), blocks if trace.notes.info.get("saw_every_pin") else in_use


def _counters(trace: Trace, time: int, live: Blocks | None) -> PinnedCounters:
    series, nothing = trace.notes.pinned, PinnedSample(0, 0, 0, 0, 0, 0, 0)
    sample = (series.at(time) if time >= series.rows["time"][0] else None) or nothing
    in_use = sample.in_use
    if live is not None and trace.notes.info.get("saw_every_pin"):
        in_use = int(live["size"].sum())
        if in_use > sample.held:  # Something was pinned since the last sample, so the next one is closer to the truth.
            later = series.typed(series.rows[series.rows["time"] > time][:1])
            sample = later[0] if later else sample
    return PinnedCounters(
        held=max(sample.held, in_use or 0),
        in_use=in_use,
        blocks=sample.blocks,
        pin_calls=sample.pin_calls or 0,
        pin_time=(sample.pin_ns or 0) / SECOND,
    )


def why_nothing_pinned(trace: Trace) -> str | None:
    """The reason that there is nothing to draw, if there is one. Another tool's file may just not say."""
    if trace.notes.pinned.rows["peak_held"].any():
        return None
    return "nothing_pinned" if trace.has_heartbeats else "pinned_unknown"


def pinned_at(scene: Scene, time: int) -> PinnedMoment:
    live = live_at(scene.trace, PINNED, time)
    blocks = np.zeros(0, BLOCK) if live is None else live
    sites = by_site(by_owner(scene.owners, blocks))[:MOST_SITES]
    return PinnedMoment(
        counters=_counters(scene.trace, time, live),
        sites=[PinnedSite(place=site.owner.place, bytes=site.bytes, blocks=site.blocks) for site in sites],
        rounding=int((blocks["size"] - blocks["requested"]).sum()),
    )


def _frame(scene: Scene) -> PinnedFrame | Empty:
    if reason := why_nothing_pinned(scene.trace):
        return Empty(empty=reason)
    held, in_use = _curves(scene)
    return PinnedFrame(
        start=scene.seconds(scene.start),
        end=scene.seconds(scene.end),
        latest=scene.seconds(scene.latest),
        held=held,
        in_use=in_use,
        as_of=None,
        **pinned_at(scene, scene.cursor),
    )


class PinnedPanel:
    title: ClassVar[str] = "Pinned host"

    def __init__(self, focus: Focus, axis: TimeAxis) -> None:
        plot = axis.plot(style.PANEL_HEIGHT - 28, "Pinned host memory over time", name="pinned-plot")
        columns = style.step_source("x", "next", "held", "in_use", name="pinned")
        style.band(plot, columns, 0, "held", palette.PINNED_HELD, 0.3)
        style.band(plot, columns, 0, "in_use", palette.PINNED_IN_USE)
        style.tooltip(
            plot, style.boxes(plot, columns, None, None, left="x", right="next", top="held", bottom=0), "tabs.pinned"
        )
        legend, side = style.div(margin=(9, 0, 6, style.AXIS_WIDTH)), style.details("pinned-details")
        parts = {"plot": plot, "columns": columns, "legend": legend, "side": side}
        self._renderer = Renderer("pinned", style.beside(style.column(legend, plot), side), parts)
        self.root = self._renderer.root

    def draw(self, scene: Scene, *, everything: bool) -> None:
        self._renderer.show(_frame(scene))
