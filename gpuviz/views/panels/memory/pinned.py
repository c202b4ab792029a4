"""The Host tab: resident, shared and pinned memory over time, and the lines that hold pinned blocks."""

from __future__ import annotations

from typing import ClassVar

import numpy as np
from bokeh import models

from gpuviz.analysis.attribution.by_owner import by_owner, by_site
from gpuviz.analysis.attribution.owners import Owner
from gpuviz.analysis.blocks import timeline
from gpuviz.analysis.blocks.lifetimes import live_at
from gpuviz.analysis.host.pinned_leaks import is_a_loaders
from gpuviz.core import BLOCK, PINNED
from gpuviz.core.array_types import Blocks, Records, Sizes, Times
from gpuviz.session.tables.rows import PinnedSample
from gpuviz.session.trace import Trace
from gpuviz.units import SECOND, counted
from gpuviz.views import palette
from gpuviz.views.drawing import style
from gpuviz.views.drawing.renderer import Renderer
from gpuviz.views.drawing.time_axis import TimeAxis
from gpuviz.views.frames import Empty, HostFigures, PinnedCounters, PinnedFrame, PinnedMoment, PinnedSite
from gpuviz.views.state.focus import Focus
from gpuviz.views.state.scene import Scene

MOST_SITES = 6
COLUMNS, EXPORTED_COLUMNS = 320, 3200
_HOST_CURVES = ("resident", "total", "shared")


def _highest_by_column(rows: Records, standing: str, highest: str, edges: Times) -> Sizes:
    """For each column, the value of `standing` when it begins, or any higher value of `highest` inside it."""
    before = np.searchsorted(rows["time"], edges[:-1], "right") - 1
    values = np.where(before >= 0, rows[standing][before], 0)
    inside = rows[(rows["time"] > edges[0]) & (rows["time"] <= edges[-1])]
    np.maximum.at(values, np.searchsorted(edges, inside["time"]).clip(1, len(values)) - 1, inside[highest])
    return values


def _host_curves(scene: Scene, count: int) -> dict[str, Sizes]:
    """A figure that is unknown for a moment is drawn as nothing, or as the resident part alone."""
    rows, edges = scene.trace.notes.host.between(scene.start, scene.end), scene.edges(count)
    if not len(rows):
        return dict.fromkeys((*_HOST_CURVES, "limit"), np.zeros(count, np.int64))
    resident, total, shared = (_highest_by_column(rows, name, name, edges).clip(0) for name in _HOST_CURVES)
    # The limit itself would mislead: other processes use a part of it, and mapped files are resident but use none.
    reach = np.maximum(rows["total"], rows["resident"]) + rows["free"]
    limit = reach[(np.searchsorted(rows["time"], edges[1:], "right") - 1).clip(0)]
    return {"resident": resident, "total": np.maximum(total, resident), "shared": shared, "limit": limit}


def _curves(scene: Scene, count: int) -> tuple[Sizes, Sizes]:
    """The pinned bytes held and the bytes in use, for each column."""
    trace, series = scene.trace, scene.trace.notes.pinned
    if not _has_pinned(trace):
        return np.zeros(count, np.int64), np.zeros(count, np.int64)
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


def _has_pinned(trace: Trace) -> bool:
    return bool(trace.notes.pinned.rows["peak_held"].any())


def why_nothing_pinned(trace: Trace) -> str | None:
    """The reason that there is nothing to draw, if there is one. Another tool's file may just not say."""
    if _has_pinned(trace) or len(trace.notes.host):
        return None
    return "nothing_pinned" if trace.has_heartbeats else "pinned_unknown"


def _host_at(trace: Trace, time: int) -> HostFigures | None:
    if not (sample := trace.notes.host.at(time)):
        return None
    return HostFigures(
        resident=sample.resident,
        processes=sample.processes,
        total=sample.total,
        shared=sample.shared,
        shared_limit=sample.shared_limit,
        free=sample.free,
        limit=sample.limit,
        is_cgroup=sample.limit < sample.machine,
    )


