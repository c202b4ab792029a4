"""Collects what the readers find for one rank, and writes it out as a recording."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpuviz.core import EVENT
from gpuviz.core.array_types import Events
from gpuviz.session.file.collectives import COLLECTIVE, Calls, Flag
from gpuviz.session.file.header import Header
from gpuviz.session.file.writer import Writer
from gpuviz.session.tables import facts, group_rows, rows
from gpuviz.session.tables.members import pack_members
from gpuviz.session.tables.rows import PHASES, Frame, Note
from gpuviz.units import MILLISECOND, SECOND

MOST_FRAMES = 256
UNTIMED_START, UNTIMED_TICK = SECOND, MILLISECOND


def integer(value: Any) -> int:
    if not isinstance(value, int | float) or not -(2**62) < value < 2**62:
        raise ValueError("a number is missing or out of range")
    return int(value)


def address(value: Any) -> int:
    """An address or a stream's handle, as the signed 64-bit integer with the same bits."""
    if not isinstance(value, int | float) or not -(2**63) <= value < 2**64:
        raise ValueError("an address is missing or out of range")
    return (int(value) + 2**63) % 2**64 - 2**63


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError("a name is not text")
    return value[:2000]


class Names:
    """Gives numbers to frames, stacks, owners and labels, as the tracker does in a live recording."""

    def __init__(self) -> None:
        self.notes: list[Note] = []
        self._shapes: dict[tuple[int, int], rows.ShapeRow] = {}
        self._numbers: dict[Callable[..., Note], dict[tuple[Any, ...], int]] = {}

    def number(self, row_type: Callable[..., Note], *fields: Any) -> int:
        """The number of the row that has these fields after its number. A new row is added to `notes`."""
        known = self._numbers.setdefault(row_type, {})
        if fields not in known:
            known[fields] = len(known) + 1
            self.notes.append(row_type(len(known), *fields))
        return known[fields]

    def label(self, name: str | None) -> int:
        if len(self._numbers.get(group_rows.LabelRow, ())) >= 2**16 - 1:
            raise ValueError("too many names")
        return self.number(group_rows.LabelRow, name) if name else 0

    def shape(
        self, owner: int, size: int, operator: str | None, dtype: str | None, shape: Sequence[int] | None
    ) -> None:
        """Record the operator, dtype and shape for an owner and a size. Fields that conflict become None."""
        seen = rows.ShapeRow(
            len(self._shapes) + 1, owner, 0, size, operator, dtype, None if shape is None else list(shape)
        )
        if known := self._shapes.get((owner, size)):
            pairs = zip(known, seen._replace(number=known.number), strict=True)
            seen = rows.ShapeRow._make(old if old == new else None for old, new in pairs)
        if seen != known:
            self._shapes[owner, size] = seen
            self.notes.append(seen)

    def owner(self, frames: list[Frame], module: str | None = None, phase: str | None = None) -> int:
        """`frames` are outermost first."""
        if len(frames) > MOST_FRAMES:
            frames = [*frames[: MOST_FRAMES // 2], Frame("", 0, "..."), *frames[1 - MOST_FRAMES // 2 :]]
        stack = 0
        for frame in frames:
            stack = self.number(rows.StackRow, stack, self.number(rows.FrameRow, *frame))
        key = stack, self.number(rows.ModuleRow, module) if module else 0, PHASES.index(phase)
        return self.number(rows.OwnerRow, *key) if any(key) else 0


class GroupFacts(NamedTuple):
    members: list[int]  # Empty if no file lists them.
    backend: str | None = None
    description: str | None = None


class Memory(NamedTuple):
    """One device's history. `last_state` is set only if replaying the events does not lead to it."""

    first_state: Events
    events: Events
    last_state: Events | None = None


@dataclass
class Call:
    group: str
    operation: str
    sequence: int  # It is 0 until merging.py numbers the call.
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
    record: int | None = None  # Flight Recorder's own number for the entry.

    @property
    def is_message(self) -> bool:
        return self.operation in ("send", "recv")


@dataclass
class Builder:
    names: Names = field(default_factory=Names)
    notes: list[Note] = field(default_factory=list)
    memory: dict[int, Memory] = field(default_factory=dict)
    groups: dict[str, GroupFacts] = field(default_factory=dict)
    dumped: list[Call] = field(default_factory=list)  # The calls from Flight Recorder dumps.
    profiled: list[Call] = field(default_factory=list)  # The calls from profiler traces.
    mode: str | None = None  # The most detailed kind of file that was read.
    host: str | None = None
    source: str = ""  # The name of the first file that was read.
    seen_at: int = 0  # The latest time that any of the files mentions.
    stepped: list[int] = field(default_factory=list)  # Times from the start to the end of a profiler trace's steps.
    untimed: bool = False
    warnings: list[str] = field(default_factory=list)

    def copy(self) -> Builder:
        """A state to return to if reading a file fails halfway. Names stay shared, since unused ones do no harm."""
        return Builder(**{name: value if name == "names" else copy.copy(value) for name, value in vars(self).items()})

    def write(self, path: Path, rank: int, calls: list[Call]) -> None:
        times = [time for call in calls for time in (call.issued_at, call.ended_at) if time]
        spans = [
            int(t) for memory in self.memory.values() for t in memory.events["time"][[0, -1][: len(memory.events)]]
        ]
        shift = min(times) - UNTIMED_START if times and self.untimed else 0
        times += [time + shift for time in spans] + self.stepped
        start, end = (
            min(times, default=self.seen_at or UNTIMED_START) - 2000,
            max([*times, self.seen_at, UNTIMED_START]),
        )
        header = Header(
            time=start,
            mode=self.mode or "imported",
            imported=True,
            rank=rank,
            job="imported",
            family="imported",
            descendant=False,
            attempt=0,
            host=self.host,
            pid=None,
        )
        writer = Writer(path, header)
        try:
            call_rows = self._call_rows(calls)
            groups = [
                group_rows.GroupRow(name, pack_members(group.members), group.backend, group.description, start)
                for name, group in self.groups.items()
            ]
            writer.notes([*self.names.notes, *groups, *self.notes, *facts.info_rows(untimed=self.untimed or not times)])
            if len(call_rows):
                writer.collectives(call_rows)
            for device, memory in self.memory.items():
                writer.checkpoint(device, memory.first_state, start + 1000)
            parts = [memory.events for memory in self.memory.values()] or [np.zeros(0, EVENT)]
            events = parts[0] if len(parts) == 1 else np.concatenate(parts)
            events = events if len(parts) == 1 else events.take(np.argsort(events["time"], kind="stable"))
            events["time"] += shift
            writer.stream(events)
            for device, memory in self.memory.items():
                if memory.last_state is not None:
                    writer.notes([rows.Gap(device, start, end, 0)])
                    writer.checkpoint(device, memory.last_state, end)
            writer.close(end)
        finally:
            writer.abandon()

    def _call_rows(self, calls: list[Call]) -> Calls:
        table = np.zeros(len(calls), COLLECTIVE)
        table["id"] = np.arange(len(calls)) + 1
        for name in set(COLLECTIVE.names or ()) & Call.__annotations__.keys():
            values = [getattr(call, name) for call in calls]
            table[name] = list(map(self.names.label, values)) if name in ("group", "operation", "dtype") else values
        return table


def events_of(tuples: Iterable[tuple[int, int, int, int, int, int]], device: int) -> Events:
    """Make events from tuples of action, address, requested size, size, owner and origin."""
    columns = np.array(list(tuples), np.int64).reshape(-1, 6).T
    events = np.zeros(columns.shape[1], EVENT)
    for name, column in zip(("action", "address", "requested", "size", "owner", "origin"), columns, strict=True):
        events[name] = column
    events["device"] = device
    return events
