"""The dashboard's viewers, and the websocket that carries each one's frames. widgets/dashboard.js is the other end."""

from __future__ import annotations

import asyncio
import contextlib
import json
import secrets
import shutil
import tempfile
from pathlib import Path
from typing import Any

from tornado import ioloop, web, websocket  # type: ignore[attr-defined]

from gpuviz.session.run import Run
from gpuviz.views.export_process import Export
from gpuviz.views.screen import Screen
from gpuviz.views.sync.link import BUDGET, VIEWER_BUDGET, Link

KEPT_FOR_S = 600  # For this long after a lost connection, a viewer can come back to their zoom and their export.
_HEARTBEAT_S = 2
_PIECE = 32 << 10  # A message travels in pieces, so that the browser can tell a slow link from a dead one.
_PAGE_CLOSED = 1001


class Visitor:
    """One open page. It outlives its connection. Only `_send` and `_offer` are called off the server's thread."""

    def __init__(self, run: Run, export: Export) -> None:
        self.socket: Socket | None = None
        self.expiry: asyncio.TimerHandle | None = None
        self.download: Path | None = None  # The last export, in a folder whose name is its address.
        self.download_began = False
        self._loop = asyncio.get_running_loop()
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        screen = Screen(run, None, export)
        screen.deliver_exports_with(self._offer)
        self.link = Link(run, screen, self._send, BUDGET if run.job else VIEWER_BUDGET)

    def _send(self, message: dict[str, Any], buffers: list[Any]) -> None:
        head = json.dumps(message).encode()
        with contextlib.suppress(RuntimeError):  # The server has stopped.
            self._loop.call_soon_threadsafe(self._write, b"".join([len(head).to_bytes(4, "little"), head, *buffers]))

    def _write(self, data: bytes) -> None:
        if self.socket:
            for at in range(0, len(data), _PIECE):
                self.socket.send(bytes([at + _PIECE >= len(data)]) + data[at : at + _PIECE])

    def _offer(self, file: Path) -> None:
        """The browser fetches an export by itself, since on the websocket it would hold up the frames."""
        self._remove_download()
        self._folder = tempfile.TemporaryDirectory(prefix="gpuviz-")
        (place := Path(self._folder.name, secrets.token_hex(16))).mkdir()
        self.download, self.download_began = Path(shutil.move(file, place)), False
        self.tell_of_download()

    def tell_of_download(self) -> None:
        if (file := self.download) and not self.download_began:
            self._send({"kind": "download", "id": file.parent.name, "name": file.name}, [])

    def _remove_download(self) -> None:
        self.download = None
        if self._folder:
            self._folder.cleanup()

    def close(self) -> None:
        if self.expiry:
            self.expiry.cancel()
        self.link.close()
        self._remove_download()
        if socket := self.socket:
            self.socket = None
            socket.close()


class Visitors:
    def __init__(self, run: Run, export: Export) -> None:
        self._run, self._export = run, export
        self._by_id: dict[str, Visitor] = {}

    def arrive(self, socket: Socket) -> Visitor:
        if (visitor := self._by_id.get(socket.visitor_id)) and visitor.link.closed:  # It has failed, so it starts anew.
            self._forget(socket.visitor_id)
        if not (visitor := self._by_id.get(socket.visitor_id)):
            visitor = self._by_id[socket.visitor_id] = Visitor(self._run, self._export)
        if visitor.expiry:
            visitor.expiry.cancel()
        stale, visitor.socket = visitor.socket, socket
        if stale:  # The browser can notice a dead connection before the server does.
            stale.close()
        visitor.tell_of_download()
        return visitor

    def leave(self, socket: Socket) -> None:
        if (visitor := self._by_id.get(socket.visitor_id)) and visitor.socket is socket:
            visitor.socket, wait = None, 0 if socket.close_code == _PAGE_CLOSED else KEPT_FOR_S
            visitor.expiry = asyncio.get_running_loop().call_later(wait, self._forget, socket.visitor_id)

    def _forget(self, visitor_id: str) -> None:
        if visitor := self._by_id.pop(visitor_id, None):
            visitor.close()

    def begin_download(self, download_id: str) -> Path | None:
        for visitor in self._by_id.values():
            if (file := visitor.download) and file.parent.name == download_id:
                visitor.download_began = True
                return file
        return None

    def close(self) -> None:
        for visitor_id in list(self._by_id):
            self._forget(visitor_id)


class Socket(websocket.WebSocketHandler):
    def initialize(self, visitors: Visitors) -> None:
        self._visitors, self.visitor_id = visitors, self.get_query_argument("viewer", "")
        self._heartbeat = ioloop.PeriodicCallback(lambda: self.send(b""), _HEARTBEAT_S * 1000)

    def check_origin(self, origin: str) -> bool:
        """The application has checked it already, as it does for every request."""
        return True

    def get_compression_options(self) -> dict[str, int]:
        return {"compression_level": 1}

    def open(self) -> None:
        self.set_nodelay(True)
        self._heartbeat.start()
        self._link = self._visitors.arrive(self).link

    def send(self, piece: bytes) -> None:
        """A write that fails is not an error, since the browser asks for everything again when it reconnects."""
        with contextlib.suppress(websocket.WebSocketClosedError):
            self.write_message(piece, binary=True).add_done_callback(lambda done: done.cancelled() or done.exception())

    def on_message(self, message: str | bytes) -> None:
        self._link.post(json.loads(message), on_control=True)

    def on_close(self) -> None:
        self._heartbeat.stop()
        self._visitors.leave(self)


class Download(web.StaticFileHandler):
    """Serves an export, in ranges too, so that the browser can resume it."""

    def initialize(self, visitors: Visitors) -> None:
        self._visitors = visitors

    async def get(self, download_id: str, include_body: bool = True) -> None:
        if not (file := self._visitors.begin_download(download_id)):
            raise web.HTTPError(404)
        self.root, self.default_filename = str(file.parent), None
        await super().get(file.name, include_body)

    def compute_etag(self) -> str:
        """Tornado's own would read the whole file first."""
        return f'"{Path(self.root).name}"'

    def get_content_type(self) -> str:
        return "application/octet-stream"
