"""The process that uploads one spool folder. spool.py starts it.

It is a process of its own, so that it goes on while the job holds the GIL, and after the job is killed.
"""

from __future__ import annotations

import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

from gpuviz.diagnostics import boundary
from gpuviz.formats.object_store import Store
from gpuviz.paths import SUFFIX
from gpuviz.recording import places
from gpuviz.session.status import is_running

from .spool import Spool, UploadState
from .uploader import Upload

EVERY_S, _LOOK_S = 2, 0.1
GIVES_UP_AFTER_S = 600  # Counted from the job's end.

_REMOVE_AFTER = 'while [ -e "/proc/$1/exe" ]; do sleep 1; done; cd "$2" && shift 2 && rm -f -- "$@" && rmdir -- "$PWD"'


class Uploader:
    def __init__(self, spool: Spool, url: str, job: int) -> None:
        self._spool, self._url, self._job = spool, url, job
        self._store: Store | None = None
        self._uploads: dict[Path, Upload] = {}

    def _is_over(self) -> bool:
        return self._spool.is_closed or not is_running(self._job)

    def _send(self, *, is_last: bool) -> None:
        store = self._store = self._store or Store(self._url)
        for file in sorted(self._spool.folder.glob(f"*{SUFFIX}")):
            if file not in self._uploads:
                self._uploads[file] = Upload(store, file)
            self._uploads[file].send_new_bytes()
        self._spool.state = UploadState(is_sent=is_last)
        for upload in self._uploads.values():
            upload.tidy()

    def _tried(self, work: Callable[[], None]) -> bool:
        causes: list[str] = []
        with boundary(causes.append):
            work()
        if causes:
            self._spool.state = self._spool.state._replace(error=causes[0])
        return not causes

    def _keeps_trying(self, work: Callable[[], None]) -> bool:
        deadline = time.monotonic() + GIVES_UP_AFTER_S
        while not self._tried(work):
            if time.monotonic() > deadline or not self._spool.folder.is_dir():
                return False
            time.sleep(EVERY_S)
        return True

    def run(self) -> None:
        while not self._is_over():
            due = time.monotonic() + EVERY_S
            self._tried(lambda: self._send(is_last=False))
            while time.monotonic() < due and not self._is_over():
                time.sleep(_LOOK_S)
        if not self._keeps_trying(lambda: self._send(is_last=True)):
            return
        for upload in self._uploads.values():
            self._keeps_trying(upload.finish)
        # The job's own session may still read the spool. A shell takes less memory to wait for that than Python does.
        files = [self._spool.folder, *places.own_files(self._spool.folder)]
        os.execv("/bin/sh", ["sh", "-c", _REMOVE_AFTER, "sh", str(self._job), *map(str, files)])


def main() -> None:
    # A scheduler sends SIGTERM to every process of the job, whose end must still be uploaded.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    folder, url, job = sys.argv[1:4]
    Uploader(Spool(Path(folder)), url, int(job)).run()
