"""Everything in a recording that is small: names, ranges and samples. Each arrives as a row `[table, *fields]`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ..core import Rows

Row = list[Any]
PHASES = (None, "forward", "backward", "optimizer")


class Frame(NamedTuple):
    file: str
    line: int
    function: str


class Origin(NamedTuple):
    thread: int
    stream: int
    pool_high: int
    pool_low: int

    @property
    def pool(self) -> str:
        return f"({self.pool_high}, {self.pool_low})"


class Range(NamedTuple):
    kind: str  # "cell" or "mark"
    name: Any  # a cell's execution count, or a mark's text
    start: int
    end: int | None


class Oom(NamedTuple):
    time: int
    device: int
    requested: int
    device_free: int
    owner: int
    origin: int


class Gap(NamedTuple):
    """A span in which totals are inexact: events were dropped, or else replay had drifted."""

    device: int
    start: int
    end: int
    dropped: int


class Series:
    """Rows of integers in time order, with -1 for unknown. Compact, since a run may last for days."""

    def __init__(self, *names: str) -> None:
        self._rows = np.zeros(16, [(name, "<i8") for name in names])
        self._width, self._count = len(names), 0

    def append(self, fields: Row) -> None:
        if self._count == len(self._rows):
            self._rows = np.concatenate([self._rows, np.zeros_like(self._rows)])
        self._rows[self._count] = tuple(-1 if field is None else field for field in fields[: self._width])
        self._count += 1

    @property
    def rows(self) -> Rows:
        return self._rows[: self._count]

    def between(self, start: int, end: int) -> Rows:
        """The rows in that span, after the one that was in force at its start."""
        first, last = np.searchsorted(self.rows["time"], [start, end], "right")
        return self.rows[max(first - 1, 0) : last]

    def at(self, time: int) -> dict[str, int | None] | None:
        """The row in force at `time`; the first one stands in for the moments before it was taken."""
        if not self._count:
            return None
        rows = self.between(time, time)
        row = rows[0] if len(rows) else self.rows[0]
        return {name: None if row[name] < 0 else int(row[name]) for name in row.dtype.names}


class Notes:
    # Tables whose rows are `[table, key, *value]`; a later row replaces an earlier one.
    KEYED = (
        *("frames", "source", "stacks", "modules", "owners", "origins", "cell_files", "cells", "devices", "info"),
        *("labels", "groups", "destroyed", "registered", "progress", "tensors", "fatal"),
    )

    def __init__(self) -> None:
        self.keyed: dict[str, dict[Any, Row]] = {table: {} for table in self.KEYED}
        self.count = self.renames = 0
        self.ranges: dict[int, Range] = {}
        self.ooms: list[Oom] = []
        self.gaps: list[Gap] = []
        self.settings: list[tuple[int, str]] = []
        self.steps = Series("time", "start")
        self.pauses = Series("time", "start")
        self.retries = Series("time", "count")
        self.dropped = Series("time", "count")
        self.pinned = Series("time", "held", "in_use", "blocks", "pin_calls", "pin_ns", "peak_held")
        self.driver: dict[int, Series] = defaultdict(
            lambda: Series("time", "total", "used", "reserved", "own", "others", "limit")
        )

    def apply(self, rows: Iterable[Row]) -> None:
        """Tables and trailing fields that this version does not know are skipped."""
        for table, *fields in rows:
            self.count += 1
            if table in self.keyed:
                key, *value = fields
                self.renames += table in ("modules", "cell_files") and self.keyed[table].get(key, value) != value
                self.keyed[table][key] = value
            elif table == "ranges":
                self.ranges[fields[0]] = Range(*fields[1:5])
            elif table in ("steps", "pauses", "retries", "dropped", "pinned"):
                getattr(self, table).append(fields)
            elif table == "driver":
                self.driver[fields[0]].append(fields[1:])
            elif table == "ooms":
                self.ooms.append(Oom(*fields[:6]))
            elif table == "gaps":
                self.gaps.append(Gap(*fields[:4]))
            elif table == "settings":
                self.settings.append((fields[0], fields[1]))

    def standing_rows(self) -> list[Row]:
        """What a recording that begins now must be told: every name, and the cell that is running."""
        rows = [[table, key, *value] for table, entries in self.keyed.items() for key, value in entries.items()]
        return rows + [["ranges", key, *span] for key, span in self.ranges.items() if span.end is None]

    def rows(self, start: int, end: int) -> list[Row]:
        """All that bears on that span, but for OOMs, which are noted again as their events are written."""
        rows = [row for row in self.standing_rows() if row[0] != "ranges"]
        for key, (kind, name, first, last) in self.ranges.items():
            if first <= end and (last is None or last >= start):
                rows.append(["ranges", key, kind, name, max(first, start), last and min(last, end)])
        rows += [["gaps", *gap] for gap in self.gaps if gap.start <= end and gap.end >= start]
        rows += [["settings", *setting] for setting in self.settings if setting[0] <= end]
        for table in ("steps", "pauses", "retries", "dropped"):
            rows += [[table, *row] for row in getattr(self, table).between(start, end).tolist() if row[0] >= start]
        rows += [["pinned", *row] for row in self.pinned.between(start, end).tolist()]
        return rows + [
            ["driver", device, *row]
            for device, series in self.driver.items()
            for row in series.between(start, end).tolist()
        ]

    def value(self, table: str, key: Any) -> Any:
        """The first field of that row, or None."""
        row = self.keyed[table].get(key)
        return row[0] if row else None

    def origin(self, number: int) -> Origin | None:
        row = self.keyed["origins"].get(number)
        return Origin(*row[:4]) if row else None

    def frame(self, number: int) -> Frame:
        return Frame(*self.keyed["frames"].get(number, ("", 0, "?"))[:3])

    def frames_of(self, stack: int) -> list[int]:
        """Frame numbers, outermost first."""
        frames, nodes = [], self.keyed["stacks"]
        while stack in nodes:
            parent, frame = nodes[stack][:2]
            frames.append(frame)
            stack = parent if parent < stack else 0
        return frames[::-1]
