"""Writes the recordings of a job that never ran, for benchmarks and tests."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gpuviz.core import EVENT, Action
from gpuviz.core.array_types import Sizes, Times
from gpuviz.session.file.collectives import COLLECTIVE
from gpuviz.session.file.writer import Writer
from gpuviz.session.tables.group_rows import GroupRow, LabelRow
from gpuviz.session.tables.members import pack_members
from gpuviz.session.tables.rows import FrameRow, OwnerRow, StackRow
from gpuviz.session.tables.step_rows import Step

START = 1_700_000_000 * 10**9
MS = 10**6
WORDS = ("float32", "all_reduce", "broadcast", "send", "recv", "timeout", "Connection closed by peer")
WORDS += ("barrier", "all_gather", "reduce_scatter", "all_to_all", "gather", "scatter", "reduce")


class Rank:
    """`ahead` is the error of its host's clock. A time of 0 is unknown."""

    def __init__(
        self,
        folder: Path,
        rank: int | None,
        groups: dict[str, Sequence[int]],
        ahead: int = 0,
        max_disk: int | None = None,
        **header: Any,
    ) -> None:
        self._origin, self._count, self._lines = START + ahead, 0, [7]
        self._labels = {text: number for number, text in enumerate([*WORDS, *groups], 1)}
        identity = {"job": "j", "family": "f", "descendant": False, "attempt": 0, "host": f"node{(rank or 0) // 8}"}
        identity |= {"pid": 1}
        header = {"time": self._origin, "mode": "native", "rank": rank, **identity, **header}
        self.writer = Writer(folder / f"rank{rank}.gpuviz", header, max_disk=max_disk)
        labels = [LabelRow(number, text) for text, number in self._labels.items()]
        made = [
            GroupRow(name, pack_members(list(ranks)), "nccl", "undefined", self._origin)
            for name, ranks in groups.items()
        ]
        self.writer.notes(
            [*labels, *made, FrameRow(1, "/train.py", 7, "step"), StackRow(1, 0, 1), OwnerRow(1, 1, 0, 0)]
        )

    def line(self, number: int) -> int:
        """The owner of calls from that line of train.py. As in a real job, owners are numbered in order of use."""
        if number not in self._lines:
            self._lines.append(number)
            new = len(self._lines)
            self.writer.notes(
                [FrameRow(new, "/train.py", number, "step"), StackRow(new, 0, new), OwnerRow(new, new, 0, 0)]
            )
        return self._lines.index(number) + 1

    def calls(
        self, group: Any, first: Any, started: Any, ended: Any, operation: Any = "all_reduce", **more: Any
    ) -> None:
        """Each argument is one value for all the calls, or has one for each. One `first` number is counted up from."""
        started, ended = np.atleast_1d(started), np.atleast_1d(ended)
        rows = np.zeros(len(started), COLLECTIVE)
        rows["id"] = self._count + 1 + np.arange(len(rows))
        rows["sequence"] = first if np.ndim(first) else first + np.arange(len(rows))
        rows["issued_at"] = rows["started_at"] = self._origin + started
        rows["ended_at"] = (self._origin + ended) * (ended > 0)
        words = {"group": group, "operation": operation, "dtype": "float32"}
        fields = {name: [self._labels[word] for word in np.atleast_1d(text)] for name, text in words.items()}
        for name, value in (fields | {"bytes": 1 << 24, "owner": 1, "peer": -1} | more).items():
            rows[name] = value
        self._count += len(rows)
        self.writer.collectives(rows)

    def allocate(self, times: Times, sizes: Sizes) -> None:
        """Each block replaces the last."""
        events = np.zeros(len(times), EVENT)
        events["time"], events["address"], events["action"] = self._origin + times, 512, Action.ALLOC
        events["requested"] = events["size"] = sizes
        self.writer.checkpoint(0, events[:0], self._origin)
        self.writer.events(events)

    def close(self, time: int) -> None:
        self.writer.close(self._origin + time)

    def break_off(self, time: int) -> None:
        """Leave the file as a running job's is, with its last heartbeat at that time."""
        self.writer.beat(self._origin + time)
        self.writer.abandon()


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


def hung(folder: Path, ranks: int, steps: int, stuck: int) -> None:
    """Each step has a collective among a host's eight ranks, then one among all. `stuck` misses the last step."""
    random, begins = np.random.default_rng(ranks), np.arange(1, 2 * steps + 1) * 50 * MS
    for rank in range(ranks):
        host = rank // 8
        groups = {"0": range(ranks), f"host {host}": range(8 * host, 8 * host + 8)}
        writer = Rank(folder, rank, groups, ahead=host % 100 * MS)
        count = 2 * steps - (2 if rank == stuck else host == stuck // 8)
        starts, ends = begins[:count] + random.integers(0, 2 * MS, count), begins[:count] + 5 * MS
        ends[-1] *= rank == stuck
        writer.calls(([f"host {host}", "0"] * steps)[:count], np.arange(count) // 2 + 1, starts, ends)
        writer.break_off(int(begins[-1]) + 12_000 * MS)
