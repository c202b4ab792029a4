"""Exports a run in a process of its own, so that no viewer and no job waits for the run's lock or for the GIL."""

from __future__ import annotations

import contextlib
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from pathlib import Path
from typing import NamedTuple, Protocol

from gpuviz.diagnostics import boundary, explain
from gpuviz.session.file.descriptors import Reader
from gpuviz.session.file.records import Extent
from gpuviz.session.run import Run
from gpuviz.session.trace import Trace
from gpuviz.threads import background_thread

_START = "import sys; sys.path[:] = sys.argv[1:]; from gpuviz.views.export_process import main; main()"
_NICENESS = 10


class Export(Protocol):
    def __call__(self, run: Run, path: Path, *, redact: bool) -> list[Path]:
        """Write a run in the format of the path's suffix, and return the files."""


class _Place(NamedTuple):
    """Where the other process finds a trace."""

    path: Path
    name: str
    inherited: tuple[int, int, int] | None  # A descriptor, an offset and a size, if the path does not lead to it.

    @classmethod
    def of(cls, trace: Trace) -> _Place:
        extent = trace.nameless_extent
        return cls(trace.path, trace.name, extent and (extent.file.fileno(), extent.offset, extent.size))


class _Order(NamedTuple):
    export: Export
    target: Path
    redact: bool
    run_path: Path
    places: list[_Place]
    unreadable: dict[str, str]
    remarks: list[str]


class ExportProcess:
    """Once `is_done`, there is a `file` or an `error`. `close` stops the export, and removes the file."""

    def __init__(self, export: Export, run: Run, name: str, *, redact: bool) -> None:
        self.file: Path | None = None
        self.error = "it was stopped"
        self._began, self._closed = time.monotonic(), False
        self._folder = tempfile.TemporaryDirectory(prefix="gpuviz-")
        self._process: subprocess.Popen[bytes] | None = None
        target = Path(self._folder.name, name)
        self._thread = background_thread("export", lambda: self._wait_for(export, run, target, redact))
        self._thread.start()

    @property
    def is_done(self) -> bool:
        return not self._thread.is_alive()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @property
    def written(self) -> int:
        """The bytes in its folder so far. How many there will be is not known."""
        total = 0
        for parent, _, files in os.walk(self._folder.name):
            with contextlib.suppress(OSError):  # The writers rename and remove files as they go.
                total += sum(Path(parent, file).stat().st_size for file in files)
        return total

    def close(self) -> None:
        self._closed = True
        if process := self._process:
            process.kill()
            process.wait()
        self._folder.cleanup()

    def _wait_for(self, export: Export, run: Run, target: Path, redact: bool) -> None:
        with boundary(lambda cause: setattr(self, "error", cause)):
            run.catch_up()
            with run.lock:
                places = [_Place.of(trace) for attempt in (*run.earlier_attempts, run.traces) for trace in attempt]
                order = _Order(export, target, redact, run.path, places, dict(run.unreadable), list(run.remarks))
                self._process = process = subprocess.Popen(
                    [sys.executable, "-c", _START, *sys.path],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    pass_fds={place.inherited[0] for place in places if place.inherited},
                    start_new_session=True,  # Interrupting a cell must not reach it.
                )
            with process:
                assert process.stdin and process.stdout
                if self._closed:
                    return process.kill()
                pickle.dump(order, process.stdin)
                process.stdin.flush()
                if answer := process.stdout.read():
                    self.file, self.error = pickle.loads(answer)
                else:
                    self.error = f"its process ended with status {process.wait()}"
        return None


def _reopened(order: _Order) -> Run:
    numbers = {place.inherited[0] for place in order.places if place.inherited}
    readers = {number: Reader(Path(f"/dev/fd/{number}"), keep_open=True) for number in numbers}
    traces = [Trace(path, name, at and Extent(readers[at[0]], *at[1:])) for path, name, at in order.places]
    run = Run.of(order.run_path, traces)
    run.unreadable, run.remarks = order.unreadable, order.remarks
    return run


def _as_one_file(files: list[Path]) -> Path:
    if len(files) == 1:
        return files[0]
    with zipfile.ZipFile(packed := files[0].with_name(f"{files[0].name}.zip"), "w") as archive:
        for file in files:
            archive.write(file, file.name)
    return packed


def _end_with_the_parent(folder: Path) -> None:
    os.read(0, 1)  # Nothing more is sent, so this returns when the pipe closes.
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def main() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # The thread that started this process has signals blocked.
    os.nice(_NICENESS)
    order: _Order = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_the_parent, args=[order.target.parent], daemon=True).start()
    answer: tuple[Path | None, str]
    try:
        answer = _as_one_file(order.export(_reopened(order), order.target, redact=order.redact)), ""
    except Exception as error:
        answer = None, explain(error)
    pickle.dump(answer, sys.stdout.buffer)
