"""Shows the screen in a notebook as an anywidget, with a still picture that is saved in the widget's place."""

from __future__ import annotations

import base64
import contextlib
import secrets
import weakref
from collections.abc import Sequence
from typing import Any

import anywidget
import bokeh
import ipywidgets
import traitlets
from IPython import get_ipython
from IPython.display import display

from gpuviz.errors import GpuvizError
from gpuviz.session.run import Run
from gpuviz.views.drawing import style
from gpuviz.views.export_process import Export
from gpuviz.views.panels import diff
from gpuviz.views.screen import Screen, chosen_views
from gpuviz.views.state.viewer import Viewer
from gpuviz.views.sync import control
from gpuviz.views.sync.link import Link
from gpuviz.views.sync.render_client import RemoteLink

from . import thumbnail

_PICTURE_TEXT = "gpuviz: memory over time"
# This is saved with the picture. It hides JupyterLab's error about a widget whose kernel is gone.
_HIDE_DEAD_WIDGET = (
    "<style>.jp-OutputArea-child:has(+ * .gpuviz-picture):not(:has(.gpuviz, .jupyter-widgets-error-widget))"
    "{display:none}</style>"
)
_AFTERWARDS = "This is a saved picture. Run the cell for the interactive view."
# Jupyter restores no widget to a reloaded page while a cell runs. Running the cell again would not help then.
_WHILE_RECORDING = (
    "This picture is from the last cell that ended. If a cell is running, the live view comes back when it ends. "
    "If the kernel has been restarted, run this cell again."
)
_MOVED = "gpuviz: the live view has moved to the cell that ran %gpuviz last."
_latest_partial: weakref.ref[Widget] | None = None


def current_kernel() -> Any:
    return getattr(get_ipython(), "kernel", None)


def _running_cell() -> object:
    shell = get_ipython()
    return shell and shell.execution_count


class Widget(anywidget.AnyWidget):
    _esm = style.scripts("view.js", "host.js")
    css = traitlets.Unicode(style.asset("host.css")).tag(sync=True)
    key = traitlets.Unicode().tag(sync=True)
    control = traitlets.Bool().tag(sync=True)
    bokeh = traitlets.Unicode(bokeh.__version__).tag(sync=True)

    def __init__(self, run: Run, views: Sequence[str] | None, export: Export) -> None:
        self._link: Link | RemoteLink | None = None
        self._pictures: list[Any] = []
        self._run, self._views, self._export = run, chosen_views(views), export
        self._shown: dict[str, Any] = {}
        self._viewer: Viewer | None = None  # It is set only if the frames are made in this process.
        self._cell, self._group_views = _running_cell(), set(self._views)
        self._leader = self._join_group()
        key = secrets.token_hex(8)
        if current_kernel() and run.job:
            with contextlib.suppress(OSError):
                self._link = RemoteLink(key, run, self._views, export, self.send, self._draw_here)
        self._link = self._link or self._own_link()
        super().__init__(key=key, control=control.listen(current_kernel(), key, lambda data: self._receive(data, True)))
        self.on_msg(lambda widget, data, buffers: widget._receive(data, False))
        if isinstance(self._link, RemoteLink):
            self._link.start(self._leader and self._leader.key)
        elif current_kernel():
            self._link.start()

    def _join_group(self) -> Widget | None:
        """Different views of a session that one cell makes share a cursor. Returns the first, which has the header."""
        global _latest_partial
        first = _latest_partial and _latest_partial()
        same_layout = first and first._link and (first._run, first._cell) == (self._run, self._cell)
        if first and same_layout and first._group_views.isdisjoint(self._views):
            first._group_views.update(self._views)
            return first
        _latest_partial = weakref.ref(self)
        return None

    def _own_link(self) -> Link:
        screen = Screen(self._run, self._views, self._export, self._leader and self._leader._viewer)
        self._viewer = screen.viewer
        return Link(self._run, screen, self.send)

    def _draw_here(self) -> None:
        """Take over from a render process that has died."""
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

    def give_way(self) -> None:
        """Close, and remove the picture, which could be mistaken for the view that replaces this one."""
        for handle in self._pictures:
            handle.update({"text/plain": _MOVED}, raw=True)
        self.close()

    def _picture(self) -> dict[str, Any]:
        self._run.catch_up(urgent=False)
        data = base64.b64encode(thumbnail.png(self._run)).decode()
        # widgets/host.js finds the picture by this class, and hides it while the widget is drawn.
        image = (
            f'<div class="gpuviz-picture gpuviz-picture-{self.key}">{_HIDE_DEAD_WIDGET}'
            f'<img alt="{_PICTURE_TEXT}" style="max-width:100%" src="data:image/png;base64,{data}">'
            f"<br><small>{_WHILE_RECORDING if self._run.live else _AFTERWARDS}</small></div>"
        )
        return {"text/html": image, "image/png": data, "text/plain": _PICTURE_TEXT}

    def _ipython_display_(self) -> None:
        """The picture is a separate output, because updating the widget's own output would restart the widget."""
        bundle, metadata = self._repr_mimebundle_() or ({}, {})
        display(bundle | {"text/plain": "gpuviz: run this cell for the interactive view"}, metadata=metadata, raw=True)
        self._shown = self._picture()
        handle = display(self._shown, raw=True, display_id=True)
        if self._run.live and (shell := get_ipython()):
            if not self._pictures:
                shell.events.register("post_run_cell", self._update_pictures)
            self._pictures.append(handle)

    def displayed(self) -> Widget:
        display(self)
        return self

    def _update_pictures(self, result: object = None) -> None:
        with contextlib.suppress(GpuvizError):  # The widget has already reported the error.
            if (latest := self._picture()) != self._shown:
                self._shown = latest
                for handle in self._pictures:
                    handle.update(latest, raw=True)
        if not self._run.live:
            self._stop_updating_pictures()

    def _stop_updating_pictures(self) -> None:
        if self._pictures:
            self._pictures = []
            # IPython may be iterating over its list of callbacks, so it gets a new one.
            callbacks = get_ipython().events.callbacks
            callbacks["post_run_cell"] = [call for call in callbacks["post_run_cell"] if call != self._update_pictures]


def diff_widget(changes: Any) -> Any:
    return ipywidgets.HTML(diff.html(changes))
