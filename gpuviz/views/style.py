"""The Bokeh parts that every panel is built from."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from bokeh import events, models
from bokeh.core.property.vectorization import value

from gpuviz.paths import bundled
from gpuviz.units import SECOND

from .bokeh_internals import DISABLE_LONG_PRESS
from .focus import Focus, Scene
from .palette import CURSOR, INK

PANEL_HEIGHT = 290
SIDE_WIDTH = 270
AXIS_WIDTH = 72  # It is the same for every plot on the time axis, so that they line up.
COLUMN_PX = 2  # A spike that is one pixel wide would be smoothed away.
SIDES = ("left", "right", "top", "bottom")
FONT = {"text_font": value("system-ui, sans-serif"), "text_font_size": value("11px")}
_TOOLTIP = (
    '<div style="white-space:pre;color:#1f2328;background:#fff;box-shadow:0 0 0 4px #fff;'
    'font:12px/1.4 system-ui,sans-serif">$index{text}</div>'
)


@functools.cache
def asset(name: str) -> str:
    return (bundled("widgets") / name).read_text(encoding="utf-8")


def assign(model: Any, **values: Any) -> None:
    """Set only the properties that differ. Bokeh would validate the others too, which is most of a frame's cost."""
    for name, new in values.items():
        if getattr(model, name) != new:
            setattr(model, name, new)


def div(**options: Any) -> Any:
    return models.Div(**{"disable_math": True, "margin": 0, "sizing_mode": "stretch_width", **options})


def side_panel(name: str | None = None) -> Any:
    styles = {"overflow-y": "auto", "flex": "none"}
    return div(
        sizing_mode="fixed", width=SIDE_WIDTH, height=PANEL_HEIGHT, margin=(6, 0, 0, 14), styles=styles, name=name
    )


def row(*children: Any, **options: Any) -> Any:
    styles = {"align-items": "center", **options.pop("styles", {})}
    return models.Row(children=list(children), sizing_mode="stretch_width", styles=styles, **options)


def column(*children: Any, **options: Any) -> Any:
    return models.Column(children=list(children), sizing_mode="stretch_width", styles={"min-width": "0"}, **options)


def beside(main: Any, *sides: Any) -> Any:
    return row(main, *sides, styles={"align-items": "start"})


def button(label: str, on_click: Any, name: str | None = None) -> Any:
    made = models.Button(label=label, margin=(0, 0, 0, 6), name=name)
    made.on_click(on_click)
    return made


def switch(focus: Focus, labels: Sequence[str], *panes: Sequence[Any]) -> Any:
    """Buttons that show one pane from each of `panes`. They work in the browser, even if the kernel is busy."""
    buttons = models.RadioButtonGroup(labels=list(labels), active=0, margin=(0, 12, 0, 0))

    def show(index: int) -> None:
        for choices in panes:
            for number, pane in enumerate(choices):
                pane.visible = number == index

    show(0)
    code = "for (const choices of panes) choices.forEach((pane, index) => { pane.visible = index === cb_obj.active })"
    buttons.js_on_change("active", models.CustomJS(args={"panes": [list(choices) for choices in panes]}, code=code))
    buttons.on_change("active", lambda attr, old, new: show(new))
    buttons.on_change("active", lambda attr, old, new: focus.set())
    return buttons


def source(*columns: str, name: str | None = None) -> Any:
    return models.ColumnDataSource({column: [] for column in columns}, name=name)


def step_source(*columns: str, name: str) -> Any:
    """A source for `band`. It starts with one point, because BokehJS hangs when it paints an empty step area."""
    return models.ColumnDataSource({column: [0] for column in columns}, name=name)


def set_data(source: Any, **columns: list[Any]) -> None:
    """Fill a small source that seldom changes, sending it only when it does."""
    if source.data != columns:
        source.data = columns


def plot(height: int, **options: Any) -> Any:
    """A bare plot. Bokeh's `figure` adds axes and extra glyphs, which would slow down the first picture."""
    made = models.Plot(
        **{"x_range": models.Range1d(0, 1), "y_range": models.Range1d(0, 1), "toolbar_location": None, **options},
        height=height,
        sizing_mode="stretch_width",
        title=None,
        min_border=0,
        background_fill_color=None,
        border_fill_color=None,
        outline_line_color=None,
        context_menu=None,
    )
    made.js_on_event(events.MouseEnter, models.CustomJS(code=DISABLE_LONG_PRESS))
    return made


def with_axes(plot: Any) -> Any:
    plot.update(min_border_left=AXIS_WIDTH, min_border_right=30, min_border_top=6)
    for side in ("below", "left"):
        axis = models.LinearAxis(
            axis_line_color=None,
            minor_tick_line_color=None,
            major_tick_line_color=None,
            major_tick_out=0,
            major_label_text_color=INK,
            **{f"major_label_{name}": setting.value for name, setting in FONT.items()},
        )
        plot.add_layout(axis, side)
    return plot


def boxes(plot: Any, source: Any, fill: Any, line: Any, *, y_range_name: str = "default", **options: Any) -> Any:
    """Rectangles, whose sides are the columns left, right, top and bottom unless `options` say otherwise."""
    sides = {side: side for side in SIDES}
    glyph = models.Quad(**(sides | options), fill_color=fill, line_color=line)
    return plot.add_glyph(source, glyph, y_range_name=y_range_name)


