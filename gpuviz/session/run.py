"""The traces that make up one job: a file, or the latest attempt in a folder."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import GpuvizError
from ..paths import SUFFIX
from ..units import SECOND
from .trace import Trace

MAX_RANKS = 16_384
SILENT_AFTER = 60 * SECOND  # heartbeats come every second, but clocks differ and shared filesystems lag


def attempts(traces: list[Trace]) -> list[list[Trace]]:
    """Group a folder's files, oldest first. A job that reuses a rank has started again.

    A process with no rank, such as the notebook that spawned the ranks, joins its family's attempts while it lives.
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
    """Hold `lock` while using it or its traces: a widget's thread may be reading too."""

    def __init__(self, path: Path, *, follow: bool = False, own_file: Path | None = None) -> None:
        self.path = path
        self.follow = follow
        self.version = 0  # rises whenever more has been read
        self.lock = threading.RLock()
        self.traces: list[Trace] = []
        self.earlier_attempts: list[list[Trace]] = []
        self.own_file = own_file
        self.holders: Callable[[list[int]], list[dict[str, str]]] | None = None  # while `own_file` is being recorded
        self._opened: dict[Path, Trace] = {}
        self.warnings: list[str] = []  # about files that were left out or are doubtful
        self._ranks: list[int | None] = []
        self.derived: dict[object, Any] = {}  # what analyses of the whole run have worked out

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
                    if not folder:  # in a folder it is tried again: its header may be on the way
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
        chosen = [trace for trace in self.traces if rank in (None, trace.rank)]
        if not chosen and rank is not None:
            raise GpuvizError(f"{self.path}: there is no rank {rank!r}")
        return chosen
