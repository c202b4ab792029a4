"""The traces that make up one job: a file, or the latest attempt in a folder."""

from __future__ import annotations

import threading
import time
from pathlib import Path

from ..errors import GpuvizError, say
from ..paths import SUFFIX
from ..units import SECOND
from .trace import Trace

MAX_RANKS = 16_384
SILENT_AFTER = 60 * SECOND  # heartbeats come every second, but clocks differ and shared filesystems lag


def attempts(traces: list[Trace]) -> list[list[Trace]]:
    """Group a folder's files, oldest first. A job that reuses a rank has started again."""
    found: list[dict[int, Trace]] = []
    current: dict[tuple[str, int], dict[int, Trace]] = {}
    for trace in sorted(traces, key=lambda trace: trace.start):
        key = trace.header["job"], trace.header["attempt"]
        if key not in current or trace.rank in current[key]:
            current[key] = {}
            found.append(current[key])
        current[key][trace.rank] = trace
    return [[ranks[rank] for rank in sorted(ranks)] for ranks in found]


class Run:
    """Hold `lock` while using it or its traces: a widget's thread may be reading too."""

    def __init__(self, path: Path, *, follow: bool = False, own_file: Path | None = None) -> None:
        self.path = path
        self.follow = follow
        self.lock = threading.RLock()
        self.traces: list[Trace] = []
        self.earlier_attempts: list[list[Trace]] = []
        self._own_file = own_file
        self._opened: dict[Path, Trace] = {}
        self._refused: dict[Path, GpuvizError] = {}
        self._discover()
        if not follow and not self.traces:
            raise next(iter(self._refused.values()), GpuvizError(f"{path}: no {SUFFIX} file in this folder"))
        if not follow:
            for error in self._refused.values():
                say(f"{error}; it is left out")

    @property
    def live(self) -> bool:
        return self.follow and not (self.traces and all(trace.finished for trace in self.traces))

    @property
    def start(self) -> int:
        return min((trace.start for trace in self.traces), default=0)

    @property
    def end(self) -> int:
        return max((trace.end for trace in self.traces), default=0)

    def follow_if_growing(self) -> None:
        recent = time.time_ns() - SILENT_AFTER
        self.follow = any(not trace.finished and trace.end > recent for trace in self.traces)

    def refresh(self) -> bool:
        """If following, read what is new. Returns whether there was anything."""
        if not self.follow:
            return False
        with self.lock:
            grew = [trace.refresh() for trace in self.traces if not trace.finished]
            return self._discover() or any(grew)

    def _discover(self) -> bool:
        folder = self.path.is_dir() or (self.follow and self.path.suffix != SUFFIX and not self.path.exists())
        files = sorted(self.path.glob(f"*{SUFFIX}")) if folder else [self.path]
        if len(files) > MAX_RANKS:
            raise GpuvizError(f"{self.path}: more than {MAX_RANKS:,} ranks")
        known = len(self._opened)
        for file in files:
            if file not in self._opened:
                try:
                    self._opened[file] = Trace(file)
                except GpuvizError as error:
                    if not folder:
                        raise
                    self._refused[file] = error  # a follower tries again: its header may be on the way
        if len(self._opened) == known:
            return False
        found = attempts(list(self._opened.values()))
        shown = next((i for i, traces in enumerate(found) if any(t.path == self._own_file for t in traces)), -1)
        self.traces, self.earlier_attempts = found[shown], found[:shown]
        return True

    def select(self, rank: int | None) -> list[Trace]:
        chosen = [trace for trace in self.traces if rank in (None, trace.rank)]
        if not chosen and rank is not None:
            raise GpuvizError(f"{self.path}: there is no rank {rank!r}")
        return chosen
