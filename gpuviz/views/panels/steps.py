"""The Steps tab: a bar for each step, split by where its time went, or each rank's typical step side by side."""

from __future__ import annotations

from typing import ClassVar

import numpy as np
from bokeh import models

from gpuviz.analysis.ranks.calls.clocks import offsets
from gpuviz.analysis.timing.idle.lines import latest_stretch
from gpuviz.analysis.timing.steps import OVERLAPPING, PARTS, Steps, has_spilled, step_count, steps_between
from gpuviz.analysis.timing.typical_step import TypicalStep, lengths, typical_step
from gpuviz.core import NEVER
from gpuviz.core.array_types import Indexes
from gpuviz.session.tables.series import UNKNOWN
from gpuviz.session.trace import Trace
from gpuviz.units import SECOND, format_ranks
from gpuviz.views import palette
from gpuviz.views.drawing import style
from gpuviz.views.drawing.renderer import Renderer
from gpuviz.views.drawing.time_axis import TimeAxis
from gpuviz.views.frames import BlockingLine, Empty, GpuActivity, StepsFrame
from gpuviz.views.state.focus import Focus
from gpuviz.views.state.scene import Scene

MOST_BARS, MOST_EXPORTED_BARS = 400, 5000
MOST_CHUNKS, MOST_EXPORTED_CHUNKS = 2, 16  # A step's parts need a replay of its chunk.
MOST_RANKS = 16  # So does each rank's typical step.
MOST_LINES, NOTABLE_BLOCKING = 3, 0.01  # A line is listed if it blocks the host for that share of a step.
THIS_RANK, ALL_RANKS = range(2)


def _longest_of_each_run(steps: Steps, most: int) -> Indexes:
    """Cut the steps into `most` runs. Each is drawn as its longest step, so that a slow one is never hidden."""
    size = -(-len(steps) // most)
    runs = np.pad(lengths(steps), (0, -len(steps) % size)).reshape(-1, size)
    return np.arange(len(runs)) * size + runs.argmax(axis=1)


def _until(scene: Scene) -> int:
    """During a pause, the figures hold still."""
    return NEVER if scene.focus.paused_at is None else scene.latest


def _in_seconds(step: TypicalStep) -> dict[str, float]:
    times = {name: -1 if time is None else time / SECOND for name, time in step.times.items()}
    return times | {"length": step.length / SECOND}


def _stragglers(scene: Scene) -> list[int]:
    return sorted({rank for finding in scene.findings if finding.kind == "straggler" for rank in finding.ranks})


def _stepping(scene: Scene) -> list[Trace]:
    """A launcher's own process takes no steps."""
    return [trace for trace in scene.run.traces if step_count(trace)]


def _side_by_side(scene: Scene) -> list[dict[str, float]]:
    """Of a large job, the selected rank and the stragglers are always among those shown."""
    first, ahead, until = {scene.trace.rank, *_stragglers(scene)}, offsets(scene.run), _until(scene)
    shown = sorted(_stepping(scene), key=lambda trace: (trace is not scene.trace, trace.rank not in first, trace.rank))
    steps = (
        (
            trace.rank,
            typical_step(scene.run, trace, until if until == NEVER else until - scene.ahead + ahead[trace.rank]),
        )
        for trace in sorted(shown[:MOST_RANKS], key=lambda trace: trace.rank)
    )
    return [{"rank": rank, **_in_seconds(step)} for rank, step in steps if step]


def _activity(scene: Scene) -> GpuActivity | None:
    if not (stretch := latest_stretch(scene.trace, _until(scene))):
        return None
    lines = [
        BlockingLine(
            place=line.owner.place,
            file=site.file if (site := line.owner.site) else None,
            line=site.line if site else None,
            blocked=line.blocked / SECOND,
            waits=line.waits.number,
            pageable=line.pageable_to_device.bytes + line.pageable_to_host.bytes,
        )
        for line in stretch.lines[:MOST_LINES]
        if line.blocked >= NOTABLE_BLOCKING * stretch.length
    ]
    return GpuActivity(busy=stretch.busy, others=stretch.others, lines=lines)


def _frame(scene: Scene, *, with_ranks: bool) -> StepsFrame | Empty:
    run, trace, exporting = scene.run, scene.trace, scene.focus.exporting
    if not (typical := typical_step(run, trace, _until(scene))):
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
    loaded, late = steps[(steps["loading"] != UNKNOWN) & steps["follows_a_step"]], _stragglers(scene)
    return StepsFrame(
        cursor=scene.seconds(scene.cursor),
        steps=columns,
        steps_in_a_bar=size,
        typical=_in_seconds(typical),
        on_gpu=any(device >= 0 for device in trace.devices),
        activity=_activity(scene),
        loading_share=float(loaded["loading"].sum() / max(lengths(loaded).sum(), 1)) if len(loaded) else None,
        rank=trace.rank,
        late_ranks=format_ranks(late) if late and trace.rank not in late else None,
        rank_count=len(_stepping(scene)),
        ranks=_side_by_side(scene) if with_ranks else [],
    )


class StepsPanel:
    title: ClassVar[str] = "Steps"

    def __init__(self, focus: Focus, axis: TimeAxis) -> None:
        plot = axis.plot(style.PANEL_HEIGHT - 32, "The length of each step", sizes=False, name="steps-plot")
        ticks = f"{style.asset('format.js')}\nreturn tick ? duration(tick) : '0'"
        plot.yaxis[0].update(
            formatter=models.CustomJSTickFormatter(code=ticks), ticker=models.BasicTicker(desired_num_ticks=4)
        )
        bars = style.source(*style.SIDES, "colour", "name", "time", "step", name="step-bars")
        marks = style.source("left", "right", "height", name="step-communication")
        style.tooltip(plot, style.boxes(plot, bars, "colour", None), "tabs.step")
        line = models.Segment(x0="left", x1="right", y0="height", y1="height", line_color=palette.ALARM, line_width=2)
        plot.add_glyph(marks, line)
        cuts = style.source("x", "y", "text", name="step-cuts")
        label = models.Text(x="x", y="y", text="text", text_align="center", text_color=palette.INK, **style.FONT)
        plot.add_glyph(cuts, label)
        axis.add_marks(plot, folds_behind=True)
        legend, ranks_legend, side = style.filler(), style.filler(), style.details("step-details")
        ranks = style.div(height=plot.height, styles={"overflow-y": "auto"}, name="steps-by-rank")
        self._switch = style.Switch(
            ["This rank", "All ranks"],
            lambda index: focus.set(panes=focus.panes | {"steps": index}),
            (plot, ranks),
            (legend, ranks_legend),
            name="steps-panes",
        )
        main = style.column(style.controls(self._switch.root, legend, ranks_legend, margin=(6, 0, 4, 0)), plot, ranks)
        parts = {"plot": plot, "bars": bars, "marks": marks, "cuts": cuts, "ranks": ranks}
        parts |= {"legend": legend, "ranks_legend": ranks_legend, "side": side}
        self._renderer = Renderer("steps", style.beside(main, side), parts)
        self.root = self._renderer.root

    def draw(self, scene: Scene, *, everything: bool) -> None:
        has_ranks = len(_stepping(scene)) > 1
        shown = scene.focus.panes.get("steps", THIS_RANK) if has_ranks else THIS_RANK
        self._switch.draw(shown)
        style.assign(self._switch.root, visible=has_ranks)
        self._renderer.show(_frame(scene, with_ranks=has_ranks and (everything or shown == ALL_RANKS)))
