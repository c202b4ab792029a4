"""The one time range and cursor that every plot over time shares."""

from __future__ import annotations

import json
from typing import Any

from bokeh import events, models

from gpuviz.units import SECOND
from gpuviz.views.palette import CURSOR, INK
from gpuviz.views.state.focus import Focus
from gpuviz.views.state.scene import Scene

from . import style

KEYS = "Arrow keys move the cursor, plus and minus zoom, Page Up and Page Down pan, and Home shows everything."
NARROWEST = 1000  # In nanoseconds.
# The browser owns the range while it is zoomed, so that a frame already on its way cannot undo a zoom.
_FOLLOW = """
    const {start: [start], end: [end], moved: [moved]} = extent.data
    if (moved) range.tags = []
    if (!range.tags.length) range.setv({start, end})
"""
_TIME_LABEL = 'tickLabel(toTime(folds, tick), ticks, toTime(folds, ticks.at(-1)) < 0.1 ? ["ms", 1e-3] : ["s", 1])'


def _ticks(label: str, **arguments: Any) -> Any:
    return models.CustomJSTickFormatter(
        args=arguments, code=f"{style.scripts('format.js', 'folds.js')}\nreturn {label}"
    )


class TimeAxis:
    def __init__(self, focus: Focus) -> None:
        self._focus = focus
        self.range = models.Range1d(0, 1, syncable=False, min_interval=1e-6)
        self.folds = style.source("start", "end", "left", "right", name="folds")
        self._extent = models.ColumnDataSource({"start": [0], "end": [1], "moved": [0]}, name="extent")
        self._cursor = models.ColumnDataSource({"x": [0.0]}, name="cursor")
        follow = models.CustomJS(args={"range": self.range, "extent": self._extent}, code=_FOLLOW)
        self._extent.js_on_change("data", follow)
        self._extent.on_change("tags", lambda attr, old, new: self._act(json.loads(new[0])))
        self._shown: tuple[float, float] | None = None
        self._in_browser: tuple[int, int] | None = None  # The window that the browser is known to have.
        self._moves = 0
        self._scale = focus.scale

    def draw(self, scene: Scene) -> None:
        window, scale = scene.focus.window, scene.scale
        start, end, cursor = (float(scene.seconds(time)) for time in (scene.start, scene.end, scene.cursor))
        self.range.update(start=start, end=end)  # This is not sent, but a new view starts from it.
        moved = window != self._in_browser or (window is not None and scale != self._scale)
        self._moves += moved  # Bokeh does not send the same data twice, so each move gets a number of its own.
        if moved or (window is None and self._shown != (start, end)):
            self._extent.data = {"start": [start], "end": [end], "moved": [self._moves if moved else 0]}
        self._shown, self._in_browser, self._scale = (start, end), window, scale
        style.set_data(self._cursor, x=[cursor])
        times, positions = (knots / SECOND for knots in scale.knots)
        style.set_data(self.folds, start=times[::2], end=times[1::2], left=positions[::2], right=positions[1::2])

    def plot(self, height: int, label: str, *, sizes: bool = True, **options: Any) -> Any:
        made = style.with_axes(style.plot(height, f"{label}. {KEYS}", x_range=self.range, **options))
        made.tags = [self._extent, self._cursor]  # widgets/input.js finds them here.
        made.xaxis.formatter = _ticks(_TIME_LABEL, folds=self.folds)
        made.xaxis.major_label_policy = models.NoOverlap(min_distance=10)
        if sizes:
            ticker = models.AdaptiveTicker(base=2, mantissas=[1], desired_num_ticks=4, min_interval=1)
            made.yaxis[0].update(
                formatter=_ticks("tickLabel(tick, ticks, sizeUnit(Math.max(...ticks)))"), ticker=ticker
            )
            made.add_layout(models.Grid(dimension=1, ticker=ticker, grid_line_color=INK, grid_line_alpha=0.18))
        wheel = models.WheelZoomTool(dimensions="width", speed=1 / 300, visible=False)
        box = models.BoxZoomTool(dimensions="width", description="Drag to zoom")
        made.add_tools(wheel, box, models.PanTool(dimensions="width", description="Drag to pan"))
        made.toolbar.update(active_scroll=wheel, active_drag=box, logo=None)

        made.js_on_event(events.RangesUpdate, models.CustomJS(args={"range": self.range}, code='range.tags = ["held"]'))
        made.on_event(events.RangesUpdate, self._zoomed)
        made.on_event(events.Tap, self._clicked)
        made.on_event(events.DoubleTap, lambda event: self.show_everything())
        return made

    def add_marks(self, plot: Any, *, folds_behind: bool = False) -> None:
        """Add the folds and the cursor. Call it last: a higher level would draw them on top too, but unclipped."""
        hatching = {"hatch_pattern": "/", "hatch_color": INK, "hatch_alpha": 0.5, "hatch_scale": 9}
        strip = models.VStrip(x0="left", x1="right", fill_color="#8c94a040", line_color=None, **hatching)
        folds = plot.add_glyph(self.folds, strip, level="underlay" if folds_behind else "glyph")
        style.tooltip(plot, folds, "timeline.fold")
        plot.add_glyph(self._cursor, models.VSpan(x="x", line_color=CURSOR, line_width=1.5))

    def show_everything(self) -> None:
        self._focus.set(window=None, cursor=None, block=None, call=None, step=None)

    def _window(self, left: float, right: float) -> tuple[int, int]:
        return (start := self._focus.time(left)), max(self._focus.time(right), start + NARROWEST)

    def _zoomed(self, event: Any) -> None:
        self._in_browser = self._window(event.x0, event.x1)
        self._focus.set(window=self._in_browser)

    def _clicked(self, event: Any) -> None:
        if event.x is not None:
            self._focus.set(cursor=self._focus.time(event.x), block=None)

    def _act(self, action: dict[str, Any]) -> None:
        """The browser asks for a `window`, a `cursor` or both, after a key or a click on a cell."""
        if action.get("everything"):
            self.show_everything()
        if "window" in action:
            self._focus.set(window=self._window(*action["window"]))
        if "cursor" in action:
            self._focus.set(cursor=self._focus.time(action["cursor"]), block=None)
