"""Connects a panel to the script that draws it in the browser. widgets/renderer.js is the other end."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import numpy as np
from bokeh import models
from bokeh.models.dom import ValueOf

from gpuviz.views import palette
from gpuviz.views.frames import Frame

from . import style

Action = dict[str, Any]
_SHARED_SCRIPTS = ("format.js", "tables.js", "frames.js", "markup.js", "input.js", "renderer.js")
_LOOK = {name: getattr(palette, name) for name in dir(palette) if name.isupper()}


class Renderer:
    """Wraps a panel's `content`, and shows the reason in its place whenever the panel is empty.

    `parts` are the Bokeh models that the script fills in. `on_action` receives what the script reports of the user,
    such as a click on a block.
    """

    def __init__(
        self,
        panel: str,
        content: Any,
        parts: dict[str, Any],
        on_action: Callable[[Action], None] | None = None,
        empty_height: int | None = style.PANEL_HEIGHT + 6,
    ) -> None:
        self._source = models.ColumnDataSource({"json": [], "arrays": []}, name=f"{panel}-frame")
        self._sent: tuple[str, list[bytes]] | None = None
        reason = style.div(visible=False, height=empty_height, css_classes=[] if empty_height else ["brief"])
        scripts = style.scripts(*_SHARED_SCRIPTS, f"panels/{panel}.js")
        self.script = models.CustomJS(
            args={"parts": {**parts, "frame": self._source, "content": content, "reason": reason}, "look": _LOOK},
            code=f"{scripts}\nreturn respond(panel)",
            module=False,
        )
        # Unlike a change callback, ValueOf also runs the script for the frame that the document starts with.
        trigger = ValueOf(self._source, "data", formatter=self.script)
        self.root = style.column(reason, content, elements=[trigger])
        if on_action:
            self._source.on_change("tags", lambda attr, old, new: on_action(json.loads(new[0])))

    def show(self, frame: Frame) -> None:
        """Send a frame, unless it is the same as the last. Arrays travel as binary, beside the JSON."""
        arrays: list[np.ndarray] = []

        def set_aside(value: np.ndarray | np.generic) -> object:
            if isinstance(value, np.generic):
                return value.item()
            arrays.append(value.astype(np.float64) if value.itemsize == 8 else np.ascontiguousarray(value))
            return {"$array": len(arrays) - 1}

        text = json.dumps(frame, default=set_aside, separators=(",", ":"))
        if (content := (text, [array.tobytes() for array in arrays])) != self._sent:
            self._sent, self._source.data = content, {"json": [text], "arrays": [arrays]}
