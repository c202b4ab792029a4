"""A run: the traces of one job, from a single file or from the latest attempt in a folder."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

from gpuviz.cache import Cache
from gpuviz.errors import GpuvizError
from gpuviz.paths import SUFFIX
from gpuviz.units import SECOND

from .trace import Trace

MAX_RANKS = 16_384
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


def attempts(traces: list[Trace]) -> list[list[Trace]]:
    """Group a folder's files into attempts, oldest first. When a rank appears a second time, the job has restarted.

    A process with no rank, such as the notebook that spawned the ranks, is part of each attempt that it lived to see.
    """
    found: list[dict[int, Trace]] = []
    current: dict[tuple[str, int], dict[int, Trace]] = {}
    unranked: dict[str, list[Trace]] = {}
    for trace in sorted(traces, key=lambda trace: trace.start):
        key, rank = (trace.header["job"], trace.header["attempt"]), trace.own_rank
        if rank is None:
            unranked.setdefault(trace.header["family"], []).append(trace)
            continue
        if key not in current or rank in current[key]:
            current[key] = {}
            found.append(current[key])
        current[key][rank] = trace
    result, placed = [], set()
    for ranks in found:
        began = min(trace.start for trace in ranks.values())
        families = {trace.header["family"] for trace in ranks.values()} & unranked.keys()
        helpers = [t for family in families for t in unranked[family] if not t.header["descendant"] or t.end >= began]
        result.append((began, [ranks[rank] for rank in sorted(ranks)] + helpers))
        placed |= families
    result += [(members[0].start, members) for family, members in unranked.items() if family not in placed]
    return [members for _, members in sorted(result, key=lambda entry: entry[0])]


class Run:
    """What every analysis and view reads. Hold `lock` while using it, since a widget's thread may be reading too."""

    def __init__(self, path: Path, *, follow: bool = False, own_file: Path | None = None) -> None:
        self.path = path
        self.follow = follow
        self.version = 0  # Rises whenever more has been read.
        self.lock = threading.RLock()
        self.traces: list[Trace] = []
        self.earlier_attempts: list[list[Trace]] = []
        self.own_file = own_file  # The file of the process that started this recording, if the reader knows it.
        self.job: LiveJob | None = None  # Set while `own_file` is being recorded.
        self.warnings: list[str] = []  # About files that were left out or are doubtful.
        self.cache = Cache()
        self._opened: dict[Path, Trace] = {}
        self._ranks: list[int | None] = []

    @classmethod
    def open(cls, path: Path, *, follow: bool = False, own_file: Path | None = None) -> Run:
        run = cls(path, follow=follow, own_file=own_file)
        run._discover()
        return run

    @classmethod
    def of(cls, path: Path, traces: list[Trace]) -> Run:
        run = cls(path)
        run._opened = {trace.path: trace for trace in traces}
        run._arrange()
        return run

    @property
    def live(self) -> bool:
        return self.follow and not (self.traces and all(trace.finished for trace in self.traces))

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
        """Start following if some process has written recently and has not finished."""
        recent = time.time_ns() - SILENT_AFTER
        self.follow = any(not trace.finished and trace.end > recent and trace.path.exists() for trace in self.traces)

    def refresh(self) -> bool:
        """If following, read what is new. Returns whether there was anything."""
        if not self.follow:
            return False
        with self.lock:
            grew = [trace.refresh() for trace in self.traces if not trace.finished]
            changed = self._discover() or any(grew)
            self.version += changed
            return changed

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
            yield self

    def _discover(self) -> bool:
        folder = self.path.is_dir() or (self.follow and self.path.suffix != SUFFIX and not self.path.exists())
        files = sorted(self.path.glob(f"*{SUFFIX}")) if folder else [self.path]
        if len(files) > MAX_RANKS:
            raise GpuvizError(f"{self.path}: more than {MAX_RANKS:,} ranks")
        for file in files:
            if file not in self._opened:
                try:
                    self._opened[file] = Trace(file)
                except GpuvizError:
                    if not folder:  # A file in a folder is tried again later, since its header may be on the way.
                        raise
        return self._arrange()

    def _arrange(self) -> bool:
        ranks = [trace.own_rank for trace in self._opened.values()]
        if ranks == self._ranks:
            return False
        self._ranks, found = ranks, attempts(list(self._opened.values()))
        ours = [i for i, traces in enumerate(found) if any(trace.path == self.own_file for trace in traces)]
        shown = ours[-1] if ours else len(found) - 1
        self.earlier_attempts = found[:shown]
        self.traces = found[shown]
        ranked = [trace for trace in self.traces if trace.own_rank is not None]
        world = max((max(trace.world_size, (trace.own_rank or 0) + 1) for trace in ranked), default=0)
        spare = itertools.count(world)
        for trace in self.traces:
            trace.rank = next(spare) if trace.own_rank is None else trace.own_rank
        return True

    def select(self, rank: int | None) -> list[Trace]:
        """The trace of that rank, or every trace for None."""
        chosen = [trace for trace in self.traces if rank in (None, trace.rank)]
        if not chosen and rank is not None:
            raise GpuvizError(f"{self.path}: there is no rank {rank!r}")
        return chosen
