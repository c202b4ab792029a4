"""Puts a recording's file back if it is deleted, as happens when a script clears its output folder at the start.

The open file still takes writes, so nothing is lost. But a folder is never created while the job runs, since the job's
own `mkdir` could then fail. The file goes back once its folder exists again, or else when the recording ends.
"""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from gpuviz.session.file.header import Header
from gpuviz.session.file.writer import Writer
from gpuviz.terminal import say

_GRACE_S = 2  # The job may still be in the middle of removing the folder.


def writer_with_no_name(header: Header, max_disk: int) -> Writer:
    """A writer for a recording whose folder was deleted before it began."""
    with tempfile.TemporaryDirectory(prefix="gpuviz-") as folder:
        return Writer(Path(folder, "recording"), header, max_disk=max_disk)


class Keeper:
    def __init__(self, file: Path, writer: Writer, stop_other_writers: Callable[[], None]) -> None:
        self._file, self._writer, self._stop_other_writers = file, writer, stop_other_writers
        self._missing_since: float | None = None
        self.has_told = False

    def check(self, *, final: bool = False) -> None:
        if self._writer.file.is_at_path:
            return
        if os.fstat(self._writer.file.fileno()).st_nlink:  # It was only moved, so follow it.
            self._writer.path = self._writer.file.path = Path(f"/proc/self/fd/{self._writer.file.fileno()}").resolve()
            return
        if self._file.exists():
            self._tell("was replaced by another file, so this recording is lost")
            return
        self._missing_since = self._missing_since or time.monotonic()
        if final or (self._file.parent.is_dir() and time.monotonic() - self._missing_since > _GRACE_S):
            self._tell("was deleted, and has been written again")
            self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._stop_other_writers()
            self._writer.copy_to(self._file)
            self._missing_since = None
        else:
            self._tell("was deleted; it will be written again when its folder exists, or when the recording ends")

    def _tell(self, what: str) -> None:
        if not self.has_told:
            say(f"{self._file} {what}")
        self.has_told = True
