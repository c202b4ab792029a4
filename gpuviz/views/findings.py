"""The Findings tab: each verdict with its evidence, and a button that takes the cursor there."""

from __future__ import annotations

import functools
from typing import ClassVar

from ..analysis.attempts import earlier_attempts
from ..analysis.finding import Finding
from . import markup, style
from .focus import Focus, Scene

MOST_SHOWN = 12
_NONE = "Nothing to report. Running out of memory, leaks, wasted memory, stragglers and hangs would be explained here."


class FindingsView:
    title: ClassVar[str] = "Findings"

    def __init__(self, focus: Focus, axis: style.TimeAxis) -> None:
        self._focus = focus
        self._findings: list[Finding] = []
        self._texts = [style.div() for _ in range(MOST_SHOWN)]
        buttons = [
            style.button("Show", functools.partial(self._show, i), name=f"finding-{i}") for i in range(MOST_SHOWN)
        ]
        self._rows = [
            style.row(text, button, visible=False, margin=(8, 6, 0, 0), styles={"align-items": "start", "flex": "none"})
            for text, button in zip(self._texts, buttons, strict=True)
        ]
        self._footer = style.div(styles={"flex": "none"})
        listing = style.column(*self._rows, self._footer, height=style.PANEL_HEIGHT + 6)
        listing.styles = {"overflow-y": "auto", "min-width": "0"}
        self._placeholder = style.Placeholder(listing)
        self.root = self._placeholder.root

    def draw(self, scene: Scene, *, everything: bool) -> None:
        self._findings = scene.findings
        remarks = [attempt["message"] for attempt in earlier_attempts(scene.run) if attempt["failed"]]
        if self._placeholder.explain(None if scene.findings or remarks else _NONE):
            return
        for index, (row, text) in enumerate(zip(self._rows, self._texts, strict=True)):
            row.visible = index < len(scene.findings)
            text.text = markup.finding(scene.findings[index]) if row.visible else ""
        if (more := len(scene.findings) - MOST_SHOWN) > 0:
            remarks.insert(0, f"`gpuviz report` lists {more} more.")
        self._footer.text = "".join(markup.tag("p", remark, "faint") for remark in remarks)

    def _show(self, index: int, event: object = None) -> None:
        if index < len(self._findings):
            self._focus.go_to(self._findings[index])
