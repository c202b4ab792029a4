"""The process that makes the frames for a recorded job's widgets. It follows the job's files, as any viewer would.

In the job's own process, that work would take the GIL from training. render_client.py is the other end.
"""

from __future__ import annotations

import functools
import os
import queue
import signal
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from gpuviz.session.run import Holder, Run
from gpuviz.views.export_process import Export
from gpuviz.views.screen import Screen
from gpuviz.views.state.viewer import Viewer

from .link import VIEWER_BUDGET, Link

_LONGEST_SEARCH_S = 120


class RenderServer:
    """Each message from the job names one of these methods. It is also the `LiveJob` of the runs that it opens."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._sending = threading.Lock()
        self._links: dict[str, Link] = {}
        self._viewers: dict[str, Viewer] = {}
        self._answers: queue.SimpleQueue[list[Holder]] = queue.SimpleQueue()

    def serve(self) -> None:
        parent = os.getppid()
        while os.getppid() == parent:  # The job's forked workers may keep the connection open after it dies.
            if self._connection.poll(1):
                name, *arguments = self._connection.recv()
                getattr(self, name)(*arguments)

    def open(self, key: str, path: Path, own_file: Path, views: list[str], export: Export, beside: str | None) -> None:
        """`beside` is the key of a widget whose cursor this one shares."""
        viewer = self._viewers.get(beside or "")
        run = viewer.run if viewer else Run.open(path, follow=True, own_file=own_file)
        run.job, screen = self, Screen(run, views, export, viewer)
        self._viewers[key] = screen.viewer
        self._links[key] = Link(run, screen, functools.partial(self._send_frame, key), VIEWER_BUDGET)
        self._links[key].start()

    def post(self, key: str, message: dict[str, Any], on_control: bool) -> None:
        if link := self._links.get(key):
            link.post(message, on_control)

    def close(self, key: str) -> None:
        self._links.pop(key).close()
        del self._viewers[key]

    def answer(self, holders: list[Holder]) -> None:
        self._answers.put(holders)

    def _send(self, *message: Any) -> None:
        with self._sending:
            self._connection.send(message)

    def _send_frame(self, key: str, message: dict[str, Any], buffers: list[Any]) -> None:
        self._send("frame", key, message, buffers)

    def flush(self, *, urgent: bool) -> None:
        """The job writes to its file often enough for a widget, so it is not asked to."""

    def holders(self, addresses: list[int]) -> list[Holder]:
        self._send("holders", addresses)
        return self._answers.get(timeout=_LONGEST_SEARCH_S)

    def watch_variables(self, viewer: int, is_open: bool) -> None:
        self._send("watch_variables", viewer, is_open)


def main() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # The thread that started this process may have had signals blocked.
    try:
        RenderServer(Connection(int(sys.argv[1]))).serve()
    except (EOFError, OSError):
        os._exit(0)
