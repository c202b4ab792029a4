"""Writes seeded random jobs that use all that the memory views can show. They need no torch."""

import random

import numpy as np
from generated import MS, START, Rank

from gpuviz.core import EVENT, PINNED, Action
from gpuviz.session.tables import facts, group_rows, model_rows, rows, step_rows
from gpuviz.session.tables.host_rows import HostSample
from gpuviz.units import MIB, SECOND

OWNERS = 40  # More than a chunk tells apart.
ORIGINS = [(0, 0), (0x5500, 0), (0x7F00, 0), (0, 1), (0x5500, 2)]  # Each is a stream and a pool.
SIZES = [512, 1024, 4096, 65536, MIB // 2, MIB]
SEGMENT = 2 * MIB


class Allocator:
    """Places blocks anywhere that they fit. Each method returns events as (action, address, size, owner, origin)."""

    def __init__(self, choose, device):
        self.choose, self.device = choose, device
        self.segments, self.used, self.live, self.pending = {}, {}, [], []

    def _is_expandable(self, address):
        return self.segments[address] == 2

    def reserve(self):
        origin = self.choose.randint(1, len(ORIGINS))
        address = (0x7F00 + origin << 32) + self.choose.randrange(8) * SEGMENT
        if address in self.segments:
            return []
        self.segments[address] = origin
        action = Action.SEGMENT_MAP if self._is_expandable(address) else Action.SEGMENT_ALLOC
        return [(action, address, SEGMENT, 0, origin)] * (self.device >= 0)

    def release(self):
        unused = [base for base in self.segments if not any(base <= each < base + SEGMENT for each in self.used)]
        if not unused:
            return []
        action = Action.SEGMENT_UNMAP if self._is_expandable(unused[0]) else Action.SEGMENT_FREE
        return [(action, unused[0], SEGMENT, 0, self.segments.pop(unused[0]))] * (self.device >= 0)

    def allocate(self):
        if not self.segments:
            return self.reserve()
        base, size = self.choose.choice(list(self.segments)), self.choose.choice(SIZES)
        address = base + self.choose.randrange(SEGMENT // size) * size
        if any(start < address + size and address < start + length for start, length in self.used.items()):
            return []
        self.used[address] = size
        self.live.append(address)
        return [(Action.ALLOC, address, size, self.choose.randint(1, OWNERS), self.segments[base])]

    def free(self):
        if not self.live:
            return []
        self.pending.append(address := self.live.pop(self.choose.randrange(len(self.live))))
        return [(Action.FREE_REQUESTED, address, 0, 0, 0), *(self.complete() if self.choose.random() < 0.7 else [])]

    def complete(self):
        if not self.pending:
            return []
        del self.used[address := self.pending.pop()]
        return [(Action.FREE_COMPLETED, address, 0, 0, 0)]

    def run_out(self):
        return [(Action.OOM, MIB, 900 * MIB, self.choose.randint(1, OWNERS), 1)] * (self.device >= 0)

    def act(self):
        moves = {
            self.allocate: 60,
            self.free: 35,
            self.complete: 8,
            self.reserve: 3,
            self.release: 2,
            self.run_out: 0.2,
        }
        return self.choose.choices(list(moves), list(moves.values()))[0]()

    def crowd(self, count):
        """Small blocks that stay, with holes among them."""
        events = []
        for base in range(1 << 40, (1 << 40) + 3 * 4 * SEGMENT, 4 * SEGMENT):
            events.append((Action.SEGMENT_ALLOC, base, 2 * SEGMENT, 0, 1))
            for slot in sorted(self.choose.sample(range(2048), count // 3)):
                size = self.choose.choice([512, 1024, 2048])
                events.append((Action.ALLOC, base + slot * 2048, size, self.choose.randint(1, OWNERS), 1))
        return events


def _events(device, timed):
    events = np.zeros(len(timed), EVENT)
    for name, column in zip(
        ("time", "action", "address", "size", "owner", "origin"), zip(*timed, strict=True), strict=False
    ):
        events[name] = column
    events["device"] = device
    events["requested"] = events["size"] - 8 * (events["action"] == Action.ALLOC) * (events["owner"] % 3)
    return events


def _names(choose):
    notes = [rows.Origin(n, 7, stream, 0, pool) for n, (stream, pool) in enumerate(ORIGINS, 1)]
    notes += [group_rows.RegisteredRow("(0, 1)"), *facts.info_rows(saw_every_pin=choose.random() < 0.5)]
    for n in range(1, OWNERS + 1):
        line = min(n, 30)  # The last owners differ only in their layer or their phase.
        notes += [
            rows.FrameRow(n, "/job.py", line, "f"),
            rows.SourceRow(n, f"x = layer{line}(x)"),
            rows.StackRow(n, line // 10, n),
            rows.ModuleRow(n, f"h.{n}.{'mlp' if n % 2 else 'attn'}"),
            rows.OwnerRow(n, n, n * (n % 7 > 0), n % 4),
            rows.ShapeRow(n, n, 0, (size := choose.choice(SIZES)) - 8 * (n % 3), "aten::add", "float32", [size // 4]),
        ]
    return notes


def _samples(choose, devices, times):
    notes = []
    for n, time in enumerate(sorted(choose.sample(times, 12)), 1):
        held = choose.randint(1, 9) * MIB
        notes += [step_rows.Step(time, time - 1000), rows.PinnedSample(time, held, held // 2, n, n, n * MS, held + MIB)]
        total, free = [None, 30 * MIB + held][n % 2], 40 * MIB - held
        notes.append(
            HostSample(time, 20 * MIB, held, total, total, n % 3, held, 64 * MIB, 0, free, 70 * MIB, 99 * MIB, 0)
        )
        for device in devices:
            used, others = choose.randint(70, 99) * MIB, choose.choice([None, choose.randint(0, 40) * MIB])
            notes.append(rows.DriverSample(device, time, 999 * MIB, used, 60 * MIB, None, others, (900 + n) * MIB))
    return notes


def _write_rank(folder, rank, ranks, seed, count, crowd):
    choose, ahead = random.Random(f"{seed} {rank}"), rank * 3 * MS
    recording = Rank(folder, rank, {"0": range(ranks)}, ahead)
    writer, zero = recording.writer, START + ahead
    allocators = [Allocator(choose, device) for device in [0, *choose.sample([1, -1], choose.randint(1, 2)), PINNED]]
    writer.notes(_names(choose))
    for allocator in allocators:
        older = [event for _ in range(3) for event in allocator.reserve()]
        older += [event for _ in range(choose.choice([0, 9])) for event in allocator.allocate()]
        writer.checkpoint(allocator.device, _events(allocator.device, [(0, *each) for each in older]), zero + MS)

    time, times, labels, buffers = zero + MS, [], [], []
    in_a_notebook, cell_start = seed % 2 and ranks == 1, time
    for batch in range(count // 50):
        for allocator in allocators:
            made = [event for _ in range(50) for event in allocator.act()]
            made += allocator.crowd(crowd) if crowd and batch == 2 and allocator.device == 0 else []
            timed = [(time := time + choose.choice([0, 1, 3, 20, 20, 400]) * 1000, *event) for event in made]
            writer.events(_events(allocator.device, timed))
            times.append(time := time + 1000)
            if allocator.device == 0 and allocator.live:
                role = choose.choice(["parameters", "optimizer state"])
                labels.append(
                    model_rows.TensorRow(choose.choice(allocator.live), time, role, f"h.{batch}.mlp", "int8", [7])
                )
                buffers.append((time - zero, choose.choice(allocator.live)))
        writer.end_chunk_if_full(time)
        if in_a_notebook and batch % 4 == 3:
            writer.notes([rows.CellRow(batch, "train()"), rows.Range(batch, "cell", batch, cell_start, time)])
            time = cell_start = time + 3 * SECOND
    writer.notes([*labels, *_samples(choose, [0, 1], times), rows.Range(1000, "mark", "warm-up", times[2], times[9])])
    issued, addresses = np.array(buffers).T
    recording.calls("0", 1, issued, issued + 9 * MS, device=0, input=addresses, output=addresses + 600)
    recording.close(60 * SECOND)  # The ranks end together, as a job's do.


def write(folder, seed, *, ranks=1, count=600, crowd=0):
    """Each device acts about `count` times. With `crowd`, the first also keeps that many small blocks."""
    for rank in range(ranks):
        _write_rank(folder, rank, ranks, seed, count, crowd)
    return folder
