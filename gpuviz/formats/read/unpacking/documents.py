"""Parses pickles, JSON and HTML pages into plain data, without ever running code from a file."""

from __future__ import annotations

import base64
import io
import json
import pickle
import re
from typing import Any

from gpuviz import core


class Refused(Exception):
    """A file cannot be read. The message gives the cause, and the caller adds the file's name."""


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise Refused(f"the pickle asks for the global {module}.{name}")


def from_pickle(data: bytes | bytearray) -> Any:
    if cause := core.vet_pickle(data):
        raise Refused(cause)
    try:
        return _PlainUnpickler(io.BytesIO(data), errors="replace").load()
    except (
        pickle.UnpicklingError,
        EOFError,
        ValueError,
        TypeError,
        AttributeError,
        IndexError,
        OverflowError,
    ) as error:
        raise Refused(f"the pickle is corrupt ({error})") from error


def _as_utf8(data: bytes | bytearray) -> bytes | bytearray:
    encoding = json.detect_encoding(data[:4])
    return data if encoding == "utf-8" else data.decode(encoding, "replace").encode()


def from_json(data: bytes | bytearray) -> Any:
    data = _as_utf8(data)
    if cause := core.vet_json(data):
        raise Refused(cause)
    try:
        # torch.profiler writes names and paths as they are, with control characters and in any encoding.
        return json.loads(data.decode(errors="replace"), strict=False)
    except ValueError as error:
        raise Refused(f"the JSON is cut off or corrupt ({error})") from error


def embedded_in_html(data: bytes | bytearray) -> bytes:
    """Extract the snapshot from a page that torch's memory_viz wrote, or the recording from a gpuviz page."""
    text = _as_utf8(data)
    found = re.search(rb'(?:"base64":\s*"|id="gpuviz-recording">)([A-Za-z0-9+/=]*)(.?)', text, re.DOTALL)
    if found is None:
        ours = b"gpuviz-page" in text[:1000]
        raise Refused("this page was too large to hold its recording too" if ours else "the page holds no snapshot")
    if found[2] not in (b'"', b"<") or len(found[1]) % 4:
        raise Refused("the data in the page is cut off or corrupt")
    return base64.b64decode(found[1])
