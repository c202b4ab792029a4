"""Pictures with a row for each rank: lateness by step, and memory over time."""

from __future__ import annotations

from typing import Any

import numpy as np
from bokeh import events, models

from gpuviz.analysis.attribution.owners import owners_of
from gpuviz.analysis.blocks import timeline
from gpuviz.analysis.blocks.folds import TimeScale
from gpuviz.analysis.ranks import grids
from gpuviz.analysis.ranks.calls.clocks import offsets
from gpuviz.analysis.ranks.calls.matching import MatchedCalls
from gpuviz.analysis.selection import main_device
from gpuviz.core.array_types import Floats, Indexes, Times
from gpuviz.session.trace import Trace
from gpuviz.units import SECOND
from gpuviz.views import palette
from gpuviz.views.drawing import style
from gpuviz.views.drawing.time_axis import TimeAxis
from gpuviz.views.frames import LatenessSummary, RankMemorySummary
from gpuviz.views.state.focus import Focus
from gpuviz.views.state.scene import Scene

from .lanes import HEIGHT

MOST_ROWS, MOST_COLUMNS = 64, 160  # These keep a cell large enough to see.
MOST_PROFILES = 16  # Up to this many ranks, each one's memory is drawn as a curve.

_CELL_TIP = """
    const {x, y} = special_vars, [height, width] = row.image.shape
    const i = Math.min(Math.floor((y - row.y) / row.height * height), height - 1)
    const j = Math.min(Math.floor((x - row.x) / row.width * width), width - 1)
    const cell = row.image[i * width + j], [first, last] = [ranks.data.first[i], ranks.data.last[i]]
    const who = first === last ? `rank ${first}` : `ranks ${first} to ${last}, at most`
"""


def _shades(colour: str) -> list[str]:
    """Shades that grow more opaque, so that they read the same in light and dark themes."""
    return [f"{colour}{alpha:02x}" for alpha in range(15, 256, 8)]


def _highest_allocated(
    trace: Trace, device: int, scale: TimeScale, span_from_origin: tuple[int, int], count: int, *, exact: bool
) -> Floats:
    start, end = (scale.origin + time for time in span_from_origin)
    if not scale.folds:
        return grids.highest_allocated(trace, device, start, end, count, exact=exact)
    columns = timeline.columns(trace, device, owners_of(trace).grouping("phase"), start, end, count, 0, scale)
    return columns.allocated.astype(float) * (scale.edges(start, end, count)[:-1] <= trace.end)


