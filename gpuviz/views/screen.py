"""The whole screen as one Bokeh layout. A host calls `draw` whenever it is ready for a frame."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Protocol

from bokeh import models

from gpuviz.errors import GpuvizError
from gpuviz.session.run import LiveJob, Run

from .drawing import style
from .drawing.time_axis import TimeAxis
from .export_process import Export
from .panels.findings import FindingsPanel
from .panels.header import Header
from .panels.memory.code import CodePanel
from .panels.memory.owners import OwnersPanel
from .panels.memory.pinned import PinnedPanel
from .panels.memory.segments import SegmentsPanel
from .panels.memory.timeline import TimelinePanel
from .panels.memory.variables import VariablesPanel, began_late, can_be_refreshed
from .panels.ranks.collectives import CollectivesPanel
from .panels.steps import StepsPanel
from .state.focus import Focus
from .state.scene import Scene
from .state.viewer import Viewer


class Tab(Protocol):
    """A tab keeps no state of its own. Its controls write to the focus, and `draw` shows the scene."""

    title: ClassVar[str]
    root: Any

    def __init__(self, focus: Focus, axis: TimeAxis) -> None: ...

    def draw(self, scene: Scene, *, everything: bool) -> None: ...


TABS: dict[str, type[Tab]] = {
    "segments": SegmentsPanel,
    "variables": VariablesPanel,
    "owners": OwnersPanel,
    "code": CodePanel,
    "pinned": PinnedPanel,
    "collectives": CollectivesPanel,
    "steps": StepsPanel,
    "findings": FindingsPanel,
}
VIEWS = ("timeline", *TABS)
_TIMELINES_SHARE = 0.4  # Of the height that a window has to spare. The tabs take the rest.
_TALL = 200  # A part with at least this height is a panel's main one.


def chosen_views(views: Sequence[str] | None) -> list[str]:
    names = list(VIEWS) if views is None else [views] if isinstance(views, str) else list(dict.fromkeys(views))
    if not names or any(name not in VIEWS for name in names):
        raise GpuvizError(f"views={views!r}: choose from {', '.join(VIEWS)}")
    return names


def _growing(root: Any, share: float) -> Any:
    """Let a panel take its share of `--spare-height`, which widgets/window_height.js sets outside a notebook."""
    for element in _elements(root):
        for name, own in (("height", element.height), ("min-height", element.min_height)):
            if (own or 0) >= _TALL:
                element.styles = {**element.styles, name: f"calc({own}px + {share:g} * var(--spare-height, 0px))"}
        for child in element.children if isinstance(element, models.Column) else ():
            if (child.height or 0) >= _TALL:  # A column would hold it to the height that Bokeh knows of.
                child.styles = {**child.styles, "flex": "none"}
    return root


def _elements(root: Any) -> Iterator[Any]:
    yield root
    for child in getattr(root, "children", ()):
        yield from _elements(child)


def useful_tab(scene: Scene) -> str:
    if began_late(scene):
        return "variables"
    if scene.device is not None and scene.trace.has_segments(scene.device):
        return "segments"
    return "collectives" if scene.trace.collectives.count else "owners"


class Screen:
    def __init__(
        self, run: Run, views: Sequence[str] | None = None, export: Export | None = None, beside: Viewer | None = None
    ) -> None:
        """It has an Export menu only if it is given `export`. `beside` another screen's viewer, it has no header."""
        names = chosen_views(views)
        self.viewer = beside or Viewer(run)
        self.focus = focus = self.viewer.focus
        self.scene: Scene | None = None
        self.tab_names = [name for name in names if name in TABS]
        self._axis, self._header = TimeAxis(focus), None if beside else Header(focus, export)
        self._timeline = TimelinePanel(focus, self._axis) if "timeline" in names else None
        if self._timeline:
            _growing(self._timeline.root, _TIMELINES_SHARE)
        self._panels: dict[int, Tab] = {}
        self._sheet = models.InlineStyleSheet(css=style.scripts("screen.css", "picture.css"))
        self._places = [_growing(self._empty_panel(), 1 - _TIMELINES_SHARE) for _ in self.tab_names]
        self._tabs = style.Switch(
            [TABS[name].title for name in self.tab_names],
            lambda index: focus.set(tabs=focus.with_tab(self.tab_names[index])),
            self._places,
            name="tabs",
        )
        self._tabs.root.update(css_classes=["tabs"], margin=0, sizing_mode="stretch_width")
        self._watched: LiveJob | None = None  # The job that lists its variables for this screen.
        self._drawn: tuple[int, bool] | None = None
        parts = [part.root for part in (self._header, self._timeline, self._places and self._tabs) if part]
        self.root = self._styled(style.column(*parts, *self._places, margin=(2, 4), name="screen"))
        self._code_links = models.ColumnDataSource(name="code-link")
        self._code_links.on_change("tags", lambda attr, old, new: self._show_code(**json.loads(new[0])))
        if "code" in names:  # See `codeLink` in widgets/markup.js.
            self.root.update(tags=[self._code_links], css_classes=["with-code"])

    def _show_code(self, file: str, line: int) -> None:
        self.focus.set(line=(file, line), tabs=self.focus.with_tab("code"))

    @staticmethod
    def _empty_panel() -> Any:
        return style.column(style.div(text='<div class="empty">Drawing …</div>'), min_height=style.PANEL_HEIGHT + 6)

    def _styled(self, root: Any) -> Any:
        for element in _elements(root):
            element.stylesheets = [self._sheet]
        return root

    def _panel(self, index: int) -> Tab:
        """A tab is built when it is first shown, since building them all takes longer than opening a large file."""
        if index not in self._panels:
            panel = self._panels[index] = TABS[self.tab_names[index]](self.focus, self._axis)
            self._places[index].children = [self._styled(_growing(panel.root, 1 - _TIMELINES_SHARE))]
        return self._panels[index]

    def save_large_exports_in(self, folder: Path) -> None:
        if self._header:
            self._header.export.folder = folder

    def deliver_exports_with(self, deliver: Callable[[Path], None]) -> None:
        """For a host that has a better way to the browser than the document. `deliver` must move the file away."""
        if self._header:
            self._header.export.deliver = deliver

    def _watch_variables(self, job: LiveJob | None) -> None:
        """Listing them holds up the job after each cell, so it is asked only while their tab is open."""
        if asked := job is not self._watched and (job or self._watched):
            asked.watch_variables(id(self), job is not None)
        self._watched = job

    def close(self) -> None:
        self._watch_variables(None)
        if self._header:
            self._header.export.cancel()

    @property
    def can_change(self) -> bool:
        """Whether there may be more to draw, even if the viewer does nothing."""
        return self.viewer.run.can_change or self._is_exporting

    @property
    def _is_exporting(self) -> bool:
        return bool(self._header and self._header.export.is_busy)

    @property
    def is_behind(self) -> bool:
        """Whether the viewer has done something since the last frame, or that frame left something to the next."""
        if self.scene and (self.scene.dated.findings_to_come or self.scene.palette.is_provisional):
            return True
        return self._drawn is None or self._drawn[0] != self.focus.version

    def read_ahead(self) -> None:
        """Replay new events now, so that the time it takes is not counted as the cost of drawing."""
        with self.viewer.run.lock:
            if (scene := self.scene) and scene.device is not None:
                scene.trace.totals(scene.device)

    def draw(self, *, everything: bool = False, more_to_come: bool = False) -> None:
        """Send new frames if anything has changed: for the visible tab, or with `everything` for all tabs.

        With `more_to_come`, the first frame of a large recording leaves the findings to the next one.
        """
        run, focus = self.viewer.run, self.focus
        with run.lock:
            in_a_hurry = more_to_come and self.viewer.findings_would_hold_up_the_first_picture
            scene = self.viewer.scene(with_findings=not in_a_hurry, more_to_come=more_to_come)
            wanted = focus.version, everything
            changed = scene is not self.scene or wanted != self._drawn
            self.scene, self._drawn, focus.drawing = scene, wanted, True
            try:
                if changed and scene:
                    self._draw_views(scene, everything)
                    is_the_only_frame = everything and not more_to_come
                    is_open = (
                        self._shown_tab(scene) == "variables" and focus.paused_at is None and not is_the_only_frame
                    )
                    self._watch_variables(run.job if is_open and can_be_refreshed(scene) else None)
                if self._header:  # It comes last, since drawing the views can find damage in the file.
                    self._header.draw(run, scene) if changed or not scene or self._is_exporting else self._header.beat()
                style.assign(self._tabs.root, visible=scene is not None)
                if not scene:
                    self._tabs.draw(None)
            finally:
                focus.drawing = False

    def _shown_tab(self, scene: Scene) -> str | None:
        names = self.tab_names
        return next((name for name in (*scene.focus.tabs, useful_tab(scene), *names) if name in names), None)

    def _draw_views(self, scene: Scene, everything: bool) -> None:
        self._axis.draw(scene)
        if self._timeline:
            self._timeline.draw(scene)
        if (shown := self._shown_tab(scene)) is None:
            return
        names = self.tab_names
        count = "…" if scene.dated.findings_to_come else len(scene.findings)
        counts = {"findings": f" ({count})"} if count else {}
        style.assign(self._tabs.root, labels=[TABS[name].title + counts.get(name, "") for name in names])
        self._tabs.draw(names.index(shown))
        for index, name in enumerate(names):
            if everything or name == shown:
                self._panel(index).draw(scene, everything=everything)
