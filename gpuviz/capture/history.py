"""PyTorch's own history, read at intervals: for where the native tracker cannot be built.

Each read returns the whole ring. Entries have no numbers, so a read is joined to the last by that one's final entries.
"""

from __future__ import annotations

import time
from bisect import bisect_left
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from ..core import Action
from ..formats.draft import Draft
from ..formats.snapshot import EntryReader
from .counters import devices_in_use, statistics
from .pipeline import Pipeline

RING_ENTRIES = 1 << 16
_BUDGET = 0.1  # of the job's time, unless the ring would wrap
_OVERLAP = 16
_CLOCK_ERROR_US = 50_000  # torch converts its times anew for each read

Entry = dict[str, Any]


def _identity(entry: Entry) -> tuple[Any, ...]:
    return entry["action"], entry.get("addr"), entry["size"]


@dataclass
class _Device:
    tail: list[Entry] = field(default_factory=list)
    length: int = 0
    counted: int = 0  # events by the allocator's counters, at the last read
    segments: list[Entry] | None = None  # as at the mark that the last read left after its own entries
    lost: int | None = 0  # None while in step

    def new_entries(self, entries: list[Entry]) -> list[Entry] | None:
        """None if some are missing."""
        if not self.tail:
            return entries
        wanted, last_time = list(map(_identity, self.tail)), self.tail[-1]["time_us"]
        first, last = (
            bisect_left(entries, last_time + error, key=lambda entry: entry["time_us"])
            for error in (-_CLOCK_ERROR_US, _CLOCK_ERROR_US)
        )

        def doubt(end: int) -> tuple[bool, bool, int]:  # a loop repeats itself, but our read left a mark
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


class History:
    def __init__(self, torch: ModuleType) -> None:
        self._torch, self._draft = torch, Draft()
        self._devices: dict[int, _Device] = {}
        self._names_sent, self._not_before = 0, 0.0
        self._ours = False
        self._turn_on()
        self._first_read: Any = self._snapshot()  # the state from which the recording starts

    def _turn_on(self) -> None:
        """A history that the program already keeps is read as it is."""
        if not self._torch._C._cuda_isHistoryEnabled():
            self._torch.cuda.memory._record_memory_history(stacks="python", context="alloc", max_entries=RING_ENTRIES)
            self._ours = True

    def _snapshot(self) -> dict[str, Any]:
        return self._torch.cuda.memory._snapshot()

    def close(self) -> None:
        if self._ours:
            self._torch.cuda.memory._record_memory_history(None)

    def _counted(self, device: int) -> int:
        found = statistics(self._torch, device)
        blocks = found["allocation"]["all"]
        others = found["num_device_alloc"] + found["num_device_free"] + found["num_ooms"]
        return blocks["allocated"] + blocks["freed"] + found["active"]["all"]["freed"] + others

    def _unread(self) -> int:
        known = {device: state.counted for device, state in self._devices.items()}
        return max((abs(self._counted(d) - known.get(d, 0)) for d in devices_in_use(self._torch)), default=0)

    def glance(self) -> bool:
        return self._torch.cuda.is_initialized() and self._unread() > RING_ENTRIES // 3

    def drain(self, pipeline: Pipeline, *, urgent: bool) -> None:
        if not self._torch.cuda.is_initialized():
            return
        began, first, self._first_read = time.monotonic(), self._first_read, None
        if first:
            self._read(first, pipeline)
        elif not self._unread() or not (urgent or began >= self._not_before or self.glance()):
            return
        self._turn_on()
        for _ in range(2):  # after a gap, the second read finds where the first one's state belongs
            counted = {device: self._counted(device) for device in devices_in_use(self._torch)}
            self._read(self._snapshot(), pipeline, counted)
            if all(state.lost is None for state in self._devices.values()):
                break
        self._not_before = began + (time.monotonic() - began) / _BUDGET

    def _read(self, snapshot: dict[str, Any], pipeline: Pipeline, counted: dict[int, int] | None = None) -> None:
        reader = EntryReader(self._draft, snapshot["allocator_settings"], 1 << 60)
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
        # Where entries name no pool, the segments do.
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
        rows, self._names_sent = self._draft.names.rows[self._names_sent :], len(self._draft.names.rows)
        pipeline.note(pipeline.with_source(rows))
