"""A run: the traces of one job, from a single file or from the latest job in a folder."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

from gpuviz.errors import GpuvizError
from gpuviz.paths import SUFFIX
from gpuviz.units import SECOND

from .cache import Cache
from .jobs import Job, jobs, rendezvous
from .tables.versions import RunVersions
from .trace import Trace

MAX_RANKS = 16_384
MOST_MARKS_IN_A_JOB = 100_000
SILENT_AFTER = 60 * SECOND  # Heartbeats come every second, but clocks differ and shared filesystems lag.


class Holder(NamedTuple):
    """Something in the job that keeps a block alive, such as a variable."""

    kind: str
    name: str


class LiveJob(Protocol):
    """The process that is writing `Run.own_file`, for a reader that can reach it."""

    def flush(self, *, urgent: bool) -> None:
        """Write out what has happened so far. `urgent` also takes the samples that are otherwise taken now and then."""

    def holders(self, addresses: list[int]) -> list[Holder]:
        """Search the job's objects for what keeps the blocks at these addresses alive."""

    def watch_variables(self, viewer: int, is_open: bool) -> None:
        """While any viewer has them open, the job notes its variables between cells. This returns at once."""


def _is_being_created(file: Path) -> bool:
    with contextlib.suppress(OSError):
        status = file.stat()
        return not status.st_size and time.time_ns() - status.st_mtime_ns < SILENT_AFTER
    return True


