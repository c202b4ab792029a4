"""The local folder that a job records to when its path is a URL, and through which it talks to its upload process."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from gpuviz.terminal import say

LONGEST_WAIT_AT_THE_END_S = 5
_SILENT_AFTER_S = 15
_START = "import sys; sys.path[:] = sys.argv[4:]; from gpuviz.recording.upload.process import main; main()"


class UploadState(NamedTuple):
    is_sent: bool = False  # Whether the recording has ended, and all of it is in the store.
    error: str | None = None  # Why the last attempt failed, if it did.


class Spool:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._state, self._closed = folder / ".upload-state", folder / ".upload-closed"
        self._told, self._began = False, time.time()

    @property
    def state(self) -> UploadState:
        with contextlib.suppress(OSError, ValueError):
            return UploadState(*json.loads(self._state.read_bytes()))
        return UploadState()

    @state.setter
    def state(self, state: UploadState) -> None:
        with contextlib.suppress(OSError):
            (new := self._state.with_suffix(".new")).write_text(json.dumps(state))
            new.replace(self._state)

    def show_progress(self) -> None:
        """Tell the job that no request hangs."""
        with contextlib.suppress(OSError):
            self._state.touch()

    @property
    def is_closed(self) -> bool:
        return self._closed.exists()

    def start_uploading(self, url: str) -> None:
        """A shell starts the process and exits, so that the job has no child that it does not know of."""
        command = [sys.executable, "-c", _START, str(self.folder), url, str(os.getpid()), *sys.path]
        subprocess.run(["/bin/sh", "-c", '"$@" </dev/null >/dev/null 2>&1 &', "sh", *command], start_new_session=True)

    def _trouble(self) -> str | None:
        """A request to a server that hangs may not fail for minutes, so silence counts too."""
        heard_at = self._state.stat().st_mtime if self._state.exists() else self._began
        return self.state.error or ("the store does not answer" if time.time() - heard_at > _SILENT_AFTER_S else None)

    def tell_of_an_outage(self) -> None:
        if not self._told and (error := self._trouble()):
            self._told = True
            say(f"cannot upload for now ({error}); the recording waits in {self.folder}, and the upload is retried")

    def close(self) -> None:
        """Wait briefly for the last bytes, since a container's processes are all killed when the job exits."""
        self._closed.touch()
        deadline = time.monotonic() + LONGEST_WAIT_AT_THE_END_S
        while not (self.state.is_sent or self._trouble()) and time.monotonic() < deadline:
            time.sleep(0.05)
        if not self.state.is_sent:
            say(f"the upload is not complete ({self._trouble() or 'it is slow'}); until then, {self.folder} has it all")
