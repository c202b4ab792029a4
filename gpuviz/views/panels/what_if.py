"""The timeline's What if menu, and the predicted curve of reserved memory that it draws over the real one."""

from __future__ import annotations

from typing import Any

import numpy as np
from bokeh import models

from gpuviz.analysis.prediction import limits, settings, what_if
from gpuviz.analysis.prediction.what_if import Prediction
from gpuviz.core import NEVER
from gpuviz.errors import GpuvizError
from gpuviz.terminal import printable
from gpuviz.views import style
from gpuviz.views.focus import Focus, Scene
from gpuviz.views.frames import PredictionKey
from gpuviz.views.palette import PREDICTED

_OFF = "off"


class WhatIf:
    def __init__(self, focus: Focus, plot: Any) -> None:
        self._focus = focus
        self._prediction: Prediction | None = None
        self._problem: str | None = None
        self._asked: object = None
        self._predicted_until = 0
        self.menu = models.Select(options=[(_OFF, "What if …")], value=_OFF, width=96, margin=0, name="what-if")
        self.menu.on_change("value", lambda attr, old, new: focus.set())
        self._curve = models.ColumnDataSource({"x": [], "reserved": []}, name="predicted")
        line = models.Step(x="x", y="reserved", mode="after", line_color=PREDICTED, line_width=2, line_dash=[5, 3])
        plot.add_glyph(self._curve, line)

    def draw(self, scene: Scene, edges: Any) -> PredictionKey | str | None:
        """Returns what the legend should say about the curve, or why there is none."""
        trace, device = scene.trace, scene.device or 0
        style.assign(self.menu, visible=trace.has_segments(device) and not self._focus.exporting)
        others = what_if.candidates(settings.recorded(trace, NEVER), None)[1:]
        choices = {str(each) or "default": each for each in others}
        style.assign(self.menu, options=[(_OFF, "What if …"), *((name, printable(name)) for name in choices)])
        wanted = choices.get(self.menu.value) if self.menu.visible else None
        # A growing run is replayed when a setting is chosen, and once more when it ends.
        if (question := (trace, device, wanted, scene.run.live)) != self._asked:
            self._asked, self._prediction, self._problem, self._predicted_until = question, None, None, scene.latest
            try:
                found = what_if.predict(trace, device, [wanted], limits.of_run(trace, device)) if wanted else [None]
                self._prediction = found[0]
            except GpuvizError as error:
                self._problem = str(error)
        if self._prediction is None:
            if len(self._curve.data["x"]):
                self._curve.data = {"x": [], "reserved": []}
            return self._problem
        levels = self._prediction.outcome.levels
        seconds = np.asarray(scene.seconds(levels["time"]))
        standing = np.searchsorted(seconds, edges, "right") - 1
        reserved = np.where(standing >= 0, levels["reserved"][standing], 0).astype(float)
        inside = (seconds > edges[0]) & (seconds < edges[-1])
        np.maximum.at(reserved, np.searchsorted(edges, seconds[inside]) - 1, levels["reserved"][inside])
        known = edges <= scene.seconds(self._predicted_until)
        self._curve.data = {"x": edges[known], "reserved": reserved[known]}
        prediction, outcome = self._prediction, self._prediction.outcome
        return PredictionKey(
            settings=str(prediction.settings),
            peak_reserved=outcome.peak_reserved,
            verdict=what_if.verdict(prediction) if prediction.limit else None,
            command=None if outcome.ooms else settings.line_to_paste(trace, prediction.settings),
            notes=prediction.notes,
            highest=int(reserved[known].max(initial=0)),
        )
