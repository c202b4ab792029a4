"""Keeps a browser's copy of the screen up to date, within a CPU budget and with one frame in flight at most."""

from __future__ import annotations

import contextlib
import json
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bokeh.core.serialization import Serialized
from bokeh.document import Document

from gpuviz.diagnostics import boundary, optional
from gpuviz.session.run import Run
from gpuviz.terminal import say
from gpuviz.throttle import Throttle
from gpuviz.views.drawing.bokeh_internals import bokeh_js, encode_changes
from gpuviz.views.screen import Screen

from .scheduler import scheduler

BUDGET = 0.02  # The share of one core for drawing in the job's own process, where it takes the GIL from training.
VIEWER_BUDGET = 0.25  # The share in a process that runs no job.
SHORTEST_FRAME_S, LONGEST_FRAME_S = 0.42, 5.0
# A busy cell can hold up all of the browser's messages, so a view that is new may be unable to ask for the document.
# It is therefore sent unasked while the browser is silent: at first this often, and later more rarely.
SHORTEST_PUSH_S, LONGEST_PUSH_S = 1.5, 60.0

Send = Callable[[dict[str, Any], list[Any]], None]


def frame_throttle(budget: float) -> Throttle:
    """One costly frame slows the next ones only a little."""
    return Throttle(
        budget, shortest=SHORTEST_FRAME_S, longest=LONGEST_FRAME_S, max_growth=1.5, cost_clock=time.thread_time
    )


class Link:
    """`step` runs on the scheduler's thread; the other public methods may be called from any."""

    def __init__(self, run: Run, screen: Screen, send: Send, budget: float = BUDGET) -> None:
        self.closed = False
        self._throttle = frame_throttle(budget)
        self._run, self._screen, self._send = run, screen, send
        with contextlib.suppress(OSError):  # The folder may have been deleted.
            screen.save_large_exports_in(Path.cwd())
        self._inbox: deque[tuple[dict[str, Any], bool]] = deque()
        self._document, self._changes = Document(), list[Any]()
        self._document.on_change(self._changed)
        self._frame = self._acknowledged = 0
        self._on_control = False
        self._greetings: deque[str] = deque(maxlen=32)
        self._drawn_at = 0.0
        self._heard_at = self._pushed_at = time.monotonic()
        self._finished = self._sent_a_document = False

    def post(self, message: dict[str, Any], on_control: bool) -> None:
        self._inbox.append((message, on_control))
        scheduler.wake(self)

    def start(self) -> None:
        self._screen.focus.listeners.append(self._wake)  # Another screen may share the focus.
        self._wake()

    def _wake(self) -> None:
        if not self.closed:
            scheduler.wake(self)

    def close(self) -> None:
        self.closed = True
        scheduler.cancel(self)
        self._screen.close()

    def step(self) -> float | None:
        if self.closed:
            return None
        with boundary(self._stop):
            while self._inbox:
                self._receive(*self._inbox.popleft())
            return self._advance(time.monotonic())
        return None

    def _stop(self, cause: str) -> None:
        if not self.closed:
            say(f"the view stopped updating, but the recording is not affected: {cause}")
            with optional("telling the browser that the view has stopped"):
                self._send({"kind": "stopped", "cause": cause}, [])
        self.closed = True

    def _advance(self, now: float) -> float | None:
        unacknowledged, waits = self._frame - self._acknowledged, []
        if unacknowledged and self._on_control:
            return None
        # With no control channel, acknowledgements arrive only when the cell ends. Keep sending, ever more rarely.
        interval = self._throttle.interval
        if unacknowledged:
            interval = min(max(interval, 1 + unacknowledged / 30), LONGEST_FRAME_S)
        if not self._greetings or unacknowledged > 2:
            gap = min(SHORTEST_PUSH_S + (now - self._heard_at) / 4, LONGEST_PUSH_S)
            if now >= self._pushed_at + gap:
                self._send_document({"library": not self._greetings})
            waits.append(self._pushed_at + gap - now)
        if self._screen.is_behind or (not self._finished and now >= self._drawn_at + interval):
            self._draw()
            self._send_changes()
        if not self._finished:
            waits.append(self._drawn_at + interval - time.monotonic())
        return min(waits, default=None)

    def _draw(self) -> None:
        self._drawn_at = time.monotonic()
        could_change = self._run.can_change  # Another viewer may read the end of the file while this frame is drawn.
        self._run.catch_up(urgent=False)
        self._screen.read_ahead()  # This is outside the budget, since doing it less often would not make it cheaper.
        with self._throttle.running():
            self._screen.draw(everything=not self._on_control, more_to_come=True)
        self._finished = not (could_change or self._screen.can_change)

    def _receive(self, message: dict[str, Any], on_control: bool) -> None:
        self._heard_at = time.monotonic()
        if message["kind"] == "ack":
            self._acknowledged = max(self._acknowledged, message["frame"])
        elif message["kind"] == "patch":
            self._document.apply_json_patch(Serialized(message["patch"], []), setter=self)
        elif message["kind"] == "hello":  # The browser sends it on both channels.
            first = message["greeting"] not in self._greetings
            self._greetings.append(message["greeting"])
            if first or on_control:
                self._on_control = on_control
                self._send_document(message)
                self._acknowledged = self._frame

    def _changed(self, event: Any) -> None:
        if getattr(event, "setter", None) is not self and getattr(getattr(event, "model", None), "syncable", True):
            self._changes.append(event)

    def _send_document(self, hello: dict[str, Any]) -> None:
        self._draw()
        # It is added after the first drawing, since Bokeh walks the whole document for each change.
        if not self._document.roots:
            self._document.add_root(self._screen.root)
        self._send_changes()  # Other views of this widget need these.
        if hello["library"]:
            self._send({"kind": "library"}, [bokeh_js()])
        document = self._document.to_json(deferred=False)  # Only Bokeh 3.9 can hand over a document's buffers apart.
        self._send_frame("document", document, [], view=hello.get("view"), control=self._on_control)
        self._pushed_at = time.monotonic()

    def _send_changes(self) -> None:
        changes, self._changes = self._changes, []
        if changes and self._sent_a_document:
            events, buffers = encode_changes(self._document, changes)
            self._frame += 1
            self._send_frame("patch", {"events": events}, buffers)

    def _send_frame(self, kind: str, content: Any, buffers: list[Any], **more: Any) -> None:
        self._sent_a_document = True
        text = json.dumps(content, default=lambda buffer: buffer.ref, separators=(",", ":"))
        parts = [(buffer.id, memoryview(buffer.data).nbytes) for buffer in buffers]
        message = {"kind": kind, "frame": self._frame, "json": text, "parts": parts, **more}
        self._send(message, [b"".join(buffer.data for buffer in buffers)])  # One buffer is cheaper to send than many.
