"""The Bokeh parts that every view is built from."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from bokeh import events, models
from bokeh.core.property.vectorization import value

from ..paths import bundled
from ..units import SECOND
from . import markup
from .focus import Focus, Scene
from .palette import CURSOR, INK

PANEL_HEIGHT = 290
SIDE_WIDTH = 270
AXIS_WIDTH = 72  # the same for every plot on the time axis, so that they line up
COLUMN_PX = 2  # a one-pixel spike would be smoothed away
FONT = {"text_font": value("system-ui, sans-serif"), "text_font_size": value("11px")}
_TOOLTIP = (
    '<div style="white-space:pre;color:#1f2328;background:#fff;box-shadow:0 0 0 4px #fff;'
    'font:12px/1.4 system-ui,sans-serif">$index{text}</div>'
)
# BokehJS takes a button that is held for 0.3 s as a long press, and ignores the drag or click. It has no option for it.
_NO_LONG_PRESS = """
    const gestures = cb_context.index.find_one(cb_obj.origin)?.canvas_view?.ui_event_bus?.ui_gestures
    if (gestures) gestures._pointer_timeout = () => {}
"""
TRIMMED = "The detail at the cursor was dropped to keep within max_disk. Click a later moment on the timeline."
NOTHING_YET = "No tensor has been allocated since the recording began. Run some PyTorch code and it will appear here."


@functools.cache
def asset(name: str) -> str:
    return (bundled("widgets") / name).read_text(encoding="utf-8")


def assign(model: Any, **values: Any) -> None:
    """Bokeh validates even a value that has not changed, which is most of what a frame would cost."""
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
    """Shows one of each `panes` at a time. The browser does it alone, so it works even if the kernel cannot hear."""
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


class Placeholder:
    """Stands in for a view's content, saying why there is none."""

    def __init__(self, content: Any, height: int = PANEL_HEIGHT + 6) -> None:
        self._content, self._message = content, div(visible=False, height=height)
        self.root = column(self._message, content)

    def explain(self, reason: str | None) -> bool:
        assign(self._message, text=markup.tag("div", reason or "", "empty"), visible=bool(reason))
        assign(self._content, visible=not reason)
        return bool(reason)


def plot(height: int, **options: Any) -> Any:
    """Not a `figure`, whose spare axes and three glyphs for each renderer take much of the time to a first picture."""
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
    made.js_on_event(events.MouseEnter, models.CustomJS(code=_NO_LONG_PRESS))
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
    sides = {side: side for side in ("left", "right", "top", "bottom")}
    glyph = models.Quad(**(sides | options), fill_color=fill, line_color=line)
    return plot.add_glyph(source, glyph, y_range_name=y_range_name)


def labels(plot: Any, source: Any, colour: str, *, y_range_name: str = "default") -> None:
    """Each box's `label`, inside its left edge."""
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
        self.range.update(start=start, end=end)  # not sent, but it is where a new view starts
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
