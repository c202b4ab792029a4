"""The top of the screen: the job's state and file, the device and rank, how full it is, Pause, and notices."""

from __future__ import annotations

import os
import time
from pathlib import PurePath

from bokeh import models

from gpuviz.analysis.blocks.ledger import driver_at
from gpuviz.analysis.report.restarts import earlier_attempts
from gpuviz.session.file.mirror import device_name
from gpuviz.session.mode_notice import mode_notice
from gpuviz.session.run import Run
from gpuviz.session.status import State
from gpuviz.session.trace import Trace
from gpuviz.terminal import printable
from gpuviz.units import SECOND, format_ranks, shortened
from gpuviz.views.drawing import style
from gpuviz.views.drawing.renderer import Renderer
from gpuviz.views.export_process import Export
from gpuviz.views.picture_frames import Capacity, HeaderFrame
from gpuviz.views.state.capacity import capacity
from gpuviz.views.state.focus import Focus
from gpuviz.views.state.scene import Scene

from .download import ExportMenu

PULSE_S = 3  # widgets/panels/header.js says "disconnected" when it has missed a few.
MOST_WARNINGS = 3
_LONGEST_ERROR = 200
_BETWEEN_HEARTBEATS = SECOND  # Files that end closer together than this do not show which process ended first.
_ENDINGS = {State.FAILED: "failed", State.KILLED: "was killed", State.DISCONNECTED: "stopped writing"}


def device_label(trace: Trace, device: int) -> str:
    name = trace.notes.properties(device).get("name", "")
    return printable(f"{device_name(device)} {name.removeprefix('NVIDIA ')}".strip())


def process_label(trace: Trace) -> str:
    if trace.own_rank is not None:
        return f"rank {trace.rank}"
    return f"process {trace.header.get('pid')}" if trace.header.get("descendant") else "main process"


def _totals(scene: Scene) -> list[tuple[str, int]]:
    if scene.device is None or (totals := scene.totals) is None:
        return []
    figures = [("allocated", totals.allocated), ("peak", totals.peak_allocated)]
    reserved = [("reserved", totals.reserved), ("peak_reserved", totals.peak_reserved)]
    return figures + reserved if scene.device >= 0 else figures


def _capacity(scene: Scene) -> Capacity | None:
    if scene.device is None or (limit := capacity(scene.trace, scene.device)) is None:
        return None
    total = driver_at(scene.trace, scene.device, scene.trace.end).total
    return Capacity(bytes=limit.bytes, of_process=limit.of_process, is_inferred=bool(limit.bounds), total=total)


def shown_name(run: Run) -> str:
    """A kernel's own recording goes by the name of its notebook, which Jupyter puts in the environment."""
    notebook = os.environ.get("JPY_SESSION_NAME", "") if run.job else ""
    return printable(PurePath(notebook if notebook.endswith(".ipynb") else run.location).name)


def _endings(scene: Scene) -> list[str]:
    """A sentence for each way in which processes have ended badly."""
    sentences, traces = [], scene.run.traces
    for state, words in _ENDINGS.items():
        ended = [(trace, status) for trace, status in zip(traces, scene.statuses, strict=True) if status.state is state]
        ended = [(t, status) for t, status in ended if t.own_rank is not None or not t.header.get("descendant")]
        if not ended or (state is State.DISCONNECTED and len(ended) == len(traces)):
            continue
        first = min(dict(ended), key=lambda trace: trace.end)  # The first to fail usually took the others down.
        status = dict(ended)[first]
        is_explained = scene.problem and scene.problem.kind == "oom" and "OutOfMemoryError" in (status.error or "")
        if state is State.FAILED and len(traces) == 1 and (is_explained or not status.error):
            continue  # The finding, or the state's label, has said it all.
        ranks = [trace.rank for trace, _ in ended if trace.own_rank is not None]
        is_at_once = max(trace.end for trace, _ in ended) - first.end < _BETWEEN_HEARTBEATS
        if state is not State.FAILED and is_at_once and len(ranks) == len(ended) > 1:
            sentences.append(f"{format_ranks(ranks).capitalize()} {words.replace('was', 'were')}.")
            continue
        who = process_label(first) if len(traces) > 1 else "the job"
        error = f": {shortened(status.error, _LONGEST_ERROR)}" if status.error else "."
        others = [rank for rank in ranks if rank != first.rank]
        also = f" (and then {format_ranks(others)})" if others else ""
        sentences.append(f"{who.capitalize()}{also} {words}{error}")
    return sentences


def _problems(scene: Scene) -> list[str]:
    failed = [attempt["message"] for attempt in earlier_attempts(scene.run) if attempt["failed"]]
    problems = [*([scene.problem.message] if scene.problem else failed[-1:]), *_endings(scene)]
    return [*problems, f"Recording stopped: {scene.trace.failure}."] if scene.trace.failure else problems


