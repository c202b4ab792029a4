"""The Steps tab: a bar for each step, split by where its time went."""

from __future__ import annotations

from typing import ClassVar

import numpy as np
from bokeh import models

from gpuviz.analysis.timing.steps import OVERLAPPING, PARTS, Steps, has_spilled, steps_between
from gpuviz.analysis.timing.typical_step import typical_step
from gpuviz.core.array_types import Indexes
from gpuviz.units import SECOND
from gpuviz.views import palette
from gpuviz.views.drawing import style
from gpuviz.views.drawing.renderer import Renderer
from gpuviz.views.drawing.time_axis import TimeAxis
from gpuviz.views.frames import Empty, StepsFrame
from gpuviz.views.state.focus import Focus
from gpuviz.views.state.scene import Scene

MOST_BARS, MOST_EXPORTED_BARS = 400, 5000
MOST_CHUNKS, MOST_EXPORTED_CHUNKS = 2, 16  # A step's parts need a replay of its chunk.


def _longest_of_each_run(steps: Steps, most: int) -> Indexes:
    """Cut the steps into `most` runs. Each is drawn as its longest step, so that a slow one is never hidden."""
    size = -(-len(steps) // most)
    lengths = np.pad(steps["ended_at"] - steps["started_at"], (0, -len(steps) % size)).reshape(-1, size)
    return np.arange(len(lengths)) * size + lengths.argmax(axis=1)


def _frame(scene: Scene) -> StepsFrame | Empty:
    run, trace, exporting = scene.run, scene.trace, scene.focus.exporting
    if not (typical := typical_step(run, trace)):
        return Empty(empty="spilled" if has_spilled(run) else "no_steps" if trace.has_heartbeats else "not_in_file")
    chunks = MOST_EXPORTED_CHUNKS if exporting else MOST_CHUNKS
    steps = steps_between(run, trace, scene.start, min(scene.end, scene.latest), most_chunks=chunks)
    # A step that the GPU has not finished has only the host's times, which would lie under an earlier step's bar.
    is_in_order = steps["started_at"] >= np.maximum.accumulate(np.append(0, steps["ended_at"][:-1]))[: len(steps)]
    steps = steps[is_in_order & (steps["host_ended_at"] <= scene.latest)]
    most = MOST_EXPORTED_BARS if exporting else MOST_BARS
    shown = steps[_longest_of_each_run(steps, most)] if len(steps) else steps
    size = max(-(-len(steps) // most), 1)
    columns = {name: np.where(shown[name] < 0, -1, shown[name] / SECOND) for name in PARTS + OVERLAPPING}
    columns |= {"length": (shown["ended_at"] - shown["started_at"]) / SECOND}
    columns |= {"step": shown["step"], "peak_allocated": shown["peak_allocated"]}
    columns["left"] = scene.seconds(steps["started_at"][::size])
    columns["right"] = scene.seconds(
        np.append(steps["ended_at"][size - 1 :: size], steps["ended_at"][-1:])[: len(shown)]
    )
    return StepsFrame(
        cursor=scene.seconds(scene.cursor),
        steps=columns,
        steps_in_a_bar=size,
        typical={name: -1 if time is None else time / SECOND for name, time in typical.times.items()}
        | {"length": typical.length / SECOND},
        on_gpu=any(device >= 0 for device in trace.devices),
    )


class StepsPanel:
    title: ClassVar[str] = "Steps"

    def __init__(self, focus: Focus, axis: TimeAxis) -> None:
        plot = axis.plot(style.PANEL_HEIGHT - 28, "The length of each step", sizes=False, name="steps-plot")
        ticks = f"{style.asset('format.js')}\nreturn tick ? duration(tick) : '0'"
        plot.yaxis[0].update(
            formatter=models.CustomJSTickFormatter(code=ticks), ticker=models.BasicTicker(desired_num_ticks=4)
        )
        bars = style.source(*style.SIDES, "colour", "name", "step", name="step-bars")
        marks = style.source("left", "right", "height", name="step-communication")
        style.tooltip(plot, style.boxes(plot, bars, "colour", None), "tabs.step")
        line = models.Segment(x0="left", x1="right", y0="height", y1="height", line_color=palette.ALARM, line_width=2)
        plot.add_glyph(marks, line)
        legend, side = style.div(margin=(9, 0, 6, style.AXIS_WIDTH)), style.details("step-details")
        parts = {"plot": plot, "bars": bars, "marks": marks, "legend": legend, "side": side}
        self._renderer = Renderer("steps", style.beside(style.column(legend, plot), side), parts)
        self.root = self._renderer.root

    def draw(self, scene: Scene, *, everything: bool) -> None:
        self._renderer.show(_frame(scene))