class RankGrid:
    def __init__(self, focus: Focus, plot: Any, name: str, colour: str, tip: str) -> None:
        self._focus, self.root = focus, plot
        self._image = models.ColumnDataSource({key: [] for key in ("image", "x", "y", "width", "height")}, name=name)
        self._ranks = models.ColumnDataSource({"first": [], "last": []})
        self._mapper = models.LinearColorMapper(_shades(colour), low=0, high=1)
        self._picture = style.image(plot, self._image, self._mapper, "y")
        block = models.Block(x="x", y="y", width="width", height="height", fill_color=None, line_color=None)
        cover = plot.add_glyph(self._image, block)
        style.tooltip(plot, [cover], _CELL_TIP + tip, ranks=self._ranks)
        plot.yaxis.ticker = models.FixedTicker(ticks=[])
        plot.yaxis.formatter = models.CustomJSTickFormatter(
            args={"ranks": self._ranks}, code="return `rank ${ranks.data.first[tick] ?? ''}`"
        )
        plot.update(min_border_bottom=20)
        plot.on_event(events.Tap, self._clicked)
        self._drawn: tuple[list[int], Indexes, Floats] | None = None

    def show(self, ranks: list[int], values: Floats, left: float, right: float, high: float, columns: int) -> None:
        cells, rows, _ = grids.pooled(values, MOST_ROWS, columns)
        self._image.data = {
            "image": [cells.astype(np.float32)],
            "x": [left],
            "y": [-0.5],
            "width": [right - left],
            "height": [len(cells)],
        }
        bounds = {"first": [ranks[row] for row in rows], "last": [ranks[row - 1] for row in [*rows[1:], len(ranks)]]}
        if self._ranks.data != bounds:
            self._ranks.data = bounds
        self._mapper.high, self._drawn = high, (ranks, rows, values)
        self.root.y_range.update(start=max(len(cells), 4) - 0.5, end=-0.5)
        self.root.yaxis[0].ticker.ticks = list(range(0, len(cells), -(-len(cells) // 16)))

    def clear(self) -> None:
        self._image.data, self._drawn = {key: [] for key in self._image.data}, None
        self.root.y_range.update(start=0, end=1)
        self.root.yaxis[0].ticker.ticks = []

    def _clicked(self, event: Any) -> None:
        """Selects the rank that gave the cell its colour."""
        if not self._drawn or event.x is None or event.y is None:
            return
        ranks, rows, values = self._drawn
        if 0 <= round(event.y) < len(rows):
            first, last = [*rows, len(ranks)][round(event.y) :][:2]
            column = int((event.x - self._image.data["x"][0]) / self._image.data["width"][0] * values.shape[1])
            reach = -(-values.shape[1] // MOST_COLUMNS)
            near = values[first:last, max(column - reach + 1, 0) : max(column + reach, 1)]
            self._focus.set(rank=ranks[first + int(near.max(axis=1, initial=0).argmax())])


class LatenessMap(RankGrid):
    def __init__(self, focus: Focus) -> None:
        plot = style.with_axes(style.plot(HEIGHT, "Lateness of each rank", name="lateness-plot"))
        plot.xaxis.ticker = models.AdaptiveTicker(min_interval=1)
        super().__init__(
            focus,
            plot,
            "lateness",
            palette.LATE,
            "return `${who}: ${duration(cell)} late, at number ${Math.round(x)}`",
        )
        self._ends: Times = np.zeros(0, np.int64)
        self._ahead = 0

    def draw(self, scene: Scene, matched: MatchedCalls) -> LatenessSummary | None:
        grid = grids.lateness_grid(matched)
        if grid is None:
            self.clear()
            self.root.x_range.update(start=0, end=1)
            return None
        first, last = np.searchsorted(grid.ends, [scene.start - scene.ahead, scene.end - scene.ahead]).clip(
            0, len(grid.ends) - 1
        )
        late, self._ends, self._ahead = grid.late[:, first : last + 1], grid.ends, scene.ahead
        high = grids.colour_limit(late)
        self.show(grid.ranks, late / SECOND, first + 0.5, last + 1.5, high / SECOND, MOST_COLUMNS)
        self.root.x_range.update(start=first + 0.5, end=last + 1.5)
        totals = late.sum(axis=1, dtype=float)
        latest = [(grid.ranks[row], totals[row] / SECOND) for row in np.argsort(-totals)[:8].tolist()]
        return LatenessSummary(highest=high / SECOND, unit=grid.unit, totals=latest)

    def _clicked(self, event: Any) -> None:
        super()._clicked(event)
        if self._drawn and event.x is not None and 0 < round(event.x) <= len(self._ends):
            self._focus.set(cursor=int(self._ends[round(event.x) - 1]) + self._ahead)


class MemoryByRank(RankGrid):
    def __init__(self, focus: Focus, axis: TimeAxis) -> None:
        plot = axis.plot(HEIGHT, "Memory of each rank over time", sizes=False, name="rank-memory-plot")
        super().__init__(focus, plot, "rank-memory", palette.RANK_MEMORY, "return `${who}: ${size(cell)} allocated`")
        self._curves = models.ColumnDataSource({"xs": [], "ys": []}, name="rank-curves")
        colours = {"fill_color": palette.RANK_MEMORY, "line_color": palette.RANK_MEMORY}
        plot.add_glyph(self._curves, models.Patches(xs="xs", ys="ys", fill_alpha=0.7, line_width=0.5, **colours))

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
        ])  # fmt: skip
        high, span = max(float(values.max()), 1), (float(scene.seconds(scene.start)), float(scene.seconds(end)))
        self.show([trace.rank for trace, _ in shown], values, *span, high, count)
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
