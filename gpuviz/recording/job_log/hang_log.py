"""Prints the finding about a hang to the job's log, once for all ranks, so that no viewer needs to be open."""

from __future__ import annotations

import itertools
import os
import time
from pathlib import Path

from gpuviz.analysis.finding import Finding
from gpuviz.analysis.findings import between_ranks
from gpuviz.analysis.ranks.hangs.findings import DEFAULT_HANG_AFTER
from gpuviz.capture import clock
from gpuviz.diagnostics import boundary, optional
from gpuviz.session.file.collectives import NONE, Calls, in_flight
from gpuviz.session.file.descriptors import Descriptor
from gpuviz.session.run import SILENT_AFTER, Run
from gpuviz.terminal import say
from gpuviz.threads import background_thread
from gpuviz.units import SECOND

_LOOKS = 5
_LOOK_AGAIN_S = 3  # While some rank's file may be behind.
_FIRST_PUSH, _LAST_PUSH = 2 * SECOND, 64 * SECOND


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


def _push(file: Path) -> None:
    """NFS can hold writes back for half a minute, but sends them when a descriptor for writing is closed."""
    with optional("sending the recording to a shared filesystem"):
        Descriptor(file, os.O_WRONLY | os.O_APPEND).close()


def _look(run: Run) -> list[Finding]:
    """The hangs and mismatches, if there is a hang."""
    for _ in range(_LOOKS):  # Our own heartbeat, or another rank's file, may be a moment behind.
        run.refresh()
        found = [finding for finding in between_ranks(run) if finding.kind in ("hang", "mismatch")]
        if any(finding.kind == "hang" for finding in found):
            return found
        time.sleep(0.4)
    return []


class HangLog:
    def __init__(self, folder: Path, own_file: Path) -> None:
        self._folder, self._own_file = folder, own_file
        self._handled = self._last_call = 0
        self._unfinished, self._push_after = NONE, _LAST_PUSH + 1

    def check(self, unfinished: Calls) -> None:
        """Look for a call that has waited too long. A new thread analyses it, so the controller can go on.

        `unfinished` is a new array whenever a call has been made or has ended.
        """
        if unfinished is not self._unfinished:
            self._unfinished, self._last_call, self._push_after = unfinished, clock.now(), _FIRST_PUSH
        elif self._push_after <= min(clock.now() - self._last_call, _LAST_PUSH):
            # Whether this rank waits or is waited for, the one that reports will need its file.
            self._push_after = self._push_after * 3 // 2
            background_thread("push", lambda: _push(self._own_file)).start()
        started = unfinished["started_at"][in_flight(unfinished) & (unfinished["started_at"] > self._handled)]
        if len(started) and clock.now() - started.min() >= DEFAULT_HANG_AFTER * SECOND:
            self._handled = clock.now()
            background_thread("hang-log", lambda: self._report(started.min())).start()

    def _report(self, waiting_since: int) -> None:
        with boundary("a collective has been waiting a long time, but the cause could not be analysed"):
            if not _claim(self._folder, waiting_since):
                return
            run = Run.open(self._folder, follow=True, own_file=self._own_file)
            told, deadline = set(), clock.now() + SILENT_AFTER
            while found := _look(run):
                for finding in found:
                    if (verdict := (finding.kind, finding.cause, *finding.ranks)) not in told:
                        told.add(verdict)
                        say(f"{finding.kind}: {finding.message}")
                if clock.now() > deadline or all(finding.cause != "silent" for finding in found):
                    return
                time.sleep(_LOOK_AGAIN_S)
        return
