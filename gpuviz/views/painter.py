"""The process that draws the widgets of a job that is being recorded. It follows the job's files, as any viewer would.

Drawing is Python, so in the job's own process it would take the GIL from training. remote.py is the other end.
"""

from __future__ import annotations

import functools
import os
import queue
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ..api import Session
from ..session.run import Run
from .link import VIEWER_BUDGET, Link
from .screen import Screen

_LONGEST_SEARCH_S = 120


class Painter:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._sending = threading.Lock()
        self._links: dict[str, Link] = {}
        self._answers: queue.SimpleQueue[list[dict[str, str]]] = queue.SimpleQueue()

    def serve(self) -> None:
        parent = os.getppid()
        while os.getppid() == parent:  # the job's forked workers may keep the connection open after it dies
            if self._connection.poll(1):
                name, *arguments = self._connection.recv()
                getattr(self, name)(*arguments)

    def open(self, key: str, path: Path, own_file: Path, views: list[str]) -> None:
        session = Session(run := Run.open(path, follow=True, own_file=own_file))
        run.holders = self._ask_for_holders
        self._links[key] = Link(session, Screen(run, views), functools.partial(self._send_frame, key), VIEWER_BUDGET)
        self._links[key].start()

    def post(self, key: str, message: dict[str, Any], on_control: bool) -> None:
        if link := self._links.get(key):
            link.post(message, on_control)

    def close(self, key: str) -> None:
        self._links.pop(key).close()

    def answer(self, holders: list[dict[str, str]]) -> None:
        self._answers.put(holders)

    def _send(self, *message: Any) -> None:
        with self._sending:
            self._connection.send(message)

    def _send_frame(self, key: str, message: dict[str, Any], buffers: list[Any]) -> None:
        self._send("frame", key, message, buffers)

    def _ask_for_holders(self, addresses: list[int]) -> list[dict[str, str]]:
        self._send("holders", addresses)
        return self._answers.get(timeout=_LONGEST_SEARCH_S)


def main() -> None:
    try:
        Painter(Connection(int(sys.argv[1]))).serve()
    except (EOFError, OSError):
        os._exit(0)
