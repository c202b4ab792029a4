"""The host for a Bokeh server's document: our dashboard's, or that of the user's own Bokeh or Panel app."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from bokeh.document import Document

from ..api import Session
from ..errors import GpuvizError, say
from .link import BUDGET, LONGEST_FRAME_S, SHORTEST_FRAME_S, VIEWER_BUDGET
from .screen import Screen


class Embedding:
    def __init__(self, session: Session, document: Document, views: Sequence[str] | None) -> None:
        if not isinstance(document, Document):
            raise GpuvizError(f"expected a Bokeh document, such as curdoc(), not {type(document).__name__}")
        self._session, self._document = session, document
        self._screen = Screen(session._run, views)
        self.root = self._screen.root
        self._due, self._queued, self._failed = 0.0, False, False
        session._catch_up(urgent=False)
        self._screen.draw(everything=document.session_context is None)  # with no server, this is the only frame
        if document.session_context is not None:
            self._screen.focus.listener = self._queue
            self._timer: Any = (
                document.add_periodic_callback(self._tick, SHORTEST_FRAME_S * 1000) if session._run.live else None
            )

    def _queue(self) -> None:
        if not self._queued:
            self._queued = True
            self._document.add_next_tick_callback(self._draw)

    def _tick(self) -> None:
        if time.monotonic() >= self._due:
            self._draw()
        if self._timer and (self._failed or not self._session._run.follow):
            self._document.remove_periodic_callback(self._timer)
            self._timer = None

    def _draw(self) -> None:
        began, self._queued = time.thread_time(), True
        try:
            self._session._catch_up(urgent=False)
            self._screen.draw()
        except GpuvizError as error:
            if not self._failed:
                say(f"the dashboard stopped updating: {error}")
            self._failed = True
        finally:
            self._queued = False
        budget = BUDGET if self._session._connection else VIEWER_BUDGET
        self._due = (
            time.monotonic() + min((time.thread_time() - began) / budget, LONGEST_FRAME_S) - SHORTEST_FRAME_S / 2
        )
