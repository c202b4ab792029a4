"""Puts the verdict on a hang in the job's log, once, with no viewer open."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import time
from pathlib import Path

from ..analysis.findings import between_ranks
from ..analysis.ranks.hangs import DEFAULT_HANG_AFTER
from ..analysis.text import printable
from ..core import Rows
from ..errors import GpuvizError, say
from ..session.collectives import in_flight
from ..session.run import Run
from ..units import SECOND
from . import clock

_LOOKS = 5


def _claim(folder: Path, waiting_since: int) -> bool:
    """Of all the ranks that wait, one makes the next marker file. A marker newer than this wait already covers it."""
    for number in itertools.count():
        marker = folder / f".hang-{number}"
        try:
            os.close(os.open(marker, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
            return True
        except FileExistsError:
            if marker.stat().st_mtime_ns >= waiting_since:
                return False
    raise AssertionError


class HangLog:
    def __init__(self, folder: Path, own_file: Path) -> None:
        self._folder, self._own_file = folder, own_file
        self._handled = 0

    def check(self, unfinished: Rows) -> None:
        """On the controller's thread, which the analysis itself must not hold up."""
        started = unfinished["started_at"][in_flight(unfinished) & (unfinished["started_at"] > self._handled)]
        if len(started) and clock.now() - started.min() >= DEFAULT_HANG_AFTER * SECOND:
            self._handled = clock.now()
            threading.Thread(target=self._report, args=(started.min(),), name="gpuviz-verdict", daemon=True).start()

    def _report(self, waiting_since: int) -> None:
        with contextlib.suppress(OSError, GpuvizError):
            if not _claim(self._folder, waiting_since):
                return None
            run = Run.open(self._folder, follow=True, own_file=self._own_file)
            for _ in range(_LOOKS):  # our own heartbeat, or another rank's file, may be a moment behind
                run.refresh()
                found = [finding for finding in between_ranks(run) if finding.kind in ("hang", "mismatch")]
                if any(finding.kind == "hang" for finding in found):
                    return say("\ngpuviz: ".join(printable(f"{finding.kind}: {finding.message}") for finding in found))
                time.sleep(0.4)
        return None
