"""The button that asks what keeps the selected block or owner alive, and its answer."""

from __future__ import annotations

from gpuviz.views.drawing import style
from gpuviz.views.frames import HoldersAnswer
from gpuviz.views.state import holders
from gpuviz.views.state.focus import Focus
from gpuviz.views.state.scene import Scene


class HoldersButton:
    def __init__(self, focus: Focus, name: str) -> None:
        self.button = style.button("Who holds it?", lambda: focus.set(asking=True), name)
        style.assign(self.button, visible=False, margin=(0, 0, 6, 0))

    def draw(self, scene: Scene) -> HoldersAnswer | None:
        """Returns None until the user has asked."""
        focus, answer = scene.focus, scene.focus.holders
        style.assign(self.button, visible=holders.can_ask(scene.run, scene.trace, focus))
        if answer is None or answer.selection != focus.selection:
            return None
        if not len(holders.still_live(scene.trace, scene.device, focus)):
            return HoldersAnswer(names=[], as_of=None)
        is_current = answer.time == scene.now and not scene.trace.finished
        return HoldersAnswer(names=answer.names, as_of=None if is_current else scene.elapsed(answer.time))
