"""The button that asks what keeps the selected block or owner alive. Only the job's own process can answer."""

from __future__ import annotations

import numpy as np

from gpuviz.analysis.blocks import live_at
from gpuviz.analysis.by_owner import by_owner
from gpuviz.core import NEVER, Rows, select
from gpuviz.views import style
from gpuviz.views.focus import Focus, Scene


class HoldersButton:
    def __init__(self, focus: Focus, name: str) -> None:
        self._focus = focus
        self._asked = False
        self._answer: tuple[object, list[str] | None] = None, None
        self.button = style.button("Who holds it?", self._ask, name)
        style.assign(self.button, visible=False)

    def _ask(self) -> None:
        self._asked = True
        self._focus.set()

    def answer(self, scene: Scene) -> list[str] | None:
        """The names of what holds the selection, or None until the user has asked. It is empty for a freed block."""
        block, owner = self._focus.block, self._focus.owner
        selection = owner if block is None else (int(block["address"]), int(block["allocated_at"]))
        job = scene.run.job if scene.trace.path == scene.run.own_file and scene.run.live else None
        style.assign(self.button, visible=bool(job) and selection is not None and not self._focus.exporting)
        if self._asked and job:
            addresses = self._still_live(scene)["address"].tolist()
            self._answer = selection, [holder.name for holder in job.holders(addresses)] if addresses else []
        self._asked = False
        return self._answer[1] if self._answer[0] == selection else None

    def _still_live(self, scene: Scene) -> Rows:
        block, live = self._focus.block, live_at(scene.trace, scene.device or 0, NEVER - 1)
        assert live is not None  # The end of a recording is never trimmed.
        if block is not None:
            return select(live, (live["address"] == block["address"]) & (live["allocated_at"] == block["allocated_at"]))
        chosen = scene.owners[self._focus.owner or 0]
        alike = [each.number for each in by_owner(scene.owners, live) if each.owner.row == chosen.row]
        return select(live, np.isin(live["owner"], alike))