def _warnings(run: Run) -> list[str]:
    warnings = [f"{warning}." for warning in run.known_warnings]
    more = len(warnings) - MOST_WARNINGS
    return [*warnings[:MOST_WARNINGS], f"The report lists {more:,} more."] if more > 0 else warnings


def _starting(scene: Scene) -> list[str]:
    traces = scene.run.traces
    starting = [trace for trace, status in zip(traces, scene.statuses, strict=True) if status.state is State.STARTING]
    if ranks := [trace.rank for trace in starting if trace.own_rank is not None and len(traces) > 1]:
        who = f"{format_ranks(ranks).capitalize()} {'are' if len(ranks) > 1 else 'is'}"
    elif len(starting) == len(traces):
        who = "The job is"
    else:
        return []
    return [f"{who} starting. A process is recorded once it has imported torch."]


def _notices(scene: Scene) -> list[str]:
    """What the recording does not know."""
    trace, notices = scene.trace, _starting(scene)
    if trace.notes.info.get("untimed") and trace.totals(scene.device or 0).events:
        notices.append("This snapshot holds no times, so each event is drawn as a millisecond.")
    if notice := mode_notice(trace):
        notices.append(notice)
    if gaps := [gap for gap in trace.notes.gaps if gap.device == scene.device and not trace.damage.known_losses]:
        dropped = sum(gap.dropped for gap in gaps)
        notices.append(f"Totals are inexact in the spans that are hatched in red ({dropped:,} events dropped).")
    return notices


def _state(scene: Scene) -> State:
    state = scene.status.state
    return State.UNFINISHED if state.is_alive and scene.focus.exporting else state


class Header:
    def __init__(self, focus: Focus, export: Export | None) -> None:
        self._scene: Scene | None = None
        self._focus = focus
        self._device = style.menu("Device", "device", lambda value: focus.set(device=int(value)))
        self._rank = style.menu("Rank", "rank", lambda value: focus.set(rank=int(value)))
        self._pause = models.Toggle(label="Pause", margin=0, width=68, name="pause", visible=False)
        self._pause.on_change("active", lambda attr, old, new: self._set_paused(new))
        self.export = ExportMenu(focus, export)
        self._show = style.button("Show", self._go_to_finding, "show-finding")
        self._pulse = models.ColumnDataSource({"beat": [0]}, name="pulse")
        state = style.div(sizing_mode=None, styles={"flex": "none"}, name="state")
        totals, notices = style.div(name="totals", css_classes=["totals"]), style.div(name="notice")
        banner = style.row(notices, self._show, visible=False, margin=(6, 0, 0, 0), styles={"align-items": "start"})
        content = style.column(
            style.controls(state, self._device, self._rank, totals, style.div(), self._pause, self.export.root),
            banner,
        )
        parts = {"state": state, "totals": totals, "notices": notices, "banner": banner, "pulse": self._pulse}
        self._renderer = Renderer("header", content, parts)
        self._pulse.js_on_change("data", self._renderer.script)
        self.root = self._renderer.root

    def beat(self) -> None:
        """Tell the browser that what it shows of a running job is still true."""
        if self._scene and self._scene.status.state.is_alive:
            style.set_data(self._pulse, beat=[int(time.monotonic() / PULSE_S) + 1])

    def draw(self, run: Run, scene: Scene | None) -> None:
        self._scene = scene
        self.export.draw(run)
        state, paused = _state(scene) if scene else None, self._focus.paused_at is not None
        can_pause = paused or (
            run.follow and state in (State.RUNNING, State.DISCONNECTED) and not self._focus.exporting
        )
        style.assign(self._pause, visible=can_pause, active=paused, label="Resume" if paused else "Pause")
        style.assign(self._show, visible=bool(scene and scene.problem))
        if scene:
            trace = scene.trace
            devices = [(str(device), device_label(trace, device)) for device in trace.devices]
            style.assign(self._device, options=devices, value=str(scene.device), visible=bool(devices))
            ranks = [(str(other.rank), process_label(other)) for other in run.traces]
            style.assign(self._rank, options=ranks, value=str(trace.rank), visible=len(ranks) > 1)
        self.beat()
        self._renderer.show(
            HeaderFrame(
                state=state or "waiting",
                paused=paused,
                written_at=run.end / SECOND if state in (State.DISCONNECTED, State.UNFINISHED) else None,
                waiting_for=None if scene else str(run.location),
                name=shown_name(run),
                totals=_totals(scene) if scene else [],
                capacity=_capacity(scene) if scene else None,
                problems=_problems(scene) if scene else [],
                notices=[*_warnings(run), *(_notices(scene) if scene else []), *filter(None, [self.export.notice])],
            )
        )

    def _set_paused(self, paused: bool) -> None:
        self._focus.set(paused_at=self._scene.latest if paused and self._scene else None)

    def _go_to_finding(self) -> None:
        if self._scene and self._scene.problem:
            self._focus.go_to(self._scene.problem)
