"""One rank's recording as a reader assembles it from other tools' files."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..core import EVENT, Rows
from ..session.collectives import COLLECTIVE, Flag, pack_members
from ..session.notes import PHASES, Frame, Row
from ..session.writer import Writer
from ..units import MILLISECOND, SECOND

MOST_FRAMES = 256
UNTIMED_START, UNTIMED_TICK = SECOND, MILLISECOND


def integer(value: Any) -> int:
    if not isinstance(value, int | float) or not -(2**62) < value < 2**62:
        raise ValueError("a number is missing or out of range")
    return int(value)


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError("a name is not text")
    return value[:2000]


class Names:
    """Numbers frames, stacks, owners and labels, as the tracker does."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self._numbers: dict[str, dict[tuple[Any, ...], int]] = {}

    def number(self, table: str, *fields: Any) -> int:
        known = self._numbers.setdefault(table, {})
        if fields not in known:
            known[fields] = len(known) + 1
            self.rows.append([table, len(known), *fields])
        return known[fields]

    def label(self, name: str | None) -> int:
        if len(self._numbers.get("labels", ())) >= 2**16 - 1:
            raise ValueError("too many names")
        return self.number("labels", name) if name else 0

    def owner(self, frames: list[Frame], module: str | None = None, phase: str | None = None) -> int:
        """`frames` are outermost first."""
        if len(frames) > MOST_FRAMES:
            frames = [*frames[: MOST_FRAMES // 2], Frame("", 0, "..."), *frames[1 - MOST_FRAMES // 2 :]]
        stack = 0
        for frame in frames:
            stack = self.number("stacks", stack, self.number("frames", *frame))
        key = stack, self.number("modules", module) if module else 0, PHASES.index(phase)
        return self.number("owners", *key) if any(key) else 0


class Memory(NamedTuple):
    """One device. `last_state` is given only where replay would not arrive at it."""

    first_state: Rows
    events: Rows
    last_state: Rows | None = None


@dataclass
class Call:
    group: str
    operation: str
    sequence: int  # 0 until it is numbered
    issued_at: int
    started_at: int = 0
    ended_at: int = 0
    dtype: str | None = None
    bytes: int = 0
    output_bytes: int = 0
    peer: int = -1
    device: int = 0
    stream: int = 0
    owner: int = 0
    flags: Flag = Flag(0)
    record: int | None = None  # Flight Recorder's number for it

    @property
    def is_message(self) -> bool:
        return self.operation in ("send", "recv")


@dataclass
class Draft:
    names: Names = field(default_factory=Names)
    notes: list[Row] = field(default_factory=list)
    memory: dict[int, Memory] = field(default_factory=dict)
    groups: dict[str, tuple[list[int], str | None, str | None]] = field(default_factory=dict)  # members, backend, name
    dumped: list[Call] = field(default_factory=list)  # by Flight Recorder
    profiled: list[Call] = field(default_factory=list)
    header: dict[str, Any] = field(default_factory=dict)
    seen_at: int = 0  # the latest moment that the files speak of
    untimed: bool = False
    warnings: list[str] = field(default_factory=list)

    def copy(self) -> Draft:
        """To go back to if a file fails half way. Names are shared: unused ones do no harm."""
        return Draft(**{name: value if name == "names" else copy.copy(value) for name, value in vars(self).items()})

    def write(self, path: Path, rank: int, calls: list[Call]) -> None:
        times = [call.issued_at for call in calls] + [max(call.ended_at for call in calls)] if calls else []
        spans = [
            int(t) for memory in self.memory.values() for t in memory.events["time"][[0, -1][: len(memory.events)]]
        ]
        shift = min(times) - UNTIMED_START if times and self.untimed else 0
        times += [time + shift for time in spans]
        start, end = (
            min(times, default=self.seen_at or UNTIMED_START) - 2000,
            max([*times, self.seen_at, UNTIMED_START]),
        )
        identity = {
            "job": "imported",
            "family": "imported",
            "descendant": False,
            "attempt": 0,
            "host": None,
            "pid": None,
        }
        writer = Writer(
            path, {"time": start, "mode": "imported", "imported": True, "rank": rank, **identity, **self.header}
        )
        try:
            rows = self._rows(calls)
            groups = [["groups", name, pack_members(m), *rest, start] for name, (m, *rest) in self.groups.items()]
            writer.notes([*self.names.rows, *groups, *self.notes, ["info", "untimed", self.untimed or not times]])
            if len(rows):
                writer.collectives(rows)
            for device, memory in self.memory.items():
                writer.checkpoint(device, memory.first_state, start + 1000)
            parts = [memory.events for memory in self.memory.values()] or [np.zeros(0, EVENT)]
            events = parts[0] if len(parts) == 1 else np.concatenate(parts)
            events = events if len(parts) == 1 else events.take(np.argsort(events["time"], kind="stable"))
            events["time"] += shift
            writer.stream(events)
            for device, memory in self.memory.items():
                if memory.last_state is not None:
                    writer.notes([["gaps", device, start, end, 0]])
                    writer.checkpoint(device, memory.last_state, end)
            writer.close(end)
        finally:
            writer.abandon()

    def _rows(self, calls: list[Call]) -> Rows:
        rows = np.zeros(len(calls), COLLECTIVE)
        rows["id"] = np.arange(len(calls)) + 1
        for name in set(COLLECTIVE.names or ()) & Call.__annotations__.keys():
            values = [getattr(call, name) for call in calls]
            rows[name] = list(map(self.names.label, values)) if name in ("group", "operation", "dtype") else values
        return rows


def events_of(rows: Iterable[tuple[int, int, int, int, int, int]], device: int) -> Rows:
    """From (action, address, requested, size, owner, origin)."""
    columns = np.array(list(rows), np.int64).reshape(-1, 6).T
    events = np.zeros(columns.shape[1], EVENT)
    for name, column in zip(("action", "address", "requested", "size", "owner", "origin"), columns, strict=True):
        events[name] = column
    events["device"] = device
    return events
