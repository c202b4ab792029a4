"""Follows a path into which anything that `gpuviz.open` reads may arrive, and not only recordings as they grow."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from gpuviz.diagnostics import boundary
from gpuviz.errors import GpuvizError
from gpuviz.paths import SUFFIX
from gpuviz.session.run import Run
from gpuviz.session.trace import Trace
from gpuviz.threads import background_thread
from gpuviz.throttle import Throttle

from .unpacking.inputs import Finder, files_under, on_disk

_SETTLED_AFTER_S = 1  # A file that was written more recently than this may be only half there.
_SHARE, _SHORTEST_S = 0.02, 1
Version = tuple[int, int, int]  # A file's inode, size and time of change.


class Contents(NamedTuple):
    """What one search of a path found."""

    traces: list[Trace]
    errors: dict[str, GpuvizError]  # For each file that could not be read.
    remarks: list[str]


NOTHING = Contents([], {}, [])


def identity(trace: Trace) -> object:
    """It is the same for a recording and for its export, which may be beside it."""
    return tuple(str(trace.header.get(name)) for name in ("time", "family", "pid", "rank"))


def completeness(trace: Trace) -> tuple[int, bool]:
    """Of two copies that are equally long, the one that is read in place may yet grow."""
    return trace.end, _is_in_place(trace)


def _is_in_place(trace: Trace) -> bool:
    return trace.name == str(trace.path)


def _is_plain(file: Path) -> bool:
    """Whether it can be read in place while it grows. An empty recording is about to get its header."""
    with contextlib.suppress(GpuvizError):
        source = on_disk(file)
        return source.kind == "gpuviz" or (not source.head and file.suffix == SUFFIX)
    return file.suffix == SUFFIX  # The run says why it cannot be read.


def _is_worth_reading(file: Path) -> bool:
    """Logs and checkpoints change all the time, and must not have the folder read again."""
    with contextlib.closing(Finder()) as finder:
        finder.search(file)
        return bool(finder.errors) or file.suffix == SUFFIX or any(source.looks_relevant for source in finder.sources)


class _Survey:
    """Sorts the files under a path into plain recordings and others. Each is looked into only when it has changed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._plain: dict[Path, int] = {}  # With the inode of each.
        self._others: dict[Path, tuple[Version, bool]] = {}

    def take(self, *, settled_only: bool) -> tuple[list[Path], dict[Path, Version]]:
        plain, others = {}, {}
        for file in files_under(self._path) if self._path.is_dir() else [self._path]:
            with contextlib.suppress(OSError):  # It has gone, or has not come yet.
                status, known = file.stat(), self._others.get(file)
                version = status.st_ino, status.st_size, status.st_mtime_ns
                is_new = not known or known[0] != version
                if self._plain.get(file) == status.st_ino or (is_new and status.st_size and _is_plain(file)):
                    plain[file] = status.st_ino
                    continue
                if is_new and status.st_size and not (settled_only and _is_fresh(status.st_mtime)):
                    known = version, _is_worth_reading(file)
                if known:
                    others[file] = known
        self._plain, self._others = plain, others
        return list(plain), {file: version for file, (version, is_relevant) in others.items() if is_relevant}


def _is_fresh(changed_at: float) -> bool:
    return abs(time.time() - changed_at) < _SETTLED_AFTER_S


class WatchedRun(Run):
    """Recordings at the top of the folder are found at each refresh, as by any run.

    All else is found by `search`, which may take minutes. So unless the caller waits for the result anyway, that runs
    on a thread of its own, and a later refresh takes up what it found.
    """

    def __init__(self, path: Path, search: Callable[[Path], Contents]) -> None:
        super().__init__(path, follow=True)
        self._search, self._survey = search, _Survey(path)
        self._searching = threading.Lock()
        self._throttle = Throttle(_SHARE, shortest=_SHORTEST_S)
        self._searched: object = None
        self._plain: list[Path] = []
        self._found = self._shown = NOTHING

    @classmethod
    def holding(cls, path: Path, search: Callable[[Path], Contents], found: Contents) -> WatchedRun:
        """A run of what has been found already. It is not followed unless `follow` is set later."""
        run = cls(path, search)
        run.follow, run._found, run._shown = False, found, found
        run._opened = {trace.path: trace for trace in found.traces if _is_in_place(trace)}
        run._arrange()
        run._show_warnings()
        return run

    def look(self, *, settled_only: bool = False) -> None:
        """Search the path again, if a file that matters has come, gone or changed."""
        with self._searching:
            with self._throttle.running():
                plain, others = self._survey.take(settled_only=settled_only)
            if (state := (others, bool(plain))) != self._searched:
                self._searched = state
                self._found = self._search(self.path) if others else NOTHING
            self._plain = plain

    def _look_in_the_background(self) -> None:
        with boundary(self._note_failure):
            self.look(settled_only=True)

    def _note_failure(self, cause: str) -> None:
        self._found = self._found._replace(remarks=[f"New files are not shown: {cause}"])

    def catch_up(self, *, urgent: bool = True) -> bool:
        if urgent and self.follow:
            self.look()
        return super().catch_up(urgent=urgent)

    def refresh(self) -> bool:
        if self.follow and self._throttle.due and not self._searching.locked():
            background_thread("search", self._look_in_the_background).start()
        return super().refresh()

    def _files(self, *, folder: bool) -> list[Path]:
        at_the_top = (file for file in super()._files(folder=folder) if file in self._opened or _is_plain(file))
        return sorted({*at_the_top, *self._plain})

    def _discover(self, *, may_wait: bool = True) -> bool:
        before, self._shown = self._shown, self._found
        for name in before.errors:
            self.unreadable.pop(name, None)
        changed = super()._discover(may_wait=may_wait)
        self._show_warnings()
        return changed or before is not self._shown

    def _show_warnings(self) -> None:
        self.unreadable.update({name: str(error) for name, error in self._shown.errors.items()})
        self.remarks = self._shown.remarks

    def _candidates(self) -> list[Trace]:
        """If every file has gone, what was shown stays."""
        kept: dict[object, Trace] = {}
        unpacked = (trace for trace in self._shown.traces if not _is_in_place(trace))
        for trace in (*self._opened.values(), *unpacked):
            if (other := kept.setdefault(identity(trace), trace)) is not trace:
                for each in (other, trace):  # Only the one that is shown has been kept up with.
                    if not each.finished:
                        each.refresh()
                kept[identity(trace)] = max(other, trace, key=completeness)
        return list(kept.values()) or [trace for trace, _ in self._arranged]
