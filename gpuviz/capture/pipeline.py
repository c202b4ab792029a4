"""Replays the sources' events to find each block's exact size, and hands the results to recordings and hooks."""

from __future__ import annotations

import linecache
from collections.abc import Callable, Sequence
from typing import Protocol

from gpuviz.core import compact, survey
from gpuviz.core.array_types import Events
from gpuviz.session.file.collectives import Calls
from gpuviz.session.file.columns import MICROSECOND
from gpuviz.session.file.mirror import Mirror
from gpuviz.session.tables.notes import Notes
from gpuviz.session.tables.rows import CellFileRow, FrameRow, Gap, KeyedNote, Note, Range, SourceRow
from gpuviz.session.tables.step_rows import Call, Step
from gpuviz.terminal import say

from .cells import Cells
from .excerpts import Excerpts

_HISTORY_KEPT = 1 << 15


class Sink(Protocol):
    def checkpoint(self, device: int, state: Events, time: int) -> None: ...
    def events(self, events: Events, devices: list[int], position: int) -> None: ...
    def notes(self, notes: Sequence[Note]) -> None: ...
    def collectives(self, rows: Calls) -> None: ...


class Pipeline:
    def __init__(self, to_sinks: Callable[[Callable[[Sink], None]], None]) -> None:
        self.mirror = Mirror()
        self.names = Notes(most_marks=0)
        self.cells: Cells | None = None
        self.steps = 0  # Optimizer steps so far.
        self.calls = self.ooms = 0  # Rows of `calls`, and OOMs, so far.
        self.wants_census = False  # It is set when the job's models are about to go, and cleared once they are noted.
        self.wants_children = False  # Likewise, when a reader wants the child processes measured now.
        self._to_sinks = to_sinks
        self._excerpts = Excerpts()
        self._told_of_drops = False
        self._cut: dict[int, int] = {}  # When each device's first snapshot was taken. Earlier events are ignored.

    def note(self, notes: Sequence[Note]) -> None:
        if notes:
            self.names.apply(note for note in notes if isinstance(note, KeyedNote | Range))
            self.steps += sum(isinstance(note, Step) for note in notes)
            self.calls += sum(isinstance(note, Call) for note in notes)
            self._to_sinks(lambda sink: sink.notes(notes))

    def collectives(self, calls: Calls) -> None:
        if len(calls):
            self._to_sinks(lambda sink: sink.collectives(calls))

    def forget(self, device: int) -> None:
        """Drop the state of a device that is no longer watched, since it would go stale."""
        self.mirror.pop(device, None)
        self._cut.pop(device, None)

    @property
    def drifted(self) -> bool:
        return any(replay.drifted_since is not None for replay in self.mirror.values())

    def with_source(self, notes: list[Note]) -> list[Note]:
        """Add the source text of each new frame. It is read now, before the file can be edited."""
        frames = [note for note in notes if isinstance(note, FrameRow)]
        files = {frame.file for frame in frames}
        for file in files:
            linecache.checkcache(file)
        lines = (SourceRow(each.number, linecache.getline(each.file, each.line).strip()[:300]) for each in frames)
        cells = self.cells.name_files(files) if self.cells else []
        # A cell is recorded whole.
        in_cells = {*self.names.cell_files, *(row.file for row in cells if isinstance(row, CellFileRow))}
        excerpts = self._excerpts.around([frame for frame in frames if frame.file not in in_cells])
        return [*notes, *(line for line in lines if line.text), *excerpts, *cells]

    def resynchronise(self, device: int, state: Events, time: int, dropped: int) -> None:
        """Take `state`, from a snapshot, as the device's true state at this point. The first call starts the device."""
        replay = self.mirror.get(device)
        if device in self._cut:
            since = replay.drifted_since if replay else None
            if since is None and not dropped:
                return
            start = since or (replay.now if replay else self._cut[device])
            self.note([Gap(device, start, time, dropped)])
            if dropped and not self._told_of_drops:
                self._told_of_drops = True
                say(f"{dropped:,} events came too fast and were dropped; the report marks each span that is inexact")
        self._cut.setdefault(device, time)
        if len(state) or replay:  # An idle device stays out of the recording until it is used.
            self._restore(device, state, time)

    def _restore(self, device: int, state: Events, time: int) -> None:
        self.mirror.restore(device, state, time)
        state = self.mirror[device].checkpoint()
        self._to_sinks(lambda sink: sink.checkpoint(device, state, time))

    def feed(self, events: Events, position: int = 0) -> None:
        """`position` is that of the tracker's ring after these events, if they come from it."""
        if not len(events):
            return
        first_of = survey(events).first_of
        devices = [device for device in first_of if device in self._cut]
        for device in devices:
            if device not in self.mirror:
                self._restore(device, events[:0], int(events["time"][first_of[device]]) - MICROSECOND)
        self.mirror.feed(events)
        exact = compact(events, self.mirror)
        self._to_sinks(lambda sink: sink.events(exact, devices, position))
        for replay in self.mirror.values():
            if replay.totals.events > max(_HISTORY_KEPT, replay.live_blocks):
                replay.forget_history(0)
