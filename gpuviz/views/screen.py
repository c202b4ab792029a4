"""The whole screen as one Bokeh layout. A host calls `draw` whenever it is ready for a frame."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, Protocol

from bokeh import models

from gpuviz.errors import GpuvizError
from gpuviz.session.run import Run

from . import style
from .focus import Focus, Scene
from .frame_builder import FrameBuilder, last_activity
from .panels.collectives import CollectivesPanel
from .panels.download import Export
from .panels.findings import FindingsPanel
from .panels.header import Header
from .panels.owners import OwnersPanel
from .panels.pinned import PinnedPanel
from .panels.segments import SegmentsPanel
from .panels.timeline import TimelinePanel


class Tab(Protocol):
    title: ClassVar[str]
    root: Any

    def __init__(self, focus: Focus, axis: style.TimeAxis) -> None: ...

    def draw(self, scene: Scene, *, everything: bool) -> None: ...


TABS: dict[str, type[Tab]] = {
    "segments": SegmentsPanel,
    "owners": OwnersPanel,
    "pinned": PinnedPanel,
    "collectives": CollectivesPanel,
    "findings": FindingsPanel,
}
VIEWS = ("timeline", *TABS)


def chosen_views(views: Sequence[str] | None) -> list[str]:
    names = list(VIEWS) if views is None else [views] if isinstance(views, str) else list(dict.fromkeys(views))
    if not names or any(name not in VIEWS for name in names):
        raise GpuvizError(f"views={views!r}: choose from {', '.join(VIEWS)}")
    return names


class Screen:
    def __init__(self, run: Run, views: Sequence[str] | None = None, export: Export | None = None) -> None:
        """The screen has an Export menu only if it is given the function that exports."""
        names = chosen_views(views)
        self._run = run
        self.focus = focus = Focus()
        self._builder, self._axis, self._header = FrameBuilder(focus), style.TimeAxis(focus), Header(focus, export)
        self._timeline = TimelinePanel(focus, self._axis) if "timeline" in names else None
        self.tab_names = [name for name in names if name in TABS]
        self._panels: dict[int, Tab] = {}
        self._sheet = models.InlineStyleSheet(css=style.asset("screen.css"))
        self._tabs = models.Tabs(
            tabs=[models.TabPanel(title=TABS[name].title, child=self._empty_panel()) for name in self.tab_names],
            sizing_mode="stretch_width",
            visible=bool(self.tab_names),
            name="tabs",
        )
        self._tabs.on_change("active", lambda attr, old, new: focus.set())
        self._tab_chosen = False
        self.scene: Scene | None = None
        self._drawn: object = None
        parts = [self._header.root, *([self._timeline.root] if self._timeline else []), self._tabs]
        self.root = self._styled(style.column(*parts, margin=(2, 4)))

    @staticmethod
    def _empty_panel() -> Any:
        return style.column(style.div(text='<div class="empty">Drawing …</div>'), min_height=style.PANEL_HEIGHT + 6)

    def _styled(self, root: Any) -> Any:
        waiting = [root]
        while waiting:
            (element := waiting.pop()).stylesheets = [self._sheet]
            waiting += [*getattr(element, "children", ()), *(tab.child for tab in getattr(element, "tabs", ()))]
        return root

    def _panel(self, index: int) -> Tab:
        """A tab is built when it is first shown, since building them all takes longer than opening a large file."""
        if index not in self._panels:
            panel = self._panels[index] = TABS[self.tab_names[index]](self.focus, self._axis)
            self._tabs.tabs[index].child.children = [self._styled(panel.root)]
        return self._panels[index]

    def read_ahead(self) -> None:
        """Replay new events now, so that the time it takes is not counted as the cost of drawing."""
        with self._run.lock:
            if (scene := self.scene) and scene.device is not None:
                scene.trace.totals(scene.device)

    def draw(self, *, everything: bool = False) -> None:
        """Send new frames if anything has changed: for the visible tab, or with `everything` for all tabs."""
        run, focus = self._run, self.focus
        with run.lock:
            progress = focus.paused_at or [(last_activity(t), t.notes.count) for t in run.traces]
            state = everything, run.live, progress, [finding.message for finding in self._builder.findings(run)]
            if state == self._drawn and not focus.changed:
                return None
            self._drawn, focus.changed = state, False
            if not run.traces:
                return self._header.draw(run, None)
            scene, columns = self._builder.scene(run)
            self.scene = scene
            self._header.draw(run, scene)
            self._axis.draw(scene)
            if self._timeline:
                self._timeline.draw(scene, columns)
            self._open_a_useful_tab(scene)
            for index in range(len(self.tab_names)):
                if everything or index == self._tabs.active:
                    self._panel(index).draw(scene, everything=everything)
        return None

    def _open_a_useful_tab(self, scene: Scene) -> None:
        wanted, self.focus.tab = self.focus.tab, None
        if not self._tab_chosen and (scene.device is not None or scene.trace.collectives.count):
            self._tab_chosen = True
            if self._tabs.active == 0 and (scene.device is None or not scene.trace.has_segments(scene.device)):
                wanted = wanted or ("collectives" if scene.trace.collectives.count else "owners")
        if wanted in self.tab_names:
            self._tabs.active = self.tab_names.index(wanted)
        if "findings" in self.tab_names:
            count = len(scene.findings)
            style.assign(
                self._tabs.tabs[self.tab_names.index("findings")], title=f"Findings ({count})" if count else "Findings"
            )