def _place(owner: Owner) -> str:
    if not is_a_loaders(owner):
        return owner.place
    return f"DataLoader at {owner.place}" if owner.outside_torch else "a DataLoader's thread"


def pinned_at(scene: Scene, time: int) -> PinnedMoment:
    live = live_at(scene.trace, PINNED, time)
    blocks = np.zeros(0, BLOCK) if live is None else live
    sites = by_site(by_owner(scene.owners, blocks))
    shown = [PinnedSite(place=_place(site.owner), bytes=site.bytes, blocks=site.blocks) for site in sites[:MOST_SITES]]
    if rest := sites[MOST_SITES:]:
        size, count = sum(site.bytes for site in rest), sum(site.blocks for site in rest)
        shown.append(PinnedSite(place=counted(len(rest), "other line"), bytes=size, blocks=count))
    counters = _counters(scene.trace, time, live) if _has_pinned(scene.trace) else None
    gap = max((counters["in_use"] or 0) - int(blocks["size"].sum()), 0) if counters else 0
    return PinnedMoment(
        host=_host_at(scene.trace, time),
        counters=counters,
        sites=shown,
        rounding=int((blocks["size"] - blocks["requested"]).sum()),
        gap=gap,
        gap_cause=_why_a_gap(scene.trace, live) if gap else None,
    )


def _why_a_gap(trace: Trace, live: Blocks | None) -> str:
    """Why more is in use than the live blocks add up to."""
    if trace.mode in ("history", "counters") or "pinned_allocator" in trace.left_out:
        return "unrecorded"
    return "trimmed" if live is None and trace.has(PINNED) else "older_or_copying"


def _frame(scene: Scene) -> PinnedFrame | Empty:
    if reason := why_nothing_pinned(scene.trace):
        return Empty(empty=reason)
    count = EXPORTED_COLUMNS if scene.focus.exporting else COLUMNS
    (held, in_use), host = _curves(scene, count), _host_curves(scene, count)
    return PinnedFrame(
        start=scene.seconds(scene.start),
        end=scene.seconds(scene.end),
        latest=scene.seconds(scene.latest),
        held=held,
        in_use=in_use,
        resident=host["resident"],
        total=host["total"],
        shared=host["shared"],
        limit=host["limit"],
        as_of=None,
        **pinned_at(scene, scene.cursor),
    )


class PinnedPanel:
    title: ClassVar[str] = "Host"

    def __init__(self, focus: Focus, axis: TimeAxis) -> None:
        plot = axis.plot(style.PANEL_HEIGHT - 28, "Host memory over time", name="pinned-plot")
        columns = style.step_source("x", "next", "top", "limit", "held", "in_use", *_HOST_CURVES, name="pinned")
        style.band(plot, columns, "resident", "total", palette.HOST_CHILDREN, 0.55)
        style.band(plot, columns, 0, "resident", palette.HOST_RESIDENT, 0.35)
        style.band(plot, columns, 0, "held", palette.PINNED_HELD, 0.6)
        style.band(plot, columns, 0, "in_use", palette.PINNED_IN_USE)
        for name, colour, dashes in (("shared", palette.HOST_SHARED, "solid"), ("limit", palette.ALARM, "dashed")):
            line = models.Step(x="x", y=name, mode="after", line_color=colour, line_width=2, line_dash=dashes)
            plot.add_glyph(columns, line)
        style.tooltip(plot, style.boxes(plot, columns, None, None, left="x", right="next", bottom=0), "tabs.pinned")
        axis.add_marks(plot)
        legend, side = style.div(margin=(9, 0, 6, style.AXIS_WIDTH)), style.details("pinned-details")
        parts = {"plot": plot, "columns": columns, "legend": legend, "side": side}
        self._renderer = Renderer("pinned", style.beside(style.column(legend, plot), side), parts)
        self.root = self._renderer.root

    def draw(self, scene: Scene, *, everything: bool) -> None:
        self._renderer.show(_frame(scene))
