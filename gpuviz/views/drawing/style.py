"""The Bokeh parts that every panel is built from."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from bokeh import events, models
from bokeh.core.property.vectorization import value

from gpuviz.paths import bundled
from gpuviz.views.palette import INK

from .bokeh_internals import DISABLE_LONG_PRESS

PANEL_HEIGHT = 290
# Every plot over time has these margins and a side panel of this width, so that their cursors line up.
AXIS_WIDTH, TOOLBAR_WIDTH = 72, 30
SIDE_WIDTH = "clamp(180px, 26%, 320px)"
SIDES = ("left", "right", "top", "bottom")
FONT = {"text_font": value("system-ui, sans-serif"), "text_font_size": value("11px")}
_TOOLTIP = (
    '<div style="white-space:pre;color:#1f2328;background:#fff;box-shadow:0 0 0 4px #fff;'
    'font:12px/1.4 system-ui,sans-serif">$index{text}</div>'
)


@functools.cache
def asset(name: str) -> str:
    return (bundled("widgets") / name).read_text(encoding="utf-8")


def scripts(*names: str) -> str:
    return "\n".join(map(asset, names))


def assign(model: Any, **values: Any) -> None:
    """Set only the properties that differ. Bokeh would validate the others too, which is most of a frame's cost."""
    for name, new in values.items():
        if getattr(model, name) != new:
            setattr(model, name, new)


def div(**options: Any) -> Any:
    return models.Div(**{"disable_math": True, "margin": 0, "sizing_mode": "stretch_width", **options})


def takes_input(label: str) -> dict[str, str]:
    """The HTML attributes of an element whose keys and clicks go to its panel's script. See widgets/input.js."""
    return {"data-gpuviz-input": "", "role": "group", "aria-label": label}


def details(name: str | None = None) -> Any:
    """Text for a side panel. It scrolls if it is too long."""
    return div(styles={"overflow-y": "auto", "min-height": "0", "flex": "1 1 0"}, name=name)


def row(*children: Any, **options: Any) -> Any:
    styles = {"align-items": "center", "gap": "6px", **options.pop("styles", {})}
    return models.Row(children=list(children), sizing_mode="stretch_width", styles=styles, **options)


def controls(*children: Any, **options: Any) -> Any:
    """A row that wraps when the screen is too narrow for it."""
    return row(*children, styles={"flex-wrap": "wrap", "gap": "4px 8px", "container-type": "inline-size"}, **options)


def filler(name: str | None = None) -> Any:
    """Text that fills the remaining width in `controls`."""
    return div(name=name, styles={"flex": "1 1 120px"})


def column(*children: Any, **options: Any) -> Any:
    return models.Column(children=list(children), sizing_mode="stretch_width", styles={"min-width": "0"}, **options)


def beside(main: Any, *side: Any) -> Any:
    """Put a side panel to the right of `main`, and make it as tall."""
    styles = {"width": SIDE_WIDTH, "flex": "none", "align-self": "stretch", "height": "auto", "padding-top": "6px"}
    return row(main, models.Column(children=list(side), styles=styles), styles={"align-items": "start", "gap": "12px"})


def button(label: str, on_click: Any, name: str | None = None) -> Any:
    made = models.Button(label=label, margin=0, name=name, styles={"flex": "none"})
    made.on_click(on_click)
    return made


def menu(label: str, name: str, on_choice: Callable[[str], None]) -> Any:
    made = models.Select(margin=0, visible=False, name=name, html_attributes={"role": "group", "aria-label": label})
    made.on_change("value", lambda attr, old, new: on_choice(new) if new in dict(made.options) else None)
    return made


class Switch:
    """Buttons that show one pane from each of `panes`. They work in the browser, even if the kernel is busy."""

    _SHOW = """
        const show = (pane, index) => pane.setv({visible: index === cb_obj.active}, {sync: false})
        for (const choices of panes) choices.forEach(show)
    """

    def __init__(
        self, labels: Sequence[str], on_choice: Callable[[int], None], *panes: Sequence[Any], name: str
    ) -> None:
        self._panes = [list(choices) for choices in panes]
        self.root = models.RadioButtonGroup(labels=list(labels), name=name, margin=0, styles={"flex": "none"})
        self.draw(0)
        self.root.js_on_change("active", models.CustomJS(args={"panes": self._panes}, code=self._SHOW))
        self.root.on_change("active", lambda attr, old, new: None if new is None else on_choice(new))

    def draw(self, active: int | None) -> None:
        assign(self.root, active=active)
        for choices in self._panes:
            for index, pane in enumerate(choices):
                assign(pane, visible=index == active)


def source(*columns: str, name: str | None = None) -> Any:
    return models.ColumnDataSource({column: [] for column in columns}, name=name)


def step_source(*columns: str, name: str) -> Any:
    """A source for `band`. It starts with one point, because BokehJS hangs when it paints an empty step area."""
    return models.ColumnDataSource({column: [0] for column in columns}, name=name)


def set_data(source: Any, **columns: Any) -> None:
    """Fill a source with lists or arrays, sending them only if they have changed."""
    if not all(np.array_equal(source.data[name], values) for name, values in columns.items()):
        source.data = columns


def plot(height: int, label: str, **options: Any) -> Any:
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
        html_attributes=takes_input(label),
    )
    made.js_on_event(events.MouseEnter, models.CustomJS(code=DISABLE_LONG_PRESS))
    return made


def bare_axis(**options: Any) -> Any:
    """An axis that is only its labels."""
    return models.LinearAxis(
        axis_line_color=None,
        minor_tick_line_color=None,
        major_tick_line_color=None,
        major_tick_out=0,
        major_label_text_color=INK,
        **{f"major_label_{name}": setting.value for name, setting in FONT.items()},
        **options,
    )


def with_axes(plot: Any) -> Any:
    plot.update(min_border_left=AXIS_WIDTH, min_border_right=TOOLBAR_WIDTH, min_border_top=6)
    for side in ("below", "left"):
        plot.add_layout(bare_axis(), side)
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


def tooltip(plot: Any, renderer: Any, name: str, **arguments: Any) -> None:
    """`name` is a file in widgets/tooltips and a function in it, such as `timeline.column`.

    The function is given the hovered row of the renderer's source and the pointer, and it can use `arguments` by name.
    """
    file, function = name.split(".")
    code = scripts("format.js", "folds.js", "tables.js", f"tooltips/{file}.js")
    formatter = models.CustomJSHover(
        args={"source": renderer.data_source, **arguments},
        code=f"{code}\nreturn tooltips.{function}(rowOf(source.data, special_vars.index), special_vars)",
    )
    hover = models.HoverTool(
        renderers=[renderer],
        tooltips=_TOOLTIP,
        formatters={"$index": formatter},
        point_policy="follow_mouse",
        line_policy="none",
        show_arrow=False,
        limit=1,
        visible=False,
    )
    plot.add_tools(hover)
