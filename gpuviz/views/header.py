"""The top of the screen: state, device and rank, totals, Pause, and anything that the viewer must know."""

from __future__ import annotations

from bokeh import models

from ..analysis.attempts import earlier_attempts
from ..analysis.finding import Finding
from ..analysis.ledger import driver_at
from ..analysis.text import printable
from ..session.mirror import device_name
from ..session.run import Run
from ..session.trace import Trace
from ..units import format_size
from . import markup, style
from .download import ExportMenu
from .focus import Focus, Scene


def device_label(trace: Trace, device: int) -> str:
    name = (trace.notes.value("devices", device) or {}).get("name", "")
    return printable(f"{device_name(device)} {name.removeprefix('NVIDIA ')}".strip())


def process_label(trace: Trace) -> str:
    if trace.own_rank is not None:
        return f"rank {trace.rank}"
    return f"process {trace.header.get('pid')}" if trace.header.get("descendant") else "main process"


class Header:
    def __init__(self, focus: Focus) -> None:
        self._focus = focus
        self._latest = 0
        self._finding: Finding | None = None
        self._state = style.div(sizing_mode=None, margin=(0, 10, 0, 0), styles={"flex": "none"})
        self._totals = style.div(margin=(0, 0, 0, 6), name="totals")
        self._device, self._rank = (
            models.Select(margin=(0, 6, 0, 0), visible=False, name=name) for name in ("device", "rank")
        )
        self._device.on_change("value", lambda attr, old, new: self._choose("device", new))
        self._rank.on_change("value", lambda attr, old, new: self._choose("rank", new))
        self._pause = models.Toggle(label="Pause", margin=(0, 0, 0, 6), width=68)
        self._pause.on_change("active", lambda attr, old, new: focus.set(paused_at=self._latest if new else None))
        self._notice, self._show = style.div(name="notice"), style.button("Show", self._go_to_finding, "show-finding")
        self._banner = style.row(self._notice, self._show, visible=False, margin=(6, 0, 0, 0))
        self._drawing = False
        self._export = ExportMenu(focus)
        self.root = style.column(
            style.row(self._state, self._device, self._rank, self._totals, self._pause, self._export.root), self._banner
        )

    def draw(self, run: Run, scene: Scene | None) -> None:
        paused, live = self._focus.paused_at is not None, run.live and not self._focus.exporting
        style.assign(self._export.root, visible=scene is not None and not self._focus.exporting)
        self._export.draw(run)
        state = ("❚❚ paused", "faint") if paused else ("● live", "live") if live else ("■ recorded", "faint")
        style.assign(self._state, text=markup.items([markup.tag("span", *state)], "status"))
        style.assign(self._pause, visible=live or paused, label="Resume" if paused else "Pause")
        if scene is None:
            style.assign(self._totals, text=markup.tag("span", f"Waiting for a recording in {run.path}", "faint"))
            return
        self._latest, trace = scene.latest, scene.trace
        self._drawing = True
        devices = [(str(device), device_label(trace, device)) for device in trace.devices]
        style.assign(self._device, options=devices, value=str(scene.device), visible=bool(devices))
        ranks = [(str(other.rank), process_label(other)) for other in run.traces]
        style.assign(self._rank, options=ranks, value=str(trace.rank), visible=len(ranks) > 1)
        self._drawing = False
        if not paused:
            self._draw_totals(scene)
        self._draw_banner(scene)

    def _draw_totals(self, scene: Scene) -> None:
        figures: list[tuple[int | None, str]] = []
        if scene.device is not None:
            totals, driver = scene.trace.totals(scene.device), driver_at(scene.trace, scene.device, scene.trace.end)
            figures = [(totals.allocated, "allocated"), (totals.peak_allocated, "peak")]
            if scene.device >= 0:
                figures += [(totals.reserved, "reserved"), (driver["limit"], "limit"), (driver["total"], "total")]
        spans = (markup.figure(format_size(size), name) for size, name in figures if size is not None)
        style.assign(self._totals, text=markup.items(spans, "status"))

    def _draw_banner(self, scene: Scene) -> None:
        gaps = [gap for gap in scene.trace.notes.gaps if gap.device == scene.device]
        failed = [attempt for attempt in earlier_attempts(scene.run) if attempt["failed"]]
        self._finding = next(iter(scene.findings), None)
        messages = [self._finding.message] if self._finding else [attempt["message"] for attempt in failed[-1:]]
        if scene.trace.failure:
            messages.append(f"Recording stopped: {scene.trace.failure}.")
        if scene.trace.notes.value("info", "untimed") and scene.trace.totals(scene.device or 0).events:
            messages.append("This snapshot holds no times, so each event is drawn as a millisecond.")
        if warnings := scene.run.warnings:
            messages.append(warnings[0] + f" (and {len(warnings) - 1} more in the report)" * (len(warnings) > 1) + ".")
        messages += filter(None, [scene.trace.mode_notice, self._export.problem])
        if gaps:
            messages.append(
                f"Totals are inexact in the hatched spans ({sum(gap.dropped for gap in gaps):,} events dropped)."
            )
        style.assign(self._notice, text="".join(markup.tag("div", f"⚠ {message}", "banner") for message in messages))
        style.assign(self._banner, visible=bool(messages))
        style.assign(self._show, visible=self._finding is not None)

    def _choose(self, what: str, value: str) -> None:
        if not self._drawing and value.lstrip("-").isdecimal():
            self._focus.set(**{what: int(value)}, block=None, owner=None)

    def _go_to_finding(self) -> None:
        if self._finding:
            self._focus.go_to(self._finding)
