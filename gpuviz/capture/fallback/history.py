"""Polls PyTorch's own memory history, for machines on which the native tracker cannot be built.

Each read returns PyTorch's whole ring buffer. Its entries are not numbered, so the new ones are found by searching for
the last entries of the previous read.
"""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from gpuviz.capture import process_changes, torch_internals
from gpuviz.capture.pipeline import Pipeline
from gpuviz.capture.source import Source
from gpuviz.capture.torch_internals import devices_with_context, memory_snapshot, memory_statistics
from gpuviz.core import Action
from gpuviz.formats.read.builder import Builder
from gpuviz.formats.read.snapshots.reader import EntryReader
from gpuviz.throttle import Throttle

RING_ENTRIES = 1 << 16
_BUDGET = 0.1  # The share of the job's time to spend reading. It is exceeded if the ring would wrap.
_OVERLAP = 16
_CLOCK_ERROR_US = 50_000  # An entry's time can differ by this much between two reads.

Entry = dict[str, Any]


def _identity(entry: Entry) -> tuple[Any, ...]:
    return entry["action"], entry.get("addr"), entry["size"]


@dataclass
class _Device:
    tail: list[Entry] = field(default_factory=list)
    length: int = 0
    counted: int = 0  # How many events the allocator's counters showed at the last read.
    segments: list[Entry] | None = None  # The state at the last read, which left a "snapshot" entry behind it.
    lost: int | None = 0  # Events missed since the last good read, or None if the reads have joined up.

    def new_entries(self, entries: list[Entry]) -> list[Entry] | None:
        """The entries added since the last read. None if the ring has wrapped and some are lost."""
        if not self.tail:
            return entries
        wanted, last_time = list(map(_identity, self.tail)), self.tail[-1]["time_us"]
        first, last = (
            bisect_left(entries, last_time + error, key=lambda entry: entry["time_us"])
            for error in (-_CLOCK_ERROR_US, _CLOCK_ERROR_US)
        )

        def doubt(end: int) -> tuple[bool, bool, int]:
            """A loop repeats its entries, so prefer the match that our own "snapshot" entry follows."""
            marked = end < len(entries) and entries[end]["action"] == "snapshot"
            return not marked, end != self.length, abs(entries[end - 1]["time_us"] - last_time)

        ends = [
            end
            for end in range(max(first, len(wanted)), min(last, len(entries), self.length) + 1)
            if _identity(entries[end - 1]) == wanted[-1]
        ]
        for end in sorted(ends, key=doubt):
            if list(map(_identity, entries[end - len(wanted) : end])) == wanted:
                return entries[end:]
        return None


class History(Source):
    def __init__(self, torch: ModuleType) -> None:
        self._torch, self._builder = torch, Builder()
        self._devices: dict[int, _Device] = {}
        self._names_sent, self._throttle = 0, Throttle(_BUDGET)
        self._ours = False
        self._turn_on()
        self._first_read: Any = memory_snapshot(torch)  # The state from which the recording starts.

    def _turn_on(self) -> None:
        """Start the history, unless the job already keeps one of its own."""
        if not torch_internals.is_recording_history(self._torch):
            torch_internals.start_history(self._torch, RING_ENTRIES)
            self._ours = True
            process_changes.applied("memory_history")

    def disown(self) -> None:
        self._ours = False

    def stop(self) -> None:
        if self._ours:
            self._ours = False
            torch_internals.stop_history(self._torch)
            process_changes.undone("memory_history")

    def _counted(self, device: int) -> int:
        found = memory_statistics(self._torch, device)
        blocks = found["allocation"]["all"]
        others = found["num_device_alloc"] + found["num_device_free"] + found["num_ooms"]
        return blocks["allocated"] + blocks["freed"] + found["active"]["all"]["freed"] + others

    def _unread(self) -> int:
        known = {device: state.counted for device, state in self._devices.items()}
        return max((abs(self._counted(d) - known.get(d, 0)) for d in devices_with_context(self._torch)), default=0)

    def is_filling_up(self) -> bool:
        return self._torch.cuda.is_initialized() and self._unread() > RING_ENTRIES // 3

    def drain(self, pipeline: Pipeline, *, urgent: bool) -> None:
        if not self._torch.cuda.is_initialized():
            return
        first, self._first_read = self._first_read, None
        if first:
            self._read(first, pipeline)
        elif not self._unread() or not (urgent or self._throttle.due or self.is_filling_up()):
            return
        self._turn_on()
        with self._throttle.running():
            for _ in range(2):  # After a gap, a second read shows where the first one's state belongs.
                counted = {device: self._counted(device) for device in devices_with_context(self._torch)}
                self._read(memory_snapshot(self._torch), pipeline, counted)
                if all(state.lost is None for state in self._devices.values()):
                    break

    def _read(self, snapshot: dict[str, Any], pipeline: Pipeline, counted: dict[int, int] | None = None) -> None:
        reader = EntryReader(self._builder, snapshot["allocator_settings"], 1 << 60)
        for device, entries in enumerate(snapshot["device_traces"]):
            state = self._devices.setdefault(device, _Device())
            segments = [segment for segment in snapshot["segments"] if segment["device"] == device]
            now_counted = (counted or {}).get(device, state.counted)
            new = state.new_entries(entries) if state.segments is not None else []
            mark = next((i for i, entry in enumerate(new or ()) if entry["action"] == "snapshot"), None)
            if new is not None and mark is not None:
                self._pass_on(reader, pipeline, device, new, mark, segments)
            elif state.segments is not None:
                state.lost = (state.lost or 0) + max(abs(now_counted - state.counted), 1)
            state.tail, state.length, state.counted = entries[-_OVERLAP:], len(entries), now_counted
            state.segments = segments

    def _pass_on(
        self, reader: EntryReader, pipeline: Pipeline, device: int, new: list[Entry], mark: int, segments: list[Entry]
    ) -> None:
        state = self._devices[device]
        assert state.segments is not None
        # The segments are passed because older entries do not name their pool.
        events = reader.events(device, new, reader.state(device, [segment | {"blocks": []} for segment in segments]))
        check = events[mark : mark + 1]
        check["action"], check["requested"] = Action.CHECK, sum(s["allocated_size"] for s in state.segments)
        check["size"] = sum(segment["total_size"] for segment in state.segments)
        self._send_names(pipeline)
        if state.lost is None:
            pipeline.feed(events[: mark + 1].copy())
        if state.lost is not None or pipeline.drifted:
            rows = reader.state(device, state.segments)
            self._send_names(pipeline)
            pipeline.resynchronise(device, rows, int(check["time"][0]), state.lost or 0)
        state.lost = None
        pipeline.feed(events[mark + 1 :])

    def _send_names(self, pipeline: Pipeline) -> None:
        notes, self._names_sent = self._builder.names.notes[self._names_sent :], len(self._builder.names.notes)
        pipeline.note(pipeline.with_source(notes))
