"""A made-up job that is written a cell at a time: two ranks with two GPUs each, which a test can fail or run again."""

import itertools
import time

import numpy as np
import traces
from traces import MIB

from gpuviz.core import EVENT, Action
from gpuviz.session.file.collectives import COLLECTIVE
from gpuviz.session.file.writer import Writer
from gpuviz.session.tables.facts import info_rows
from gpuviz.session.tables.group_rows import GroupRow, LabelRow
from gpuviz.session.tables.rows import CellRow, DeviceRow, FatalRow, PinnedSample, Range
from gpuviz.units import MILLISECOND, SECOND

_numbers = itertools.count()
SLOTS = 24


class GrowingJob:
    def __init__(self, folder, choose, ranks=2):
        """Its clock is far ahead, so that it never looks silent, however slow the test is."""
        number = next(_numbers)
        self._choose, self.cells, self.ended = choose, 0, False
        self.now = (time.time_ns() // SECOND + 10_000 * (number + 1)) * SECOND
        self._writers, self._live = [], {}
        for rank in range(ranks):
            header = traces.header(time=self.now, rank=rank, world_size=ranks, job=f"job{number}")
            self._writers.append(writer := Writer(folder / f"rank{rank}-{number}.gpuviz", header))
            group = GroupRow("0", list(range(ranks)), "nccl", None, self.now)
            writer.notes([*traces.names(), LabelRow(1, "0"), LabelRow(2, "all_reduce"), group])
            for device in (0, 1):
                writer.notes([DeviceRow(device, {"total_memory": 32 * MIB})])
                writer.checkpoint(device, np.zeros(0, EVENT), self.now)
                self._write(writer, device, [(Action.SEGMENT_ALLOC, 100 * MIB, SLOTS * MIB, 0)])
                self._live[rank, device] = set()

    def _write(self, writer, device, rows):
        events = traces.as_events([(0, *row) for row in rows])
        events["device"], events["time"] = device, self.now + (1 + np.arange(len(rows))) * MILLISECOND
        self.now = int(events["time"][-1])
        writer.events(events)

    def _churn(self, live, count):
        for address in (100 * MIB + self._choose.randrange(SLOTS) * MIB for _ in range(count)):
            live ^= {address}
            size, owner = self._choose.randrange(1, 2048) * 512, self._choose.randrange(1, traces.OWNERS + 1)
            for action in [Action.ALLOC] if address in live else [Action.FREE_REQUESTED, Action.FREE_COMPLETED]:
                yield action, address, size, owner

    def churn(self, count):
        """The first device allocates and frees, and nothing else is recorded."""
        self._write(self._writers[0], 0, [*self._churn(self._live[0, 0], count)])

    def run_cell(self, idle=0, oom=False):
        """After `idle` seconds, every device does some work, and the ranks meet."""
        self.cells += 1
        self.now = began = self.now + round(idle * SECOND) + MILLISECOND
        for (rank, device), live in self._live.items():
            refusal = [(Action.OOM, 0, 20 * MIB, 3)] if oom and (rank, device) == max(self._live) else []
            self._write(self._writers[rank], device, [*self._churn(live, 30), *refusal])
            self._writers[rank].notes([FatalRow(self.now)] * len(refusal))
        call = np.zeros(1, COLLECTIVE)
        call[["id", "sequence", "group", "operation", "peer", "bytes"]] = self.cells, self.cells, 1, 2, -1, MIB
        call[["issued_at", "started_at", "ended_at"]] = began, began, self.now
        held = self.cells * MIB
        for writer in self._writers:
            writer.collectives(call)
            writer.notes([CellRow(self.cells, "train()"), Range(self.cells, "cell", self.cells, began, self.now)])
            writer.notes([PinnedSample(self.now, held, held // 2, self.cells, self.cells, 1000, held)])
            writer.end_chunk_if_full(self.now)
        return began, self.now

    def end(self, error=None):
        self.ended = True
        for writer in self._writers:
            writer.notes(info_rows(succeeded=error is None, error=error))
            writer.close(self.now)
