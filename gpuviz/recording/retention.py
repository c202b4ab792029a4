"""Manages recordings that were given no path. Each is removed at exit, unless it shows a problem."""

from __future__ import annotations

import contextlib
import os
import shlex
import socket
import time
from pathlib import Path

from gpuviz.analysis.findings import findings
from gpuviz.capture.collectives.world import World
from gpuviz.diagnostics import optional
from gpuviz.environment import ranks_on_this_host
from gpuviz.paths import SUFFIX, note_removal, recordings_folder
from gpuviz.session.run import Run
from gpuviz.session.status import is_running
from gpuviz.session.trace import Trace
from gpuviz.terminal import say
from gpuviz.units import GIB

from . import places
from .time_limit import OutOfTime, time_limit
from .upload.spool import Spool

MOST_KEPT, KEPT_FOR_S = 20, 7 * 24 * 3600  # A kept recording is removed only when it is past both limits.
MOST_BYTES = 10 * GIB  # Past this, the oldest go whatever their age.
LONGEST_S = 1.5  # For judging all of a process's recordings at its exit.
CUT_SHORT = "cut short"
_UNJUDGED = "there was no time to look for problems"
_ours: list[Path] = []
os.register_at_fork(after_in_child=_ours.clear)


def new_folder(world: World | None = None) -> Path:
    """All the ranks of a `world` get the same folder.

    Old recordings are pruned now, since a job that its scheduler kills never gets to do that at exit.
    """
    shared = places.shared_by_ranks(world) if world and world.size > 1 else None
    if not shared or places.ranks_in(shared) == 1:
        prune()
    return shared or places.new()


def tell_of_no_path() -> None:
    say("this recording has no path, so it is kept only if it shows a problem; -o PATH keeps it always")


def clean_up_at_exit(folder: Path) -> None:
    _ours.append(folder)


def keep(folder: Path) -> None:
    """Spare a recording with no path at exit, whichever rank is the last. Call this before telling the user of it."""
    with contextlib.suppress(OSError):
        (folder / places.KEEP).touch(0o600)


def folders() -> list[Path]:
    """The folder of each recording that was given no path, newest first."""
    found = {file.parent for file in recordings_folder().glob(f"*/*{SUFFIX}")}
    return sorted(found, key=places.last_written, reverse=True)


def incident(run: Run) -> str | None:
    """What went wrong in this run, if anything did."""
    others = [*run.earlier_attempts, *(each for job in run.other_jobs for each in (job.traces, *job.earlier_attempts))]
    traces = [*run.traces, *(trace for other in others for trace in other)]
    if any(trace.notes.ooms for trace in traces):
        return "out of memory"
    jobs = [run, *(Run.of(run.path, other) for other in others)]
    problems = [finding.kind for job in jobs for finding in findings(job) if finding.is_problem]
    if hung := {"hang", "mismatch"}.intersection(problems):
        return min(hung)
    if any(trace.header["descendant"] and trace.notes.info.get("succeeded") is False for trace in traces):
        return "a worker failed"
    if any(not trace.finished or trace.failure for trace in traces):
        return CUT_SHORT
    return problems[0] if problems else None


def _is_running(trace: Trace) -> bool:
    header = trace.header
    return not trace.finished and header["host"] == socket.gethostname() and is_running(header["pid"] or 0)


def _reason_to_keep(folder: Path) -> str | None:
    """Why the recording is kept. An empty string keeps it without a message."""
    if not (traces := [Trace(file) for file in places.own_recordings(folder)]):
        return None
    if (reason := incident(Run.of(folder, traces))) == CUT_SHORT and any(map(_is_running, traces)):
        return "some of its processes are still running"
    everyone = ranks_on_this_host() or max(trace.world_size for trace in traces)
    return reason or ("" if 0 < places.ranks_in(folder) < everyone else None)  # A rank may be yet to start.


def _judge(folder: Path, deadline: float) -> str | None:
    try:
        with optional("looking for problems in a recording"), time_limit(deadline - time.monotonic()):
            return _reason_to_keep(folder)
    except OutOfTime:
        return _UNJUDGED
    return "it could not be searched for problems"


def clean_up(*, failed: bool) -> None:
    """Call this at exit, once every recording has ended. `failed` says whether the process is ending with an error."""
    deadline, unjudged = time.monotonic() + LONGEST_S, 0
    while _ours:
        folder = _ours.pop()
        if failed:
            keep(folder)  # First, since another rank may be about to decide.
        if not places.leave(folder) or (not failed and (folder / places.KEEP).exists()):
            reason: str | None = ""
        else:
            reason = _judge(folder, deadline)
        if failed and reason in (None, "", _UNJUDGED):
            reason = "the process failed"
        if reason is None:
            places.remove(folder)
            note_removal(folder)
        elif reason and folder.is_dir():
            keep(folder)
            unjudged += reason == _UNJUDGED
            if reason != _UNJUDGED or unjudged == 1:
                say(f"kept this recording ({reason}); see it with: gpuviz report {shlex.quote(str(folder))}")
    if unjudged > 1:
        say(f"kept {unjudged - 1} more for lack of time; `gpuviz list` shows them")


def prune() -> None:
    """A spool is left alone until all of it has been sent, since it is the only copy."""
    position = kept_bytes = 0
    for folder in filter(places.is_ours, folders()):
        with contextlib.suppress(OSError):
            if places.is_spool(folder) and not Spool(folder).state.is_sent:
                continue
            if not (files := [file.stat() for file in places.own_recordings(folder)]):
                continue
            age = time.time() - max(file.st_mtime for file in files)
            kept_bytes += sum(file.st_size for file in files)
            too_many, too_large = position >= MOST_KEPT and age > KEPT_FOR_S, position and kept_bytes > MOST_BYTES
            position += 1
            if too_many or (too_large and age > places.IN_USE_FOR_S):
                places.remove(folder)
