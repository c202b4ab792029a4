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

from gpuviz.diagnostics import boundary, optional
from gpuviz.formats.object_store import Store
from gpuviz.formats.stored_parts import LARGEST_PART
from gpuviz.paths import SUFFIX
from gpuviz.recording import places
from gpuviz.session.status import is_running

from .activity import Activity
from .schedule import IDLE_EVERY_S, Schedule
from .spool import Spool, UploadState
from .uploader import Upload

_LOOK_S, _SCAN_S, _FIRST_RETRY_S = 0.1, 1, 2
GIVES_UP_AFTER_S = 600  # Counted from the job's end.
_DELETE_AGAIN_AFTER_S = 600
_OUTLIVED_JOB_S, _JOB_GOES_ON_S = 5, 60

_REMOVE_AFTER = 'while [ -e "/proc/$1/exe" ]; do sleep 1; done; cd "$2" && shift 2 && rm -f -- "$@" && rmdir -- "$PWD"'


class Uploader:
    def __init__(self, spool: Spool, url: str, job: int) -> None:
        self._spool, self._url, self._job = spool, url, job
        self._store: Store | None = None
        self._uploads: dict[Path, Upload] = {}
        self._activities: dict[Path, Activity] = {}
        self._may_delete_at = 0.0

    def _is_over(self) -> bool:
        return self._spool.is_closed or not is_running(self._job)

    def _files(self) -> list[Path]:
        return sorted(self._spool.folder.glob(f"*{SUFFIX}"))

    def _has_new_work(self) -> bool:
        self._activities = {file: self._activities.get(file) or Activity(file) for file in self._files()}
        return any([activity.has_new_work() for activity in self._activities.values()])  # noqa: C419

    def _send(self, *, is_last: bool) -> None:
        store = self._store = self._store or Store(self._url)
        for file in self._files():
            if file not in self._uploads:
                self._uploads[file] = Upload(store, file, self._spool.show_progress)
            self._uploads[file].send_new_bytes()
        self._spool.state = UploadState(is_sent=is_last)

    def _delete_outdated(self) -> None:
        """Outdated parts only take space, so a failure here is no outage, and is not worth many requests."""
        if (now := time.monotonic()) >= self._may_delete_at:
            self._may_delete_at = now + _DELETE_AGAIN_AFTER_S
            with optional("deleting outdated parts"):
                for upload in self._uploads.values():
                    upload.delete_outdated()
                self._may_delete_at = now

    def _tried(self, work: Callable[[], None]) -> bool:
        causes: list[str] = []
        with boundary(causes.append):
            work()
        if causes:
            self._spool.state = self._spool.state._replace(error=causes[0])
        return not causes

    def _keeps_trying(self, work: Callable[[], None]) -> bool:
        deadline, pause = time.monotonic() + GIVES_UP_AFTER_S, _FIRST_RETRY_S
        while not self._tried(work):
            if time.monotonic() > deadline or not self._spool.folder.is_dir():
                return False
            time.sleep(pause)
            pause = min(2 * pause, IDLE_EVERY_S)
        return True

    def _follow_the_job(self) -> None:
        schedule = Schedule()
        while not self._is_over():
            if self._has_new_work():
                schedule.note_work()
            if schedule.is_due(now := time.monotonic()):
                has_sent = self._tried(lambda: self._send(is_last=False))
                schedule.note_attempt(now, succeeded=has_sent)
                if has_sent:
                    self._delete_outdated()
            self._spool.show_progress()
            self._wait(_SCAN_S, unless=self._is_over)

    def _wait(self, seconds: float, *, unless: Callable[[], bool]) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not unless():
            time.sleep(_LOOK_S)

    def _wait_out_a_teardown(self) -> None:
        """A container's processes end with the job. A multipart upload that is cut off is billed, and is not listed."""
        self._wait(_JOB_GOES_ON_S, unless=lambda: not is_running(self._job))
        time.sleep(_OUTLIVED_JOB_S)

    def run(self) -> None:
        self._follow_the_job()
        if not self._spool.is_closed:
            for file in self._files():
                (self._activities.get(file) or Activity(file)).note_a_kill()
        if not self._keeps_trying(lambda: self._send(is_last=True)):
            return
        if any(upload.sent > LARGEST_PART for upload in self._uploads.values()):
            self._wait_out_a_teardown()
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
