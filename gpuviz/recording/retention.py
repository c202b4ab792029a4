"""Manages recordings that were given no path. Each is removed at exit, unless it shows that something went wrong."""

from __future__ import annotations

import contextlib
import os
import re
import time
from pathlib import Path

from gpuviz.analysis.findings import between_ranks
from gpuviz.errors import GpuvizError
from gpuviz.paths import SUFFIX, recordings_folder
from gpuviz.session.run import Run
from gpuviz.terminal import say
from gpuviz.units import GIB

MOST_KEPT, KEPT_FOR_S = 20, 7 * 24 * 3600  # A kept recording is removed only when it is past both limits.
MOST_BYTES = 10 * GIB  # Past this, the oldest go whatever their age.
_IN_USE_FOR_S = 120  # A recording that was written this recently may still be running, so it is never removed.
_NAME = re.compile(r"\d{8}-\d{6}-[0-9a-f]{6}")
_ours: list[Path] = []
os.register_at_fork(after_in_child=_ours.clear)


def new_folder() -> Path:
    """Old recordings are pruned now, since a job that its scheduler kills never gets to do that at exit."""
    prune()
    return recordings_folder() / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"


def tell_of_no_path(folder: Path) -> None:
    say(f"recording to {folder}, which is kept only if the job fails; -o PATH keeps it always")


def clean_up_at_exit(folder: Path) -> None:
    _ours.append(folder)


def _last_written(folder: Path) -> float:
    with contextlib.suppress(OSError):
        return max((file.stat().st_mtime for file in folder.glob(f"*{SUFFIX}")), default=0)
    return 0


def folders() -> list[Path]:
    """The folder of each recording that was given no path, newest first."""
    found = {file.parent for file in recordings_folder().glob(f"*/*{SUFFIX}")}
    return sorted(found, key=_last_written, reverse=True)


def incident(run: Run) -> str | None:
    """What went wrong in this run, if anything did."""
    others = [*run.earlier_attempts, *(job.traces for job in run.other_jobs)]
    traces = [*run.traces, *(trace for other in others for trace in other)]
    if any(trace.notes.ooms for trace in traces):
        return "out of memory"
    if hung := {"hang", "mismatch"} & {finding.kind for finding in between_ranks(run)}:
        return min(hung)
    if any(trace.header["descendant"] and trace.notes.info.get("succeeded") is False for trace in traces):
        return "a worker failed"
    return "cut short" if any(not trace.finished for trace in traces) else None


def _remove(folder: Path) -> None:
    """Remove only our own files, since the user may have exported something into the folder."""
    for file in (*folder.glob(f"*-[0-9]*{SUFFIX}"), *folder.glob(".hang-*"), *folder.glob(".upload-*")):
        file.unlink(missing_ok=True)
    folder.rmdir()


def clean_up(*, failed: bool) -> None:
    """Call this at exit, once every recording has ended. `failed` says whether the process is ending with an error."""
    while _ours:
        folder = _ours.pop()
        with contextlib.suppress(OSError, GpuvizError):
            if cause := incident(Run.open(folder)) or ("the process failed" if failed else None):
                say(f"kept {folder} ({cause}); see it with `gpuviz report last`")
            else:
                _remove(folder)


def prune() -> None:
    kept_bytes = 0
    for position, folder in enumerate(each for each in folders() if _NAME.fullmatch(each.name)):
        with contextlib.suppress(OSError):
            age = time.time() - _last_written(folder)
            kept_bytes += sum(file.stat().st_size for file in folder.glob(f"*{SUFFIX}"))
            too_many, too_large = position >= MOST_KEPT and age > KEPT_FOR_S, position and kept_bytes > MOST_BYTES
            if too_many or (too_large and age > _IN_USE_FOR_S):
                _remove(folder)
