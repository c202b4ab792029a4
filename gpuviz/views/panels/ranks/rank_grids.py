"""Pictures with a row for each rank: lateness by step, and memory over time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from bokeh import models

from gpuviz.analysis.attribution.owners import owners_of
from gpuviz.analysis.blocks import timeline
from gpuviz.analysis.blocks.folds import TimeScale
from gpuviz.analysis.ranks import grids
from gpuviz.analysis.ranks.calls.clocks import offsets
from gpuviz.analysis.ranks.calls.matching import MatchedCalls
from gpuviz.analysis.selection import main_device
from gpuviz.core.array_types import Floats, Indexes, Sizes
from gpuviz.session.trace import Trace
from gpuviz.units import SECOND
from gpuviz.views import palette
from gpuviz.views.drawing import style
from gpuviz.views.drawing.time_axis import TimeAxis
from gpuviz.views.frames import LatenessSummary, RankMemorySummary
from gpuviz.views.state.scene import Scene

from .lanes import HEIGHT

MOST_ROWS, MOST_COLUMNS = 64, 160  # These keep a cell large enough to see.
MOST_PROFILES = 16  # Up to this many ranks, each one's memory is drawn as a curve.


def _shades(colour: str) -> list[str]:
    """Shades that grow more opaque, so that they read the same in light and dark themes."""
    return [f"{colour}{alpha:02x}" for alpha in range(15, 256, 8)]


def _highest_allocated(
    trace: Trace, device: int, scale: TimeScale, span_from_origin: tuple[int, int], count: int, *, exact: bool
) -> Floats | Sizes:
    start, end = (scale.origin + time for time in span_from_origin)
    if not scale.folds:
        return grids.highest_allocated(trace, device, start, end, count, exact=exact)
    columns = timeline.columns(trace, device, owners_of(trace).grouping("phase"), start, end, count, 0, scale)
    return columns.allocated.astype(float) * (scale.edges(start, end, count)[:-1] <= trace.end)


def _highest_of_each(values: Floats, firsts: Indexes) -> Indexes:
    """The index of the highest value in each of the runs that begin at `firsts`."""
    return firsts + np.array([run.argmax() for run in np.split(values, firsts[1:])])


class RankGrid:
    """A click selects the cell's rank in `leaders`, and moves the cursor to its column's time in `moments`, if any.

    `devices` has the device that is shown for each rank in `leaders`, and `numbers` the label of each unpooled column.
    """

    def __init__(self, plot: Any, name: str, colour: str, tooltip: str) -> None:
        self.root = plot
        self.cells = style.source(
            "image", "x", "y", "width", "height", "leaders", "moments", "devices", "numbers", name=name
        )
        self._ranks = models.ColumnDataSource({"first": [], "last": []})
        self._mapper = models.LinearColorMapper(_shades(colour), low=0, high=1)
        self._picture = style.image(plot, self.cells, self._mapper, "y")
        block = models.Block(x="x", y="y", width="width", height="height", fill_color=None, line_color=None)
        cover = plot.add_glyph(self.cells, block)
        style.tooltip(plot, cover, tooltip, ranks=self._ranks, axis=plot.xaxis[0])
        plot.yaxis.ticker = models.FixedTicker(ticks=[])
        plot.yaxis.formatter = models.CustomJSTickFormatter(
            args={"ranks": self._ranks}, code="return `rank ${ranks.data.first[tick] ?? ''}`"
        )
        plot.update(min_border_bottom=20)

    def show(
        self,
        ranks: list[int],
        values: Floats,
        span: tuple[float, float],
        high: float,
        columns: int,
        times: Floats | None = None,
        devices: Sequence[int] = (),
        numbers: Sequence[int] = (),
    ) -> None:
        """`times` has a position on the axis for each column of `values`."""
        (cells, rows, firsts), (left, right) = grids.pooled(values, MOST_ROWS, columns), span
        by_rank = np.maximum.reduceat(values, firsts, axis=1)
        leaders = [first + part.argmax(axis=0) for first, part in zip(rows, np.split(by_rank, rows[1:]), strict=True)]
        moments = np.zeros(0) if times is None else times[_highest_of_each(values.max(axis=0), firsts)]
        self.cells.data = {
            "leaders": [np.array(ranks, np.int32)[np.concatenate(leaders)]],
            "moments": [moments],
            "devices": [np.array(devices, np.int8)[np.concatenate(leaders) if devices else []]],
            "numbers": [np.array(numbers, float)],
            "image": [cells.astype(np.float32)],
            "x": [left],
            "y": [-0.5],
            "width": [right - left],
            "height": [len(cells)],
        }
        bounds = {"first": [ranks[row] for row in rows], "last": [ranks[row - 1] for row in [*rows[1:], len(ranks)]]}
        if self._ranks.data != bounds:
            self._ranks.data = bounds
        self._mapper.high = high
        self.root.y_range.update(start=max(len(cells), 4) - 0.5, end=-0.5)
        self.root.yaxis[0].ticker.ticks = list(range(0, len(cells), -(-len(cells) // 16)))

    def clear(self) -> None:
        self.cells.data = {key: [] for key in self.cells.data}
        self.root.y_range.update(start=0, end=1)
        self.root.yaxis[0].ticker.ticks = []


class LatenessMap(RankGrid):
    def __init__(self) -> None:
        plot = style.with_axes(style.plot(HEIGHT, "Lateness of each rank", name="lateness-plot"))
        plot.xaxis.ticker = models.AdaptiveTicker(min_interval=1)
        super().__init__(plot, "lateness", palette.LATE, "ranks.lateness")
        code = f"{style.asset('tables.js')}\nreturn cells.data.image.length ? numberAt(rowOf(cells.data, 0), tick) : ''"
        plot.xaxis.formatter = models.CustomJSTickFormatter(args={"cells": self.cells}, code=code)
        font = {f"axis_label_{name}": setting.value for name, setting in style.FONT.items()}
        plot.xaxis[0].update(
            axis_label_text_color=palette.INK, axis_label_text_font_style="normal", axis_label_standoff=2, **font
        )

    def draw(self, scene: Scene, matched: MatchedCalls) -> LatenessSummary | None:
        grid = grids.lateness_grid(matched)
        if grid is None:
            self.clear()
            self.root.x_range.update(start=0, end=1)
            return None
        first, last = np.searchsorted(grid.ends, [scene.start - scene.ahead, scene.end - scene.ahead]).clip(
            0, len(grid.ends) - 1
        )
        late, ends = grid.late[:, first : last + 1], scene.seconds(grid.ends[first : last + 1] + scene.ahead)
        high = grids.colour_limit(late)
        numbers, count = grid.numbers[first : last + 1].tolist(), len(ends)
        left, pool = numbers[0] - 0.5, -(-count // MOST_COLUMNS)
        span = left, left + -(-count // pool) * pool  # The last cell is as wide as the others, whatever it covers.
        has_gaps = numbers[-1] - numbers[0] >= count
        self.show(grid.ranks, late / SECOND, span, high / SECOND, MOST_COLUMNS, ends, numbers=numbers * has_gaps)
        self.root.x_range.update(start=left, end=left + count)
        totals = late.sum(axis=1, dtype=float)
        latest = [(grid.ranks[row], totals[row] / SECOND) for row in np.argsort(-totals)[:8].tolist()]
        return LatenessSummary(
            highest=high / SECOND,
            unit=grid.unit,
            first=numbers[0],
            last=numbers[-1],
            is_zoomed=count < len(grid.ends),
            totals=latest,
        )


class MemoryByRank(RankGrid):
    def __init__(self, axis: TimeAxis) -> None:
        plot = axis.plot(HEIGHT, "Memory of each rank over time", sizes=False, name="rank-memory-plot")
        super().__init__(plot, "rank-memory", palette.RANK_MEMORY, "ranks.memory")
        self._curves = models.ColumnDataSource({"xs": [], "ys": []}, name="rank-curves")
        colours = {"fill_color": palette.RANK_MEMORY, "line_color": palette.RANK_MEMORY}
        plot.add_glyph(self._curves, models.Patches(xs="xs", ys="ys", fill_alpha=0.7, line_width=0.5, **colours))
        axis.add_marks(plot, folds_behind=True)

    def draw(self, scene: Scene, count: int) -> RankMemorySummary | None:
        traces = sorted(scene.run.traces, key=lambda trace: trace.rank)
        shown = [(trace, device) for trace in traces if (device := main_device(trace)) is not None]
        if not shown:
            self.clear()
            self._curves.data = {"xs": [], "ys": []}
            return None
        few, ahead = len(shown) <= MOST_PROFILES, offsets(scene.run)
        count, end = count if few else MOST_COLUMNS, max(min(scene.end, scene.latest), scene.start + 1)
        scales = (scene.scale.shifted(ahead[trace.rank] - scene.ahead) for trace, _ in shown)
        span_from_origin = scene.start - scene.origin, end - scene.origin
        values = np.array([
            _highest_allocated(trace, device, scale, span_from_origin, count, exact=few)
            for (trace, device), scale in zip(shown, scales, strict=True)
        ], float)  # fmt: skip
        high, span = max(float(values.max()), 1), (float(scene.seconds(scene.start)), float(scene.seconds(end)))
        self.show(
            [trace.rank for trace, _ in shown], values, span, high, count, devices=[device for _, device in shown]
        )
        self._picture.visible = not few
        xs = np.linspace(*span, count + 1).repeat(2)
        heights = [np.pad(row.repeat(2), 1) / high * 0.9 for row in values] if few else []
        self._curves.data = {
            "xs": [xs] * len(heights),
            "ys": [(i + 0.45 - row).astype(np.float32) for i, row in enumerate(heights)],
        }
        peaks = sorted(((trace.totals(device).peak_allocated, trace.rank) for trace, device in shown), reverse=True)
        listed = peaks if len(peaks) <= 10 else peaks[:7] + peaks[-3:]
        return RankMemorySummary(highest=high, ranks=len(peaks), peaks=[(rank, peak) for peak, rank in listed])
