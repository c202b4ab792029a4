"""Writes a trace in Chrome's JSON format, which Perfetto opens: a process for each rank, on the run's clock."""

from __future__ import annotations

import heapq
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpuviz.analysis.attribution.owners import owners_of
from gpuviz.analysis.ranks.calls.clocks import offsets, run_start
from gpuviz.analysis.report.tables.collectives import as_table
from gpuviz.core import NEVER
from gpuviz.session.file.mirror import device_name
from gpuviz.session.run import Run
from gpuviz.session.trace import Trace

MOST_LEVELS = 1 << 21  # For a whole run. Above this, memory is downsampled in a way that keeps its peaks.
Event = dict[str, Any]


class _Process:
    def __init__(self, trace: Trace, zero: int, bins: int) -> None:
        self._trace, self._zero, self._bins = trace, zero, bins
        self._tracks: dict[tuple[str, int], int] = {}

    def _event(self, phase: str, name: str, time: int, **more: Any) -> Event:
        return {
            "ph": phase,
            "name": name,
            "ts": (time - self._zero) / 1000,
            "pid": self._trace.rank + 1,
            "tid": 0,
            **more,
        }

    def _slices(self, track: str, category: str, spans: list[tuple[int, int, str, Event]]) -> Iterator[Event]:
        """Slices on one track must not overlap, so each takes the first row that is free."""
        busy: list[tuple[int, int]] = []
        for start, end, index in sorted((start, end, index) for index, (start, end, *_) in enumerate(spans)):
            *_, name, arguments = spans[index]
            free_at, row = busy[0] if busy else (start + 1, 0)
            if free_at <= start:
                heapq.heappop(busy)
            else:
                row = len(busy)
            heapq.heappush(busy, (end, row))
            if (track, row) not in self._tracks:
                self._tracks[track, row] = len(self._tracks) + 1
                yield self._event("M", "thread_name", self._zero, tid=len(self._tracks), args={"name": track})
            yield self._event(
                "X", name, start, cat=category, dur=(end - start) / 1000, tid=self._tracks[track, row], args=arguments
            )

    def _memory(self, device: int) -> Iterator[Event]:
        trace, name = self._trace, f"{device_name(device)} memory"
        starts, chunks = trace.chunks(device)
        for start, chunk in zip(starts, chunks, strict=True):
            replay, bins = trace.replay(chunk, device), self._bins // len(chunks) + 1
            if replay:
                levels = replay.levels() if replay.totals.events <= bins else replay.sample(start, replay.now, bins)
            else:
                levels = (chunk.overviews or {})[device].levels
            for time, allocated, reserved in levels.tolist():
                yield self._event("C", name, time, cat="memory", args={"allocated": allocated, "reserved": reserved})

    def _collectives(self) -> Iterator[Event]:
        trace, by_group = self._trace, dict[str, list[tuple[int, int, str, Event]]]()
        calls = trace.collectives.between(0, NEVER)
        for row in as_table(calls, trace.notes, owners_of(trace), trace.rank, 0).to_pylist():
            start, members = (
                row["started_at"] or row["issued_at"],
                list(trace.notes.members(row["group"])),
            )
            facts = {
                name: row[name]
                for name in ("bytes", "output_bytes", "dtype", "stream", "estimated", "error", "file", "line")
            }
            facts |= {"Process Group Name": row["group"], "Seq": row["sequence"], "queued_ns": start - row["issued_at"]}
            facts |= {"Process Group Ranks": str(members) if row["group"] not in by_group else None}
            facts |= {"Dst Rank": row["peer"]}
            facts |= {"in_flight": (row["ended_at"] is None and row["started_at"] is not None) or None}
            end = row["ended_at"] or (trace.end if facts["in_flight"] else start)
            by_group.setdefault(row["group"], []).append(
                (start, end, row["operation"], {k: v for k, v in facts.items() if v is not None})
            )
        for group, spans in by_group.items():
            yield from self._slices(f"group {group}", "collective", spans)

    def events(self) -> Iterator[Event]:
        trace, notes = self._trace, self._trace.notes
        yield self._event("M", "process_name", self._zero, args={"name": f"rank {trace.rank}"})
        for device in trace.devices:
            yield from self._memory(device)
        for time, held in notes.pinned.rows[["time", "held"]].tolist():
            yield self._event("C", "pinned host", time, cat="memory", args={"held": held})
        for oom in notes.ooms:
            facts = {"bytes": oom.requested, "where": owners_of(trace)[oom.owner].place}
            yield self._event("i", "out of memory", oom.time, cat="memory", s="p", args=facts)
        ranges: list[tuple[int, int, str, Event]] = [
            (s.start, s.end or trace.end, s.title, {}) for s in notes.ranges.values()
        ]
        ranges += [
            (start, end, "Optimizer.step#step", {}) for end, start in notes.steps.rows[["time", "start"]].tolist()
        ]
        yield from self._slices("ranges", "user_annotation", ranges)
        yield from self._slices(
            "Python", "gc", [(start, end, "garbage collection", {}) for end, start in notes.pauses.rows.tolist()]
        )
        yield from self._slices("missing", "missing", [(*loss, {}) for loss in trace.damage.all_losses()])
        yield from self._collectives()


def write(run: Run, path: Path) -> None:
    ahead = offsets(run)
    base = run_start(run) // 1000 * 1000
    with path.open("w", encoding="utf-8") as file:
        file.write(f'{{"gpuviz":2,"displayTimeUnit":"ms","baseTimeNanoseconds":{base},"traceEvents":[')
        processes = (_Process(trace, base + ahead[trace.rank], MOST_LEVELS // len(run.traces)) for trace in run.traces)
        for number, event in enumerate(event for process in processes for event in process.events()):
            file.write((",\n" if number else "") + json.dumps(event, separators=(",", ":")))
        file.write("]}\n")
