"""The notebook's host: an anywidget around the screen, and a still picture that is saved in its place."""

from __future__ import annotations

import base64
import contextlib
import secrets
from collections.abc import Sequence
from typing import Any

import anywidget
import bokeh
import ipywidgets
import traitlets
from IPython import get_ipython
from IPython.display import display

from ..api import Session
from ..errors import GpuvizError
from . import control, diff, picture, style
from .link import Link
from .remote import RemoteLink
from .screen import Screen, chosen_views

_PICTURE_TEXT = "gpuviz: memory over time"


def _kernel() -> Any:
    return getattr(get_ipython(), "kernel", None)


class Widget(anywidget.AnyWidget):
    _esm = style.asset("host.js")
    css = traitlets.Unicode(style.asset("host.css")).tag(sync=True)
    key = traitlets.Unicode().tag(sync=True)
    control = traitlets.Bool().tag(sync=True)
    bokeh = traitlets.Unicode(bokeh.__version__).tag(sync=True)

    def __init__(self, session: Session, views: Sequence[str] | None = None) -> None:
        self._link: Link | RemoteLink | None = None
        self._pictures: list[Any] = []
        self._session, self._views = session, chosen_views(views)
        self._shown: dict[str, Any] = {}
        key = secrets.token_hex(8)
        if _kernel() and session._connection:
            with contextlib.suppress(OSError):
                self._link = RemoteLink(key, session._run, self._views, self.send, self._draw_here)
        self._link = self._link or self._own_link()
        super().__init__(key=key, control=control.listen(_kernel(), key, lambda data: self._receive(data, True)))
        self.on_msg(lambda widget, data, buffers: widget._receive(data, False))
        if _kernel():
            self._link.start()

    def _own_link(self) -> Link:
        return Link(self._session, Screen(self._session._run, self._views), self.send)

    def _draw_here(self) -> None:
        if self._link:
            self._link = self._own_link()
            self._link.start()
            self.send({"kind": "restart"})

    def _receive(self, data: dict[str, Any], on_control: bool) -> None:
        if link := self._link:
            link.post(data, on_control)

    def close(self) -> None:
        link, self._link = self._link, None
        if link:
            link.close()
            control.forget(self.key)
            self._stop_updating_pictures()
            super().close()

    def _picture(self) -> dict[str, Any]:
        self._session._catch_up(urgent=False)
        data = base64.b64encode(picture.png(self._session._run)).decode()
        image = f'<img class="gpuviz-picture" alt="{_PICTURE_TEXT}" src="data:image/png;base64,{data}">'
        return {"text/html": image, "image/png": data, "text/plain": _PICTURE_TEXT}

    def _ipython_display_(self) -> None:
        """Two outputs, because updating a picture inside the widget's own would restart the widget."""
        bundle, metadata = self._repr_mimebundle_() or ({}, {})
        display(bundle | {"text/plain": "gpuviz: run this cell for the interactive view"}, metadata=metadata, raw=True)
        self._shown = self._picture()
        handle = display(self._shown, raw=True, display_id=True)
        if self._session._run.live and (shell := get_ipython()):
            if not self._pictures:
                shell.events.register("post_run_cell", self._update_pictures)
            self._pictures.append(handle)

    def _update_pictures(self, result: object = None) -> None:
        with contextlib.suppress(GpuvizError):  # the widget has said why
            if (latest := self._picture()) != self._shown:
                self._shown = latest
                for handle in self._pictures:
                    handle.update(latest, raw=True)
        if not self._session._run.live:
            self._stop_updating_pictures()

    def _stop_updating_pictures(self) -> None:
        if self._pictures:
            self._pictures = []
            # IPython may be iterating over its list of callbacks, so it gets a new one.
            callbacks = get_ipython().events.callbacks
            callbacks["post_run_cell"] = [call for call in callbacks["post_run_cell"] if call != self._update_pictures]


def display_session(session: Session) -> Widget | None:
    """As a widget under a kernel; as text in a terminal."""
    if not _kernel():
        print(session._text())
        return None
    widget = Widget(session)
    display(widget)
    return widget


def diff_widget(changes: Any) -> Any:
    return ipywidgets.HTML(diff.html(changes))
