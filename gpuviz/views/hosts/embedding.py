"""Shows the screen in the document of the user's own Bokeh or Panel app."""

from __future__ import annotations

import time
from collections.abc import Sequence

from bokeh import models
from bokeh.document import Document
from bokeh.events import DocumentReady

from gpuviz.diagnostics import boundary
from gpuviz.errors import GpuvizError
from gpuviz.session.run import Run
from gpuviz.terminal import say
from gpuviz.views.drawing.bokeh_internals import FORGET_NEW_MODELS
from gpuviz.views.export_process import Export
from gpuviz.views.screen import Screen
from gpuviz.views.sync.link import BUDGET, SHORTEST_FRAME_S, VIEWER_BUDGET, frame_throttle

_ASK_AGAIN_AFTER_S = 2
# Two animation frames after a change, the browser has painted it.
_ACKNOWLEDGE = f"""
    {FORGET_NEW_MODELS}
    requestAnimationFrame(() => requestAnimationFrame(() => cb_obj.tags = [cb_obj.data.frame[0], Math.random()]))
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
        self._queued = self._failed = self._changed = self._finished = False
        self._asked_at = time.monotonic()
        self._frames = models.ColumnDataSource({"frame": [0], "asked_at": [0]}, tags=[0], name="frames")
        run.catch_up(urgent=False)
        has_server = document.session_context is not None  # With no server, this is the only frame.
        self._screen.draw(everything=not has_server, more_to_come=has_server)
        if has_server:
            document.on_event(DocumentReady, lambda event: self._on_ready())
            self.root.tags = [*self.root.tags, self._frames]
            self._frames.js_on_change("data", models.CustomJS(code=_ACKNOWLEDGE))
            self._frames.on_change("tags", lambda attr, old, new: self._queue() if self._screen.is_behind else None)
            document.on_change(self._note_change)
            self._screen.focus.listeners.append(self._queue)
            self._timer = document.add_periodic_callback(self._tick, SHORTEST_FRAME_S * 1000)
            document.on_session_destroyed(lambda context: self._screen.close())

    @property
    def _is_in_flight(self) -> bool:
        return bool(self._frames.tags[0] != self._frames.data["frame"][0])

    def _ask_for_acknowledgement(self, frame: int) -> None:
        self._asked_at = time.monotonic()
        self._frames.data = {"frame": [frame], "asked_at": [self._asked_at]}

    def _on_ready(self) -> None:
        """A frame that was drawn while the page loaded came inside the document, so nothing acknowledges it."""
        self._frames.tags = [self._frames.data["frame"][0]]
        self._queue()

    def _note_change(self, event: object) -> None:
        self._changed = True

    def _queue(self) -> None:
        if not self._queued:
            self._queued = True
            self._document.add_next_tick_callback(self._draw)

    def _tick(self) -> None:
        # Ticks do not come exactly on time, so draw on the one that is nearest to the due time.
        is_due = time.monotonic() + SHORTEST_FRAME_S / 2 >= self._throttle.last_run + self._throttle.interval
        if self._failed:
            self._document.remove_periodic_callback(self._timer)
        elif self._is_in_flight and time.monotonic() > self._asked_at + _ASK_AGAIN_AFTER_S:
            # The last one may have been lost with a connection.
            self._ask_for_acknowledgement(self._frames.data["frame"][0])
        elif is_due and not self._finished:
            self._draw()

    def _draw(self) -> None:
        self._queued = self._changed = False
        if self._is_in_flight:
            return
        could_change = self._run.can_change
        with boundary(self._fail), self._throttle.running():
            self._run.catch_up(urgent=False)
            self._screen.draw()
        self._finished = not (could_change or self._screen.can_change)
        if self._changed:
            self._ask_for_acknowledgement(self._frames.data["frame"][0] + 1)

    def _fail(self, cause: str) -> None:
        if not self._failed:
            say(f"the view stopped updating: {cause}")
        self._failed = True
