"""Hand-written and generated recordings, for tests that need no torch."""

import random

import numpy as np

from gpuviz.core import EVENT, Action
from gpuviz.session.file.writer import Writer
from gpuviz.session.tables.rows import FrameRow, ModuleRow, Origin, OwnerRow, StackRow

START = 1_700_000_000 * 10**9
MIB = 1 << 20
OWNERS = 12


def header(**changes):
    return {
        "time": START,
        "mode": "native",
        "job": "j",
        "family": "f",
        "descendant": False,
        "attempt": 0,
        "rank": 0,
        "host": "h",
        "pid": 1,
        **changes,
    }


def names():
    notes = [Origin(1, 7, 0, 0, 0)]
    for n in range(1, OWNERS + 1):
        notes += [
            FrameRow(n, "/job.py", n, "f"),
            StackRow(n, 0, n),
            ModuleRow(n, f"h.{n}.mlp"),
            OwnerRow(n, n, n, n % 4),
        ]
    return notes


def as_events(rows):
    """From (microseconds, action, address, size, owner)."""
    events = np.zeros(len(rows), EVENT)
    for name, column in zip(("time", "action", "address", "requested", "owner"), zip(*rows, strict=True), strict=True):
        events[name] = column
    events["time"] = START + events["time"] * 1000
    events["size"], events["origin"] = events["requested"], 1
    return events


def random_rows(seed, count):
    """Blocks in the slots of one segment, with some frees delayed and some long pauses."""
    choose, time, live, pending = random.Random(seed), 1, [], []
    free, rows = [(100 + slot) * MIB for slot in range(64)], [(1, Action.SEGMENT_ALLOC, 100 * MIB, 64 * MIB, 0)]
    while len(rows) < count:
        time += choose.choice([0, 1, 3, 20, 20, 5000 if choose.random() < 0.02 else 1])
        source, target, action = choose.choice(
            [(free, live, Action.ALLOC), (live, pending, Action.FREE_REQUESTED), (pending, free, Action.FREE_COMPLETED)]
        )
        if source:
            target.append(source.pop(choose.randrange(len(source))))
            rows.append((time, action, target[-1], choose.randrange(1, 2048) * 512, choose.randrange(1, OWNERS + 1)))
    return rows


def write(path, rows, *, batch=100, finish=True, max_disk=None, between=lambda: None, **changes):
    writer, events = Writer(path, header(**changes), max_disk=max_disk), as_events(rows)
    writer.notes(names())
    writer.checkpoint(0, events[:0], START)
    for begin in range(0, len(events), batch):
        writer.events(events[begin : begin + batch])
        writer.end_chunk_if_full(int(events[begin]["time"]))
        if writer.over_limit:
            writer.trim()
        between()
    writer.close(int(events[-1]["time"])) if finish else writer.abandon()
    return events


def levels(events):
    """Allocated bytes by owner after each event, the slow and obvious way."""
    live, found = {}, []
    for time, action, address, size, owner in events[["time", "action", "address", "size", "owner"]].tolist():
        if action == Action.ALLOC:
            live[address] = size, owner
        elif action == Action.FREE_REQUESTED:
            del live[address]
        by_owner = np.zeros(OWNERS + 1, np.int64)
        for size, owner in live.values():
            by_owner[owner] += size
        found.append((time, by_owner))
    return np.array([time for time, _ in found]), np.array([by_owner for _, by_owner in found])
