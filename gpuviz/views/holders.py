"""The button that asks what keeps the selected block or owner alive. Only the job's own process can answer."""

from __future__ import annotations

import numpy as np

from ..analysis.blocks import live_at
from ..analysis.holdings import by_owner
from ..core import NEVER, Rows, select
from . import markup, style
from .focus import Focus, Scene


class HoldersPanel:
    def __init__(self, focus: Focus, name: str) -> None:
        self._focus = focus
        self._asked = False
        self._answer: tuple[object, str] = None, ""
        self.button = style.button("Who holds it?", self._ask, name)
        style.assign(self.button, visible=False)

    def _ask(self) -> None:
        self._asked = True
        self._focus.set()

    def draw(self, scene: Scene) -> str:
        """The answer for what is selected, once it has been asked for."""
        block, owner = self._focus.block, self._focus.owner
        selection = owner if block is None else (int(block["address"]), int(block["allocated_at"]))
        ask = scene.run.holders if scene.trace.path == scene.run.own_file and scene.run.live else None
        style.assign(self.button, visible=bool(ask) and selection is not None and not self._focus.exporting)
        if self._asked and ask:
            addresses = self._still_live(scene)["address"].tolist()
            rows = [markup.tag("code", each["name"]) for each in ask(addresses)] if addresses else []
            body = (
                f'<div class="frame">{"".join(rows)}</div>' if rows else markup.tag("p", "It has been freed.", "faint")
            )
            self._answer = selection, markup.tag("h4", "Held now by") + body
        self._asked = False
        return self._answer[1] if self._answer[0] == selection else ""

    def _still_live(self, scene: Scene) -> Rows:
        block, live = self._focus.block, live_at(scene.trace, scene.device or 0, NEVER - 1)
        assert live is not None  # the end is never trimmed
        if block is not None:
            return select(live, (live["address"] == block["address"]) & (live["allocated_at"] == block["allocated_at"]))
        chosen = scene.owners[self._focus.owner or 0]
        alike = [each.number for each in by_owner(scene.owners, live) if each.owner.row == chosen.row]
        return select(live, np.isin(live["owner"], alike))
