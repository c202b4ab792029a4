"""The rows that say why a GPU was idle: the host's copies and waits, and the driver's utilisation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

KINDS = ("to_device", "to_host", "wait")
TO_DEVICE, TO_HOST, WAIT = range(len(KINDS))
MOST_SUMS = 256


class Transfer(NamedTuple):
    """A sum of one stack's calls of one kind. All of them began between `start` and `time`."""

    time: int
    start: int
    owner: int
    kind: int  # An index into KINDS.
    pinned: int | None  # 1 if the host's memory was pinned. It is None for a wait.
    in_background: int  # 1 on a thread that the training loop does not wait for, such as a prefetcher's.
    calls: int
    bytes: int
    blocked: int  # The time inside those calls.


class Utilisation(NamedTuple):
    """The share of the time from `start` to `time` in which any process had a kernel running on the device."""

    time: int
    start: int
    device: int
    percent: int
    others: int | None = None  # How many other processes were computing there, or holding a context to do so.


def summed(rows: Sequence[Transfer]) -> list[Transfer]:
    """One row for each owner and kind. Past MOST_SUMS rows, those that blocked least lose their owner."""

    def by_key(rows: Sequence[Transfer]) -> list[Transfer]:
        sums: dict[Transfer, Transfer] = {}
        for row in rows:
            key = row._replace(time=end, start=start, calls=0, bytes=0, blocked=0)
            old = sums.get(key, key)
            sums[key] = key._replace(
                calls=old.calls + row.calls, bytes=old.bytes + row.bytes, blocked=old.blocked + row.blocked
            )
        return sorted(sums.values(), key=lambda row: -row.blocked)

    start, end = min(row.start for row in rows), max(row.time for row in rows)
    found = by_key(rows)
    return by_key([*found[:MOST_SUMS], *(row._replace(owner=0) for row in found[MOST_SUMS:])])


def _mean(rows: Sequence[Utilisation]) -> Utilisation:
    lengths = [max(row.time - row.start, 1) for row in rows]
    percent = round(sum(row.percent * length for row, length in zip(rows, lengths, strict=True)) / sum(lengths))
    others = max((row.others for row in rows if row.others is not None), default=None)
    return rows[-1]._replace(start=rows[0].start, percent=percent, others=others)


def averaged(rows: Sequence[Utilisation], most: int) -> list[Utilisation]:
    """At most that many rows for each device, each the mean of neighbouring ones."""
    found: list[Utilisation] = []
    for device in {row.device for row in rows}:
        own = [row for row in rows if row.device == device]
        size = -(-len(own) // most)
        found += (_mean(own[first : first + size]) for first in range(0, len(own), size))
    return sorted(found, key=lambda row: row.time)