def labels(plot: Any, source: Any, colour: str, *, y_range_name: str = "default") -> None:
    """Draw each box's `label` just inside its left edge."""
    glyph = models.Text(
        x="left", y="middle", text="label", x_offset=4, text_baseline="middle", text_color=colour, **FONT
    )
    plot.add_glyph(source, glyph, y_range_name=y_range_name)


def band(plot: Any, source: Any, low: str | float, high: str, colour: str, alpha: float = 1) -> None:
    plot.add_glyph(
        source, models.VAreaStep(x="x", y1=low, y2=high, step_mode="after", fill_color=colour, fill_alpha=alpha)
    )


def image(plot: Any, source: Any, mapper: Any, y: str | float) -> Any:
    return plot.add_glyph(source, models.Image(image="image", x="x", y=y, dw="width", dh="height", color_mapper=mapper))


def tooltip(plot: Any, renderers: list[Any], body: str, mode: str = "mouse", **arguments: Any) -> None:
    """`body` is JavaScript that returns plain text, given `row`: the hovered row of the first renderer's source."""
    prelude = (
        "const row = Object.fromEntries(Object.entries(source.data).map(([k, v]) => [k, v[special_vars.index]]))\n"
    )
    formatter = models.CustomJSHover(
        args={"source": renderers[0].data_source, **arguments}, code=asset("format.js") + prelude + body
    )
    hover = models.HoverTool(
        renderers=renderers,
        tooltips=_TOOLTIP,
        formatters={"$index": formatter},
        mode=mode,
        point_policy="follow_mouse",
        line_policy="none",
        show_arrow=False,
        limit=1,
        visible=False,
    )
    plot.add_tools(hover)


def _ticks(expression: str) -> Any:
    return models.CustomJSTickFormatter(code=f"{asset('format.js')}\nreturn tickLabel(tick, ticks, {expression})")


class TimeAxis:
    """The one time range and cursor that every plot shares."""

    # The browser owns the range, so that a frame already on its way cannot undo a zoom.
    _FOLLOW = """
        const {start: [start], end: [end], moved: [moved]} = extent.data
        if (moved) range.tags = []
        if (!range.tags.length) range.setv({start, end})
    """

    def __init__(self, focus: Focus) -> None:
        self._focus = focus
        self.range = models.Range1d(0, 1, syncable=False, min_interval=1e-6)
        self._extent = models.ColumnDataSource({"start": [0], "end": [1], "moved": [False]})
        self._cursor = models.ColumnDataSource({"x": [0.0]}, name="cursor")
        follow = models.CustomJS(args={"range": self.range, "extent": self._extent}, code=self._FOLLOW)
        self._extent.js_on_change("data", follow)
        self._shown: tuple[float, float] | None = None

    def draw(self, scene: Scene) -> None:
        focus = self._focus
        start, end, cursor = ((time - scene.origin) / SECOND for time in (scene.start, scene.end, scene.cursor))
        self.range.update(start=start, end=end)  # This is not sent, but a new view starts from it.
        if focus.moved or (focus.window is None and self._shown != (start, end)):
            self._extent.data = {"start": [start], "end": [end], "moved": [focus.moved]}
        self._shown, focus.moved = (start, end), False
        if self._cursor.data["x"][0] != cursor:
            self._cursor.data = {"x": [cursor]}

    def plot(self, height: int, *, sizes: bool = True, **options: Any) -> Any:
        made = with_axes(plot(height, x_range=self.range, **options))
        made.tags = [self._extent]
        made.xaxis.formatter = _ticks('["s", 1]')
        if sizes:
            ticker = models.AdaptiveTicker(base=2, mantissas=[1], desired_num_ticks=4, min_interval=1)
            made.yaxis[0].update(formatter=_ticks("sizeUnit(Math.max(...ticks))"), ticker=ticker)
            made.add_layout(models.Grid(dimension=1, ticker=ticker, grid_line_color=INK, grid_line_alpha=0.18))
        made.add_glyph(self._cursor, models.VSpan(x="x", line_color=CURSOR, line_width=1.5), level="annotation")
        wheel = models.WheelZoomTool(dimensions="width", speed=1 / 300, visible=False)
        box = models.BoxZoomTool(dimensions="width", description="Drag to zoom")
        made.add_tools(wheel, box, models.PanTool(dimensions="width", description="Drag to pan"))
        made.toolbar.update(active_scroll=wheel, active_drag=box, logo=None)

        made.js_on_event(events.RangesUpdate, models.CustomJS(args={"range": self.range}, code='range.tags = ["held"]'))
        made.on_event(events.RangesUpdate, self._zoomed)
        made.on_event(events.Tap, self._clicked)
        made.on_event(events.DoubleTap, lambda event: self.show_everything())
        return made

    def show_everything(self) -> None:
        self._focus.set(window=None, cursor=None, block=None, call=None, moved=True)

    def _zoomed(self, event: Any) -> None:
        start, end = self._focus.time(event.x0), self._focus.time(event.x1)
        self._focus.set(window=(start, max(end, start + 1000)))

    def _clicked(self, event: Any) -> None:
        if event.x is not None:
            self._focus.set(cursor=self._focus.time(event.x), block=None)
