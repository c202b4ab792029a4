"""Keeps a browser's copy of the screen in step: one acknowledged frame in flight, within a budget of CPU time."""

from __future__ import annotations

import functools
import gzip
import json
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import bokeh
from bokeh.core.serialization import Serialized, Serializer
from bokeh.document import Document

from ..api import Session
from ..errors import say
from .pump import pump
from .screen import Screen

BUDGET = 0.02  # of one core, for drawing: that is done in Python, and so is taken from training
VIEWER_BUDGET = 0.25  # where no job runs in this process
SHORTEST_FRAME_S, LONGEST_FRAME_S = 0.42, 5.0
UNGREETED_PUSHES_S = (1, 3, 9)

Send = Callable[[dict[str, Any], list[Any]], None]


@functools.cache
def bokeh_js() -> bytes:
    folder = Path(bokeh.__file__).parent / "server/static/js"
    parts = ((folder / f"{name}.min.js").read_bytes() for name in ("bokeh", "bokeh-widgets", "bokeh-tables"))
    return gzip.compress(b"\n".join(parts), 3)


class Link:
    """`step` runs on the pump's thread; the other public methods may be called from any."""

    def __init__(self, session: Session, screen: Screen, send: Send, budget: float = BUDGET) -> None:
        self.closed = False
        self._budget = budget
        self._session, self._screen, self._send = session, screen, send
        self._inbox: deque[tuple[dict[str, Any], bool]] = deque()
        self._document, self._changes = Document(), list[Any]()
        self._document.on_change(self._changed)
        self._frame = self._acknowledged = 0
        self._on_control = False
        self._greetings: deque[str] = deque(maxlen=32)
        self._drawn_at, self._interval = 0.0, SHORTEST_FRAME_S
        self._pushes = [time.monotonic() + delay for delay in UNGREETED_PUSHES_S]
        self._finished = self._sent_a_document = False

    def post(self, message: dict[str, Any], on_control: bool) -> None:
        self._inbox.append((message, on_control))
        pump.wake(self)

    def start(self) -> None:
        pump.wake(self)

    def close(self) -> None:
        self.closed = True
        pump.wake(self)

    def step(self) -> float | None:
        if self.closed:
            return None
        try:
            while self._inbox:
                self._receive(*self._inbox.popleft())
            return self._advance(time.monotonic())
        except Exception as error:
            if not self.closed:
                say(f"the widget stopped updating ({type(error).__name__}: {error}); the recording is not affected")
            self.closed = True
            return None

    def _advance(self, now: float) -> float | None:
        if self._pushes and now >= self._pushes[0]:  # a busy cell may be holding up the browser's greeting
            self._pushes.pop(0)
            self._send_document({"library": True})
        waits = [self._pushes[0] - now] if self._pushes else []
        unacknowledged = self._frame - self._acknowledged
        if unacknowledged and self._on_control:
            return None
        # With no control channel, acknowledgements wait for the cell to end. Frames go on, ever more rarely.
        interval = min(max(self._interval, 1 + unacknowledged / 30), 10) if unacknowledged else self._interval
        if self._screen.focus.changed or (not self._finished and now >= self._drawn_at + interval):
            self._draw()
            self._send_changes()
        if not self._finished:
            waits.append(self._drawn_at + interval - time.monotonic())
        return min(waits, default=None)

    def _draw(self) -> None:
        self._drawn_at = time.monotonic()
        self._session._catch_up(urgent=False)
        self._screen.read_ahead()  # mostly without the GIL, and no cheaper for being done less often
        began = time.thread_time()
        self._finished = not self._session._run.live
        self._screen.draw(everything=not self._on_control)
        wanted = min(max((time.thread_time() - began) / self._budget, SHORTEST_FRAME_S), LONGEST_FRAME_S)
        self._interval = min(wanted, self._interval * 1.5)  # one costly frame is no reason to stall

    def _receive(self, message: dict[str, Any], on_control: bool) -> None:
        if message["kind"] == "ack":
            self._acknowledged = max(self._acknowledged, message["frame"])
        elif message["kind"] == "patch":
            self._document.apply_json_patch(Serialized(message["patch"], []), setter=self)
        elif message["kind"] == "hello":  # it comes by both routes
            first = message["greeting"] not in self._greetings
            self._greetings.append(message["greeting"])
            if first or on_control:
                self._on_control, self._pushes = on_control, []
                self._send_document(message)

    def _changed(self, event: Any) -> None:
        if getattr(event, "setter", None) is not self and getattr(getattr(event, "model", None), "syncable", True):
            self._changes.append(event)

    def _send_document(self, hello: dict[str, Any]) -> None:
        self._draw()
        if not self._document.roots:  # only now, since each tab that is added makes Bokeh walk the whole document
            self._document.add_root(self._screen.root)
        self._send_changes()  # for the other views of this widget
        if hello["library"]:
            self._send({"kind": "library"}, [bokeh_js()])
        document = self._document.to_json()
        self._send_frame(
            "document", document.content, document.buffers, view=hello.get("view"), control=self._on_control
        )
        self._acknowledged = self._frame

    def _send_changes(self) -> None:
        changes, self._changes = self._changes, []
        if changes and self._sent_a_document:
            known = self._document.models
            adds_models = any(getattr(change, "attr", None) == "children" for change in changes)
            changed = {change.model for change in changes if hasattr(change, "model")}
            serializer = Serializer(references=known.synced_references if adds_models else changed)
            events = serializer.encode(changes)
            if adds_models:
                known.flush_synced()
            self._frame += 1
            self._send_frame("patch", {"events": events}, serializer.buffers)

    def _send_frame(self, kind: str, content: Any, buffers: list[Any], **more: Any) -> None:
        self._sent_a_document = True
        text = json.dumps(content, default=lambda buffer: buffer.ref, separators=(",", ":"))
        parts = [(buffer.id, memoryview(buffer.data).nbytes) for buffer in buffers]
        message = {"kind": kind, "frame": self._frame, "json": text, "parts": parts, **more}
        self._send(message, [b"".join(buffer.data for buffer in buffers)])  # each piece would cost the kernel a send
