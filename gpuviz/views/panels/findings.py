"""The Findings tab: each finding with its evidence, and a button that takes the cursor there."""

from __future__ import annotations

import functools
from typing import ClassVar

from gpuviz.analysis.finding import Finding
from gpuviz.analysis.report.card.oom_card import has_card, of_finding
from gpuviz.analysis.report.restarts import earlier_attempts
from gpuviz.session.run import Run
from gpuviz.views import oom_card
from gpuviz.views.drawing import style
from gpuviz.views.drawing.renderer import Renderer
from gpuviz.views.drawing.time_axis import TimeAxis
from gpuviz.views.frames import Empty, FindingRow, FindingsFrame
from gpuviz.views.panels.details import code_link
from gpuviz.views.state.focus import Focus
from gpuviz.views.state.scene import Scene

MOST_SHOWN = 12


def _card(run: Run, finding: Finding) -> str:
    with run.select(finding.details["rank"])[0].decoding():
        return oom_card.html(of_finding(run, finding))


def _row(run: Run, finding: Finding) -> FindingRow:
    site = finding.owner.site if finding.owner else None
    return FindingRow(
        kind=finding.kind,
        is_problem=finding.is_problem,
        message=finding.message,
        code=site.text if site else None,
        link=code_link(finding.owner),
        notes=finding.notes,
        card=_card(run, finding) if has_card(finding) else None,
    )


class FindingsPanel:
    title: ClassVar[str] = "Findings"

    def __init__(self, focus: Focus, axis: TimeAxis) -> None:
        self._focus = focus
        self._findings: list[Finding] = []
        texts, footer = [style.div() for _ in range(MOST_SHOWN)], style.div(styles={"flex": "none"})
        rows = [
            style.row(
                text,
                style.button("Show", functools.partial(self._show, index), name=f"finding-{index}"),
                visible=False,
                margin=(8, 6, 0, 0),
                styles={"align-items": "start", "flex": "none"},
            )
            for index, text in enumerate(texts)
        ]
        listing = style.column(*rows, footer, height=style.PANEL_HEIGHT + 6)
        listing.styles = {"overflow-y": "auto", "min-width": "0"}
        self._renderer = Renderer("findings", listing, {"rows": rows, "texts": texts, "footer": footer})
        self.root = self._renderer.root

    def draw(self, scene: Scene, *, everything: bool) -> None:
        self._findings = scene.findings
        failed = [attempt["message"] for attempt in earlier_attempts(scene.run) if attempt["failed"]]
        rows = [_row(scene.run, finding) for finding in scene.findings[:MOST_SHOWN]]
        more, as_of = len(scene.findings) - len(rows), scene.elapsed(scene.dated.findings)
        frame = FindingsFrame(findings=rows, more=more, as_of=as_of, earlier_attempts=failed)
        reason = "findings_to_come" if scene.dated.findings_to_come else "no_findings"
        self._renderer.show(frame if rows or failed else Empty(empty=reason))

    def _show(self, index: int, event: object = None) -> None:
        if index < len(self._findings):
            self._focus.go_to(self._findings[index])