class Run:
    """What every analysis and view reads. Hold `lock` while using it, since a widget's thread may be reading too."""

    def __init__(self, path: Path, *, follow: bool = False, own_file: Path | None = None) -> None:
        self.path = path
        self.url: str | None = None  # Set if `path` is only a local copy of what is in an object store.
        self.outage: str | None = None  # Why that copy cannot be updated at the moment.
        self.follow = follow
        self.versions = RunVersions()
        self.generation = 0  # Rises when another job, or another attempt, takes the place of the one in `traces`.
        self.lock = threading.RLock()
        self.traces: list[Trace] = []
        self.earlier_attempts: list[list[Trace]] = []
        self.other_jobs: list[Job] = []  # Unrelated jobs that recorded into the same folder.
        self.own_file = own_file  # The file of the process that started this recording, if the reader knows it.
        self.job: LiveJob | None = None  # Set while `own_file` is being recorded.
        self.remarks: list[str] = []  # About files that are doubtful, or were passed over for better ones.
        self.unreadable: dict[str, str] = {}  # The error for each file that could not be read.
        self.cache = Cache(self.versions)
        self._opened: dict[Path, Trace] = {}
        self._arranged: list[tuple[Trace, tuple[int | None, str | None]]] = []  # With their ranks and rendezvous.
        _runs.add(self)

    @classmethod
    def open(cls, path: Path, *, follow: bool = False, own_file: Path | None = None) -> Run:
        run = cls(path, follow=follow, own_file=own_file)
        run._discover(may_wait=False)
        return run

    @classmethod
    def recording_to(cls, path: Path, own_file: Path) -> Run:
        """Follow this process's own recording. Other files in its folder are not read until something is asked."""
        run = cls(path, follow=True, own_file=own_file)
        run._opened[own_file] = Trace(own_file, most_marks=MOST_MARKS_IN_A_JOB)
        run._arrange()
        return run

    @classmethod
    def of(cls, path: Path, traces: list[Trace]) -> Run:
        run = cls(path)
        run._opened = {trace.path: trace for trace in traces}
        run._arrange()
        return run

    @property
    def location(self) -> Path | str:
        """Where the user knows the recording to be."""
        return self.url or self.path

    @property
    def missing(self) -> list[str]:
        """A sentence for each file that could not be read, and for each span that is lost."""
        self._check_for_damage()
        return self._known_missing()

    @property
    def warnings(self) -> list[str]:
        self._check_for_damage()
        return self.known_warnings

    @property
    def known_warnings(self) -> list[str]:
        """The warnings, less any about damage in those parts of a large file that have not been read."""
        thinned = [(trace.name, trace.notes.removed("marks")) for trace in self.traces]
        marks = [f"{name}: {count:,} marks were left out, to bound its size" for name, count in thinned if count]
        return [*self._known_missing(), *self.remarks, *marks, *filter(None, [self.outage])]

    def _known_missing(self) -> list[str]:
        left_out = [f"{error}; it is left out" for error in self.unreadable.values()]
        return left_out + [
            f"{trace.name}: {loss.message}" for trace in self.traces for loss in trace.damage.known_losses
        ]

    def _check_for_damage(self) -> None:
        for trace in self.traces:
            trace.damage.check_all()

    @property
    def rank_count(self) -> int:
        """A process that has no rank while others have, such as their launcher, is not counted."""
        return sum(trace.own_rank is not None for trace in self.traces) or len(self.traces)

    @property
    def live(self) -> bool:
        return self.follow and not (self.traces and all(trace.finished for trace in self.traces))

    @property
    def can_change(self) -> bool:
        """Whether a viewer must keep looking. After a job has ended, another may be recorded to the same path."""
        return self.live or (self.follow and self.own_file is None)

    @property
    def waiting(self) -> bool:
        """Whether some rank has been in a collective, and done nothing else, for a while."""
        return any(
            trace.end - trace.last_event > 2 * SECOND and trace.collectives.any_in_flight for trace in self.traces
        )

    @property
    def start(self) -> int:
        return min((trace.start for trace in self.traces), default=0)

    @property
    def end(self) -> int:
        return max((trace.end for trace in self.traces), default=0)

    def follow_if_growing(self) -> None:
        """Start following a folder of recordings, or a file that was written recently and has not finished."""
        recent, files = time.time_ns() - SILENT_AFTER, [t for t in self.traces if t.name == str(t.path)]
        growing = any(not trace.finished and trace.end > recent and trace.path.exists() for trace in files)
        self.follow = growing or (files == self.traces and all(trace.path.parent == self.path for trace in files))

    def refresh(self) -> bool:
        """If following, read what is new. Returns whether there was anything."""
        if not self.follow:
            return False
        with self.lock:
            grew = [trace.refresh() for trace in self._growing()]
            if any(grew):
                self.versions.update([trace.versions for trace in self.traces])
            return self._discover() or any(grew)

    def _growing(self) -> list[Trace]:
        """The files that may have grown. Those with no rank yet may turn out to be ranks of the job that is shown."""
        elsewhere = [trace for job in self.other_jobs for trace in job.traces]
        undecided = [t for t in elsewhere if not t.finished and (t.own_rank is None or not rendezvous(t))]
        # `gpuviz run -- COMMAND` adds the command's failure to files that have finished.
        shown = [trace for trace in self.traces if not trace.finished or trace.has_unread_bytes]
        return shown + [trace for trace in undecided if trace.has_unread_bytes]

    def catch_up(self, *, urgent: bool = True) -> bool:
        """Have a live job write out what it holds, then read what is new. Returns whether there was anything."""
        if job := self.job:
            job.flush(urgent=urgent)
        return self.refresh()

    @contextlib.contextmanager
    def reading(self) -> Iterator[Run]:
        """Catch up, and hold the lock inside the `with` block."""
        self.catch_up()
        with self.lock:
            self._check_for_damage()
            yield self

    def _discover(self, *, may_wait: bool = True) -> bool:
        """With `may_wait`, a single file that is not there yet is no error."""
        folder = self.path.is_dir() or (self.follow and self.path.suffix != SUFFIX and not self.path.exists())
        files = self._files(folder=folder)
        if len(files) > MAX_RANKS:
            raise GpuvizError(f"{self.path}: more than {MAX_RANKS:,} ranks")
        for file in files:
            if file not in self._opened or (file != self.own_file and self._opened[file].was_replaced):
                try:
                    self._opened[file] = Trace(file)
                    self.unreadable.pop(str(file), None)
                except GpuvizError as error:
                    if not folder and not may_wait:
                        raise
                    if not _is_being_created(file):  # Either way, it is tried again at the next refresh.
                        self.unreadable[str(file)] = str(error)
        for name in self.unreadable.keys() - map(str, files) if folder else ():
            if name.endswith(SUFFIX) and not Path(name).exists():
                del self.unreadable[name]
        return self._arrange()

    def _files(self, *, folder: bool) -> list[Path]:
        return sorted(self.path.glob(f"*{SUFFIX}")) if folder else [self.path]

    def _candidates(self) -> list[Trace]:
        """The traces of every job that has been found."""
        return list(self._opened.values())

    def _arrange(self) -> bool:
        traces = self._candidates()
        known = [(trace, (trace.own_rank, rendezvous(trace))) for trace in traces]
        if known == self._arranged:
            return False
        self._arranged, found = known, jobs(traces)
        shown = next((job for job in found[::-1] if any(t.path == self.own_file for t in job.traces)), found[-1])
        self.generation += not set(self.traces) <= set(shown.traces)
        self.traces, self.earlier_attempts = shown
        self.other_jobs = [job for job in found if job is not shown]
        ranked = [trace for trace in self.traces if trace.own_rank is not None]
        world = max((max(trace.world_size, (trace.own_rank or 0) + 1) for trace in ranked), default=0)
        spare = itertools.count(world)
        for trace in self.traces:
            trace.rank = next(spare) if trace.own_rank is None else trace.own_rank
        self.versions.arrange([trace.versions for trace in self.traces])
        return True

    def select(self, rank: int | None) -> list[Trace]:
        """The trace of that rank, or every trace for None."""
        chosen = [trace for trace in self.traces if rank in (None, trace.rank)]
        if not chosen and rank is not None:
            raise GpuvizError(f"{self.path}: there is no rank {rank!r}")
        return chosen


_runs: weakref.WeakSet[Run] = weakref.WeakSet()


def _renew_locks() -> None:
    """A viewer's thread may have held one at the fork, and that thread does not exist in the child."""
    for run in _runs:
        run.lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_locks)
