"""Shows the screen in a Bokeh server's document: our own dashboard, or the user's Bokeh or Panel app."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from bokeh import models
from bokeh.document import Document
from bokeh.events import DocumentReady

from gpuviz.diagnostics import boundary
from gpuviz.errors import GpuvizError
from gpuviz.session.run import Run
from gpuviz.terminal import say
from gpuviz.views.bokeh_internals import FORGET_NEW_MODELS
from gpuviz.views.panels.download import Export
from gpuviz.views.screen import Screen
from gpuviz.views.sync.link import BUDGET, SHORTEST_FRAME_S, VIEWER_BUDGET, frame_throttle

_LOST_AFTER_S = 60  # A connection that drops and comes back can lose an acknowledgement.
# Two animation frames after a change, the browser has painted it.
_ACKNOWLEDGE = f"""
    {FORGET_NEW_MODELS}
    requestAnimationFrame(() => requestAnimationFrame(() => cb_obj.tags = [cb_obj.data.frame[0]]))
"""


class Embedding:
    """One frame is in flight at most, so a slow browser skips frames and never falls behind."""

    def __init__(self, run: Run, document: Document, views: Sequence[str] | None, export: Export) -> None:
        if not isinstance(document, Document):
            raise GpuvizError(f"expected a Bokeh document, such as curdoc(), not {type(document).__name__}")
        self._run, self._document = run, document
        self._screen = Screen(run, views, export)
        self.root = self._screen.root
        self._throttle = frame_throttle(BUDGET if run.job else VIEWER_BUDGET)
        self._queued = self._failed = self._changed = False
        self._timer: Any = None
        self._frames = models.ColumnDataSource({"frame": [0]}, tags=[0], name="frames")
        run.catch_up(urgent=False)
        has_server = document.session_context is not None  # With no server, this is the only frame.
        self._screen.draw(everything=not has_server, more_to_come=has_server)
        if has_server:
            document.on_event(DocumentReady, lambda event: self._queue())
            self.root.tags = [self._frames]
            self._frames.js_on_change("data", models.CustomJS(code=_ACKNOWLEDGE))
            self._frames.on_change("tags", lambda attr, old, new: self._queue() if self._screen.is_behind else None)
            document.on_change(self._note_change)
            self._screen.focus.listeners.append(self._queue)
            if run.can_change:
                self._timer = document.add_periodic_callback(self._tick, SHORTEST_FRAME_S * 1000)

    def _note_change(self, event: object) -> None:
        self._changed = True

    def _queue(self) -> None:
        if not self._queued:
            self._queued = True
            self._document.add_next_tick_callback(self._draw)

    def _tick(self) -> None:
        # Ticks do not come exactly on time, so draw on the one that is nearest to the due time.
        if time.monotonic() + SHORTEST_FRAME_S / 2 >= self._throttle.last_run + self._throttle.interval:
            self._draw()
        if self._timer and self._failed:
            self._document.remove_periodic_callback(self._timer)
            self._timer = None

    def _draw(self) -> None:
        self._queued = self._changed = False
        (sent,), (painted,) = self._frames.data["frame"], self._frames.tags
        if painted != sent and time.monotonic() < self._throttle.last_run + _LOST_AFTER_S:
            return
        with boundary(self._fail), self._throttle.running():
            self._run.catch_up(urgent=False)
            self._screen.draw()
        if self._changed:
            self._frames.data = {"frame": [sent + 1]}

    def _fail(self, cause: str) -> None:
        if not self._failed:
            say(f"the dashboard stopped updating: {cause}")
        self._failed = True
