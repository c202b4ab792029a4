"""Prints the finding about a hang to the job's log, once for all ranks, so that no viewer needs to be open."""

from __future__ import annotations

import itertools
import os
import time
from pathlib import Path

from gpuviz.analysis.findings import between_ranks
from gpuviz.analysis.ranks.hangs import DEFAULT_HANG_AFTER
from gpuviz.capture import clock
from gpuviz.core import Rows
from gpuviz.diagnostics import boundary
from gpuviz.session.collectives import in_flight
from gpuviz.session.run import Run
from gpuviz.terminal import say
from gpuviz.threads import background_thread
from gpuviz.units import SECOND

_LOOKS = 5


def _claim(folder: Path, waiting_since: int) -> bool:
    """Elect one of the waiting ranks to report: the one that creates the next marker file.

    A marker that is newer than this wait means that another rank has already been elected.
    """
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
        """Look for a call that has waited too long. A new thread analyses it, so the controller can go on."""
        started = unfinished["started_at"][in_flight(unfinished) & (unfinished["started_at"] > self._handled)]
        if len(started) and clock.now() - started.min() >= DEFAULT_HANG_AFTER * SECOND:
            self._handled = clock.now()
            background_thread("hang-log", lambda: self._report(started.min())).start()

    def _report(self, waiting_since: int) -> None:
        with boundary("a collective has waited for long, but the cause could not be analysed"):
            if not _claim(self._folder, waiting_since):
                return
            run = Run.open(self._folder, follow=True, own_file=self._own_file)
            for _ in range(_LOOKS):  # Our own heartbeat, or another rank's file, may be a moment behind.
                run.refresh()
                found = [finding for finding in between_ranks(run) if finding.kind in ("hang", "mismatch")]
                if any(finding.kind == "hang" for finding in found):
                    for finding in found:
                        say(f"{finding.kind}: {finding.message}")
                    return
                time.sleep(0.4)
        return
