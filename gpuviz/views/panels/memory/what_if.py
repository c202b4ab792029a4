"""The timeline's What if menu, and the predicted curve of reserved memory that it draws over the real one."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from bokeh import models

from gpuviz.core.array_types import Floats
from gpuviz.session.tables.versions import EVERYTHING
from gpuviz.terminal import printable
from gpuviz.views.drawing import style
from gpuviz.views.palette import PREDICTED
from gpuviz.views.picture_frames import PredictionKey
from gpuviz.views.state import forecasts
from gpuviz.views.state.focus import Focus
from gpuviz.views.state.forecasts import Forecast
from gpuviz.views.state.scene import Scene

OFF = "off"


def menu_options(names: Iterable[str]) -> list[tuple[str, str]]:
    return [(OFF, "What if …"), *((name, printable(name)) for name in names)]


def curve(scene: Scene, forecast: Forecast, count: int) -> tuple[Floats, Floats]:
    """Where each of `count` columns begins, and its highest reserved bytes, as far as those are predicted."""
    edges, levels = scene.edges(count), forecast.levels
    standing = np.searchsorted(levels["time"], edges, "right")
    reserved = np.append(0, levels["reserved"])[standing].astype(float)
    inside = levels[standing[0] : standing[-1]]
    np.maximum.at(reserved, np.searchsorted(edges, inside["time"]) - 1, inside["reserved"])
    first, last = forecast.span
    known = (edges <= min(scene.dated.forecast or scene.latest, scene.latest)) & (edges <= last)
    known[:-1] &= edges[1:] >= first
    known[1:] |= known[:-1]  # The last column needs its right edge too.
    return scene.seconds(edges[known]), reserved[known]


def prediction_key(scene: Scene, forecast: Forecast, reserved: Floats) -> PredictionKey:
    return PredictionKey(
        change=forecast.change,
        peak_reserved=forecast.peak_reserved,
        peak_allocated=forecast.peak_allocated,
        verdict=forecast.verdict,
        command=forecast.command,
        notes=forecast.notes,
        highest=int(reserved.max(initial=0)),
        as_of=scene.elapsed(scene.dated.forecast),
    )


class WhatIf:
    def __init__(self, focus: Focus, plot: Any) -> None:
        self.menu = style.menu("What if", "what-if", lambda name: focus.set(what_if=None if name == OFF else name))
        self.menu.css_classes = ["as-wide-as-its-choice"]
        self._curve = style.source("x", "reserved", name="predicted")
        # The white line under it keeps it apart from the bands.
        for colour, width in (("#ffffffcc", 5.5), (PREDICTED, 3)):
            line = models.Step(x="x", y="reserved", mode="after", line_color=colour, line_width=width)
            plot.add_glyph(self._curve, line.clone(line_join="round"))

    def draw(self, scene: Scene, count: int) -> PredictionKey | str | None:
        """Draw the curve in `count` columns. Returns what to say about it, or why there is none."""
        trace, forecast = scene.trace, scene.forecast
        given = scene.device, trace.versions.of(EVERYTHING)
        names = trace.cache.keep(WhatIf, lambda: list(forecasts.choices(trace, scene.device)), given=given)
        style.assign(
            self.menu,
            options=menu_options(names),
            value=scene.focus.what_if if scene.focus.what_if in names else OFF,
            visible=bool(names),
        )
        if not isinstance(forecast, Forecast):
            style.set_data(self._curve, x=[], reserved=[])
            return forecast
        x, reserved = curve(scene, forecast, count)
        style.set_data(self._curve, x=x, reserved=reserved)
        return prediction_key(scene, forecast, reserved)
