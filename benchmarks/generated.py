"""Writes the recordings of a job that never ran, for benchmarks and tests."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gpuviz.core import EVENT, Action, Rows
from gpuviz.session.collectives import COLLECTIVE
from gpuviz.session.members import pack_members
from gpuviz.session.rows import FrameRow, GroupRow, LabelRow, OwnerRow, StackRow, Step
from gpuviz.session.writer import Writer

START = 1_700_000_000 * 10**9
MS = 10**6
WORDS = ("float32", "all_reduce", "broadcast", "send", "recv", "timeout")


class Rank:
    """`ahead` is the error of its host's clock. A time of 0 is unknown."""

    def __init__(
        self,
        folder: Path,
        rank: int,
        groups: dict[str, Sequence[int]],
        ahead: int = 0,
        max_disk: int | None = None,
        **header: Any,
    ) -> None:
        self._origin, self._count = START + ahead, 0
        self._labels = {text: number for number, text in enumerate([*WORDS, *groups], 1)}
        identity = {"job": "j", "family": "f", "descendant": False, "attempt": 0, "host": f"node{rank // 8}", "pid": 1}
        header = {"time": self._origin, "mode": "native", "rank": rank, **identity, **header}
        self.writer = Writer(folder / f"rank{rank}.gpuviz", header, max_disk=max_disk)
        labels = [LabelRow(number, text) for text, number in self._labels.items()]
        made = [GroupRow(name, pack_members(list(ranks)), "nccl", None, self._origin) for name, ranks in groups.items()]
        self.writer.notes(
            [*labels, *made, FrameRow(1, "/train.py", 7, "step"), StackRow(1, 0, 1), OwnerRow(1, 1, 0, 0)]
        )

    def calls(
        self, group: str, first: int, started: Any, ended: Any, operation: str = "all_reduce", **more: Any
    ) -> None:
        started, ended = np.atleast_1d(started), np.atleast_1d(ended)
        rows = np.zeros(len(started), COLLECTIVE)
        rows["id"], rows["sequence"] = self._count + 1 + np.arange(len(rows)), first + np.arange(len(rows))
        rows["issued_at"] = rows["started_at"] = self._origin + started
        rows["ended_at"] = (self._origin + ended) * (ended > 0)
        words = {"group": group, "operation": operation, "dtype": "float32"}
        fields = {name: self._labels[text] for name, text in words.items()} | {"bytes": 1 << 24, "owner": 1, "peer": -1}
        for name, value in (fields | more).items():
            rows[name] = value
        self._count += len(rows)
        self.writer.collectives(rows)

    def allocate(self, times: Rows, sizes: Rows) -> None:
        """Each block replaces the last."""
        events = np.zeros(len(times), EVENT)
        events["time"], events["address"], events["action"] = self._origin + times, 512, Action.ALLOC
        events["requested"] = events["size"] = sizes
        self.writer.checkpoint(0, events[:0], self._origin)
        self.writer.events(events)

    def close(self, time: int) -> None:
        self.writer.close(self._origin + time)


def data_parallel(folder: Path, ranks: int, count: int, late: dict[int, int], skew: int = 0) -> None:
    """Every tenth collective ends a step, to which the `late` ranks come that much later."""
    random = np.random.default_rng(ranks)
    delays = np.where(np.arange(count) % 10 == 0, max(late.values(), default=0), 0)
    ends = np.cumsum(delays + 10 * MS)
    for rank in range(ranks):
        writer = Rank(folder, rank, {"0": range(ranks)}, ahead=skew * (rank // 8))
        starts = ends - delays - 5 * MS + (delays > 0) * late.get(rank, 0) + random.integers(0, 2 * MS, count)
        writer.calls("0", 1, starts, ends + random.integers(0, 20_000, count))
        writer.allocate(
            ends[:: max(count // 20, 1)],
            random.integers(1, 64 + rank % 16 * 8, len(ends[:: max(count // 20, 1)])) << 22,
        )
        writer.writer.notes(
            [Step(int(end), int(end) - MS) for end in START + skew * (rank // 8) + ends[9::10][: 1000 * (rank == 0)]]
        )
        writer.close(int(ends[-1]) + MS)
