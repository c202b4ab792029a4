"""The job's end of the render process, which only passes messages on. One process serves all widgets."""

from __future__ import annotations

import atexit
import contextlib
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from gpuviz.diagnostics import boundary
from gpuviz.recording import variable_notes
from gpuviz.session.run import Run
from gpuviz.threads import background_thread
from gpuviz.views.export_process import Export

from .link import Send

_START = "import sys; sys.path[:] = sys.argv[2:]; from gpuviz.views.sync.render_process import main; main()"


class _Process:
    def __init__(self) -> None:
        self.links: dict[str, RemoteLink] = {}
        self._sending = threading.Lock()
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Interrupting the kernel must not reach it.
            )
            self._connection = Connection(os.dup(ours.fileno()))
        self._thread = background_thread("frames", self._run)
        self._thread.start()

    def tell(self, *message: Any) -> None:
        with self._sending, contextlib.suppress(OSError):  # If the process has died, our thread is about to notice.
            self._connection.send(message)

    def end(self) -> None:
        self._process.kill()
        if threading.current_thread() is not self._thread:
            self._thread.join(2)

    def _run(self) -> None:
        global _process
        with boundary("the widget's render process was stopped"), contextlib.suppress(EOFError, OSError):
            while True:
                kind, *arguments = self._connection.recv()
                if kind == "holders":
                    job = next((link.run.job for link in list(self.links.values()) if link.run.job), None)
                    self.tell("answer", job.holders(*arguments) if job else [])
                elif kind == "watch_variables":
                    variable_notes.watch(*arguments)
                elif link := self.links.get(arguments[0]):
                    link.send(*arguments[1:])
        self._process.kill()
        self._process.wait()
        with _lock, self._sending:
            self._connection.close()
            _process = None if _process is self else _process
        for link in list(self.links.values()):
            link.on_loss()


_process: _Process | None = None
_lock = threading.Lock()


@atexit.register
def _stop_sending() -> None:
    """The kernel's sockets are about to close."""
    if process := _process:
        process.links.clear()
        process.end()


def _forget_parents_process() -> None:
    global _process, _lock
    _process, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_parents_process)


class RemoteLink:
    """Takes the place of a `Link` that runs in the render process. `on_loss` is called if that process dies."""

    def __init__(
        self, key: str, run: Run, views: list[str], export: Export, send: Send, on_loss: Callable[[], None]
    ) -> None:
        global _process
        self.run, self.send, self.on_loss = run, send, on_loss
        self._key, self._views, self._export = key, views, export
        with _lock:
            self._process = _process = _process or _Process()
            _process.links[key] = self

    def start(self, beside: str | None) -> None:
        self._process.tell("open", self._key, self.run.path, self.run.own_file, self._views, self._export, beside)

    def post(self, message: dict[str, Any], on_control: bool) -> None:
        self._process.tell("post", self._key, message, on_control)

    def close(self) -> None:
        global _process
        with _lock:
            self._process.links.pop(self._key, None)
            last = not self._process.links
            _process = None if last and _process is self._process else _process
        self._process.end() if last else self._process.tell("close", self._key)
