"""The top of the screen: the recording's state, the choice of device and rank, totals, Pause, and notices."""

from __future__ import annotations

from bokeh import models

from gpuviz.analysis.finding import Finding
from gpuviz.analysis.ledger import driver_at
from gpuviz.analysis.restarts import earlier_attempts
from gpuviz.session.mirror import device_name
from gpuviz.session.run import Run
from gpuviz.session.trace import Trace
from gpuviz.terminal import printable
from gpuviz.views import style
from gpuviz.views.focus import Focus, Scene
from gpuviz.views.frames import HeaderFrame
from gpuviz.views.renderer import Renderer

from .download import Export, ExportMenu


def device_label(trace: Trace, device: int) -> str:
    name = trace.notes.properties(device).get("name", "")
    return printable(f"{device_name(device)} {name.removeprefix('NVIDIA ')}".strip())


def process_label(trace: Trace) -> str:
    if trace.own_rank is not None:
        return f"rank {trace.rank}"
    return f"process {trace.header.get('pid')}" if trace.header.get("descendant") else "main process"


def _totals(scene: Scene) -> list[tuple[str, int]]:
    if scene.device is None:
        return []
    totals, driver = scene.trace.totals(scene.device), driver_at(scene.trace, scene.device, scene.trace.end)
    figures: dict[str, int | None] = {"allocated": totals.allocated, "peak": totals.peak_allocated}
    if scene.device >= 0:
        figures |= {"reserved": totals.reserved, "limit": driver.limit, "total": driver.total}
    return [(name, size) for name, size in figures.items() if size is not None]


def _notices(scene: Scene) -> list[str]:
    trace, warnings = scene.trace, scene.run.warnings
    failed = [attempt["message"] for attempt in earlier_attempts(scene.run) if attempt["failed"]]
    notices = [finding.message for finding in scene.findings[:1]] or failed[-1:]
    if trace.failure:
        notices.append(f"Recording stopped: {trace.failure}.")
    if trace.notes.info.get("untimed") and trace.totals(scene.device or 0).events:
        notices.append("This snapshot holds no times, so each event is drawn as a millisecond.")
    if warnings:
        more = f" (and {len(warnings) - 1} more in the report)" if len(warnings) > 1 else ""
        notices.append(f"{warnings[0]}{more}.")
    if trace.mode_notice:
        notices.append(trace.mode_notice)
    if gaps := [gap for gap in trace.notes.gaps if gap.device == scene.device and not trace.losses]:
        notices.append(
            f"Totals are inexact in the hatched spans ({sum(gap.dropped for gap in gaps):,} events dropped)."
        )
    return notices


class Header:
    def __init__(self, focus: Focus, export: Export | None) -> None:
        self._focus = focus
        self._latest = 0
        self._finding: Finding | None = None
        self._totals: list[tuple[str, int]] = []
        self._drawing = False
        self._device, self._rank = (
            models.Select(margin=(0, 6, 0, 0), visible=False, name=name) for name in ("device", "rank")
        )
        self._device.on_change("value", lambda attr, old, new: self._choose("device", new))
        self._rank.on_change("value", lambda attr, old, new: self._choose("rank", new))
        self._pause = models.Toggle(label="Pause", margin=(0, 0, 0, 6), width=68)
        self._pause.on_change("active", lambda attr, old, new: focus.set(paused_at=self._latest if new else None))
        self._export = ExportMenu(focus, export)
        self._show = style.button("Show", self._go_to_finding, "show-finding")
        state = style.div(sizing_mode=None, margin=(0, 10, 0, 0), styles={"flex": "none"})
        totals, notices = style.div(margin=(0, 0, 0, 6), name="totals"), style.div(name="notice")
        banner = style.row(notices, self._show, visible=False, margin=(6, 0, 0, 0))
        content = style.column(
            style.row(state, self._device, self._rank, totals, self._pause, self._export.root), banner
        )
        parts = {"state": state, "totals": totals, "notices": notices, "banner": banner}
        self._renderer = Renderer("header", content, parts)
        self.root = self._renderer.root

    def draw(self, run: Run, scene: Scene | None) -> None:
        paused, live = self._focus.paused_at is not None, run.live and not self._focus.exporting
        self._export.draw(run)
        style.assign(self._pause, visible=live or paused, label="Resume" if paused else "Pause")
        if scene:
            self._draw_controls(scene)
            self._totals = self._totals if paused else _totals(scene)
        self._renderer.show(
            HeaderFrame(
                state="paused" if paused else "live" if live else "recorded",
                waiting_for=None if scene else str(run.path),
                totals=self._totals,
                notices=[*(_notices(scene) if scene else []), *filter(None, [self._export.problem])],
            )
        )

    def _draw_controls(self, scene: Scene) -> None:
        self._latest, self._finding, trace = scene.latest, next(iter(scene.findings), None), scene.trace
        self._drawing = True  # Setting a menu's value must not count as the user's choice.
        devices = [(str(device), device_label(trace, device)) for device in trace.devices]
        style.assign(self._device, options=devices, value=str(scene.device), visible=bool(devices))
        ranks = [(str(other.rank), process_label(other)) for other in scene.run.traces]
        style.assign(self._rank, options=ranks, value=str(trace.rank), visible=len(ranks) > 1)
        self._drawing = False
        style.assign(self._show, visible=self._finding is not None)

    def _choose(self, what: str, value: str) -> None:
        if not self._drawing and value.lstrip("-").isdecimal():
            self._focus.set(**{what: int(value)}, block=None, owner=None)

    def _go_to_finding(self) -> None:
        if self._finding:
            self._focus.go_to(self._finding)
