"""Turns what the tracker queued into exact events, and hands them to recordings and hooks."""

from __future__ import annotations

import linecache
from collections.abc import Callable
from typing import Protocol

from ..core import Action, Rows, compact, survey
from ..errors import say
from ..session import collectives
from ..session.columns import MICROSECOND
from ..session.mirror import Mirror
from ..session.notes import Notes, Row
from .cells import Cells
from .native import Tracker

_HISTORY_KEPT = 1 << 15


class Sink(Protocol):
    def checkpoint(self, device: int, state: Rows, time: int) -> None: ...
    def events(self, events: Rows, devices: list[int], position: int) -> None: ...
    def notes(self, rows: list[Row]) -> None: ...
    def collectives(self, rows: Rows) -> None: ...


class Pipeline:
    def __init__(self, to_sinks: Callable[[Callable[[Sink], None]], None]) -> None:
        self.mirror = Mirror()
        self.names = Notes()
        self.cells: Cells | None = None
        self.steps = self._position = 0
        self._to_sinks = to_sinks
        self._told_of_drops = False
        self._cut: dict[int, int] = {}  # when each device was first snapshotted; its earlier events are not ours

    def note(self, rows: list[Row]) -> None:
        calls, rows = collectives.from_notes(rows), [row for row in rows if row[0] != "collectives"]
        if rows:
            self.names.apply(row for row in rows if row[0] in Notes.KEYED or row[0] == "ranges")
            self._to_sinks(lambda sink: sink.notes(rows))
        if len(calls):
            self._to_sinks(lambda sink: sink.collectives(calls))

    def drain(self, tracker: Tracker, rows: list[Row]) -> None:
        """Everything that is queued now; `rows` go out with the first batch's names."""
        remaining = tracker.backlog()
        while True:
            events, journal, self._position = tracker.take(remaining)
            notable = survey(events).notable
            actions = events["action"][notable]
            steps = events.take(notable[actions == Action.STEP])[["time", "requested"]].tolist()
            self.note(rows + self.with_source(journal) + [["steps", end, end - length] for end, length in steps])
            begin, self.steps = 0, self.steps + len(steps)
            for cut in notable[actions == Action.CUT].tolist():
                self.feed(events[begin:cut])
                device, number, time, dropped = events[["device", "address", "time", "requested"]][cut].tolist()
                self.resynchronise(device, tracker.snapshot_rows(number, device), time, dropped)
                begin = cut + 1
            self.feed(events[begin:])
            tracker.release()
            remaining, rows = remaining - len(events), []
            if remaining <= 0 or not len(events):
                return

    def forget(self, device: int) -> None:
        """It is no longer watched, so its state would go stale."""
        self.mirror.pop(device, None)
        self._cut.pop(device, None)

    @property
    def drifted(self) -> bool:
        return any(replay.drifted_since is not None for replay in self.mirror.values())

    def with_source(self, journal: list[Row]) -> list[Row]:
        """Source is read now, while it still matches the code that runs."""
        frames = [row for row in journal if row[0] == "frames"]
        files = {row[2] for row in frames}
        for file in files:
            linecache.checkcache(file)
        lines = ((number, linecache.getline(file, line).strip()[:300]) for _, number, file, line, _ in frames)
        cells = self.cells.name_files(files) if self.cells else []
        return journal + [["source", number, text] for number, text in lines if text] + cells

    def resynchronise(self, device: int, state: Rows, time: int, dropped: int) -> None:
        """`state` is the truth at this point among the events. The first begins the device's recording."""
        replay = self.mirror.get(device)
        if device in self._cut:
            since = replay.drifted_since if replay else None
            if since is None and not dropped:
                return
            start = since or (replay.now if replay else self._cut[device])
            self.note([["gaps", device, start, time, dropped]])
            if dropped and not self._told_of_drops:
                self._told_of_drops = True
                say(f"{dropped:,} events came too fast and were dropped; the report marks each span that is inexact")
        self._cut.setdefault(device, time)
        if len(state) or replay:  # an idle device stays out of the recording until it is used
            self._restore(device, state, time)

    def _restore(self, device: int, state: Rows, time: int) -> None:
        self.mirror.restore(device, state, time)
        state = self.mirror[device].checkpoint()
        self._to_sinks(lambda sink: sink.checkpoint(device, state, time))

    def feed(self, events: Rows) -> None:
        if not len(events):
            return
        first_of = survey(events).first_of
        devices = [device for device in first_of if device in self._cut]
        for device in devices:
            if device not in self.mirror:
                self._restore(device, events[:0], int(events["time"][first_of[device]]) - MICROSECOND)
        self.mirror.feed(events)
        exact = compact(events, self.mirror)
        self._to_sinks(lambda sink: sink.events(exact, devices, self._position))
        for replay in self.mirror.values():
            if replay.totals.events > max(_HISTORY_KEPT, replay.live_blocks):
                replay.forget_history(0)
