"""Every private or undocumented part of Bokeh that the Python code relies on. A test fails when one moves."""

from __future__ import annotations

import functools
import gzip
from pathlib import Path
from typing import Any

import bokeh
from bokeh.core.serialization import Serializer
from bokeh.document import Document

BUNDLES = ("bokeh", "bokeh-widgets")

# BokehJS treats a button that is held for 0.3 s as a long press, and then ignores the drag. It has no option for this.
DISABLE_LONG_PRESS = """
    const gestures = cb_context.index.find_one(cb_obj.origin)?.canvas_view?.ui_event_bus?.ui_gestures
    if (gestures) gestures._pointer_timeout = () => {}
"""

# BokehJS sends a model back whole if it first came in a patch, and Python then warns that it knows it already.
# widgets/view.js does the same as this.
FORGET_NEW_MODELS = "cb_obj.document?._new_models?.clear()"


@functools.cache
def bokeh_js() -> bytes:
    """BokehJS from the installed package, gzipped."""
    folder = Path(bokeh.__file__).parent / "server/static/js"
    return gzip.compress(b"\n".join((folder / f"{name}.min.js").read_bytes() for name in BUNDLES), 3)


def encode_changes(document: Document, changes: list[Any]) -> tuple[Any, list[Any]]:
    """Serialise a document's change events, and return them with their binary buffers.

    Bokeh's own patch walks every model in the document. That is needed only when a change adds models.
    """
    adds_models = any(getattr(change, "attr", None) == "children" for change in changes)
    changed = {change.model for change in changes if hasattr(change, "model")}
    serializer = Serializer(references=document.models.synced_references if adds_models else changed)
    events = serializer.encode(changes)
    if adds_models:
        document.models.flush_synced()
    return events, serializer.buffers
