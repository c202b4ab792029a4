"""Shows the screen in a Bokeh server's document: our own dashboard, or the user's Bokeh or Panel app."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from bokeh.document import Document

from gpuviz.diagnostics import boundary
from gpuviz.errors import GpuvizError
from gpuviz.session.run import Run
from gpuviz.terminal import say
from gpuviz.views.panels.download import Export
from gpuviz.views.screen import Screen
from gpuviz.views.sync.link import BUDGET, SHORTEST_FRAME_S, VIEWER_BUDGET, frame_throttle


class Embedding:
    def __init__(self, run: Run, document: Document, views: Sequence[str] | None, export: Export) -> None:
        if not isinstance(document, Document):
            raise GpuvizError(f"expected a Bokeh document, such as curdoc(), not {type(document).__name__}")
        self._run, self._document = run, document
        self._screen = Screen(run, views, export)
        self.root = self._screen.root
        self._throttle = frame_throttle(BUDGET if run.job else VIEWER_BUDGET)
        self._queued = self._failed = False
        self._timer: Any = None
        run.catch_up(urgent=False)
        self._screen.draw(everything=document.session_context is None)  # With no server, this is the only frame.
        if document.session_context is not None:
            self._screen.focus.listener = self._queue
            if run.live:
                self._timer = document.add_periodic_callback(self._tick, SHORTEST_FRAME_S * 1000)

    def _queue(self) -> None:
        if not self._queued:
            self._queued = True
            self._document.add_next_tick_callback(self._draw)

    def _tick(self) -> None:
        # Ticks do not come exactly on time, so draw on the one that is nearest to the due time.
        if time.monotonic() + SHORTEST_FRAME_S / 2 >= self._throttle.last_run + self._throttle.interval:
            self._draw()
        if self._timer and (self._failed or not self._run.follow):
            self._document.remove_periodic_callback(self._timer)
            self._timer = None

    def _draw(self) -> None:
        self._queued = True  # Changes that drawing itself makes to the focus need no further frame.
        with boundary(self._fail), self._throttle.running():
            self._run.catch_up(urgent=False)
            self._screen.draw()
        self._queued = False

    def _fail(self, cause: str) -> None:
        if not self._failed:
            say(f"the dashboard stopped updating: {cause}")
        self._failed = True
