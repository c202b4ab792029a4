"""Reads the JSON that torch.profiler exports, from CUDA or ROCm, and gpuviz's own Perfetto traces."""

from __future__ import annotations

import itertools
import math
import re
from bisect import bisect_right
from typing import Any

import numpy as np

from gpuviz.core import CPU, Action
from gpuviz.core.array_types import Sizes, Times
from gpuviz.formats.read import nccl_names
from gpuviz.formats.read.builder import Builder, Call, GroupFacts, Memory, events_of, integer, text
from gpuviz.formats.read.builder import address as as_address
from gpuviz.formats.read.snapshots.reader import MOST_DEVICES
from gpuviz.session.file.collectives import Flag
from gpuviz.session.tables.facts import no_segments
from gpuviz.session.tables.rows import UNEXPLAINED, DeviceProperties, DeviceRow, Frame, Loss, Range
from gpuviz.session.tables.step_rows import DeviceStep, Step

from . import kineto_groups, totals
from .stacks import Stacks
from .step_parts import OPTIMIZER_STEP, StepParts

Event = dict[str, Any]
_KERNEL = re.compile(r"\b(?:nccl|rccl|msccl)\w*Kernel(\w*)", re.IGNORECASE)
_COUNTER = re.compile(r"(cpu|cuda:(\d\d?)) memory")


def recognises(document: Any) -> bool:
    if isinstance(document, list):
        return bool(document) and isinstance(document[0], dict) and "ph" in document[0]
    return isinstance(document, dict) and isinstance(document.get("traceEvents"), list)


def parts(document: Any) -> dict[int | None, Any]:
    """Split a trace by rank. The key is None if the trace does not name its rank."""
    document = {"traceEvents": document} if isinstance(document, list) else document
    if "gpuviz" in document:
        by_rank: dict[int | None, Any] = {}
        for event in document["traceEvents"]:
            by_rank.setdefault(integer(event["pid"]) - 1, document | {"traceEvents": []})["traceEvents"].append(event)
        return by_rank or {0: document}
    rank = (document.get("distributedInfo") or {}).get("rank")
    return {None if rank is None else integer(rank): document}


def _sizes(events: list[Event], key: str) -> Sizes:
    values = np.array([integer(event["args"].get(key, 0)) for event in events], np.int64)
    if np.abs(values).max(initial=0) >= 2**52:
        raise ValueError("a size is out of range")
    return values


def _addresses(reports: list[Event], sizes: list[int]) -> list[int]:
    """Each report's address. Old traces have none, so one is made up, and a free takes the last block of its size."""
    found, live = [], dict[int, list[int]]()
    unused = itertools.accumulate((abs(size) for size in sizes), initial=1 << 40)
    for report, size, made_up in zip(reports, sizes, unused, strict=False):
        if "Addr" in report["args"]:
            found.append(as_address(report["args"]["Addr"]))
        elif size < 0 and live.get(-size):
            found.append(live[-size].pop())
        else:
            found.append(made_up)
            if size > 0 and report["name"] == "[memory]":
                live.setdefault(size, []).append(made_up)
    return found


def _inputs(annotation: Event) -> Event:
    """The dtype and size on a backend's annotation. They are there only if the profiler recorded shapes."""
    arguments = annotation.get("args", {})
    if not arguments.get("Input Dims"):
        return {}
    count = sum(math.prod(map(integer, shape[:64])) for shape in arguments["Input Dims"])
    return {"dtype": (arguments.get("Input type") or [""])[0], "In msg nelems": count}


class _Annotations:
    """Finds the `nccl:` annotation above a kernel's launch. In an old trace, nothing else names the operation."""

    def __init__(self, events: list[Event]) -> None:
        self._by_thread: dict[tuple[Any, Any], list[Event]] = {}
        for event in sorted((e for e in events if text(e["name"]).startswith("nccl:")), key=lambda e: e["ts"]):
            self._by_thread.setdefault((event.get("pid"), event.get("tid")), []).append(event)

    def above(self, launch: Event) -> Event | None:
        events = self._by_thread.get((launch.get("pid"), launch.get("tid")), [])
        index = bisect_right(events, launch["ts"], key=lambda event: event["ts"]) - 1
        inside = index >= 0 and launch["ts"] <= events[index]["ts"] + events[index].get("dur", 0)
        return events[index] if inside and events[index]["name"] != "nccl:coalesced" else None


class _Reader:
    def __init__(self, document: Any, builder: Builder) -> None:
        self._builder, self._base = builder, integer(document.get("baseTimeNanoseconds", 0))
        # Kineto gives a peer's global rank, but gpuviz's first exports gave its place in the group.
        self._peers_are_global = document.get("gpuviz") != 1
        self._by_category: dict[str, list[Event]] = {}
        for event in document["traceEvents"]:
            if "ts" in event and event.get("ph") in ("X", "i", "I", "C"):
                self._by_category.setdefault(text(event.get("cat") or "").lower(), []).append(event)
        self._stacks = Stacks(builder.names, self._of("python_function", "cpu_op", "operator", "user_annotation"))

    def _of(self, *categories: str) -> list[Event]:
        return [event for category in categories for event in self._by_category.get(category, [])]

    def _time(self, event: Event, *, end: bool = False) -> int:
        time = (
            self._base + integer(round(event["ts"] * 1000)) + (integer(round(event.get("dur", 0) * 1000)) if end else 0)
        )
        return max(integer(time), 10**6)

    def _times(self, events: list[Event]) -> Times:
        return np.array([self._time(event) // 1000 * 1000 for event in events], np.int64)

    def read_memory(self) -> None:
        by_device: dict[int, list[Event]] = {}
        for event in self._of("cpu_instant_event", "", "memory"):
            if event.get("name") in ("[memory]", "[OutOfMemory]"):
                index = integer(event["args"].get("Device Id", -1)) if event["args"].get("Device Type") else CPU
                by_device.setdefault(min(max(index, CPU), MOST_DEVICES - 1), []).append(event)
            elif event["ph"] == "C" and (counter := _COUNTER.fullmatch(text(event["name"]))):
                by_device.setdefault(int(counter[2] or CPU), []).append(event)
        for device, events in by_device.items():
            if device not in self._builder.memory:  # A snapshot of the same device has more detail.
                events.sort(key=lambda event: event["ts"])
                self._builder.memory[device] = (self._from_counters if events[0]["ph"] == "C" else self._from_blocks)(
                    device, events
                )
                self._builder.notes.append(no_segments(device))

    def _unexplained(self) -> int:
        return self._builder.names.owner([Frame("", 0, UNEXPLAINED)])

    def _from_counters(self, device: int, counters: list[Event]) -> Memory:
        times = self._times(counters)
        allocated = totals.allocated_events(times, _sizes(counters, "allocated"), self._unexplained(), device)
        events = totals.interleaved(
            totals.reserved_events(times, _sizes(counters, "reserved") * (device >= 0), device), allocated
        )
        return Memory(events[:0], events)

    def _from_blocks(self, device: int, reports: list[Event]) -> Memory:
        """Each report has one block and the totals after it. Bytes in no reported block go in one placeholder block."""
        rows, explained, live, older, seen = [], [], dict[int, int](), [], set()
        total, sizes = 0, _sizes(reports, "Bytes").tolist()
        addresses, owners = _addresses(reports, sizes), self._stacks.owners(reports)
        self._stacks.note_shapes(reports, owners, sizes, on_gpu=device != CPU)
        for report, address, size, owner in zip(reports, addresses, sizes, owners, strict=True):
            if report["name"] == "[OutOfMemory]":
                rows.append((Action.OOM, 0, size, size, owner, 0))
            else:
                if size < 0 and address not in seen:
                    older.append((Action.ALLOC, address, -size, -size, 0, 0))
                    live[address] = -size
                seen.add(address)
                total += max(size, 0) - live.pop(address, 0)
                live |= {address: size} if size > 0 else {}
                rows.append(
                    (Action.ALLOC, address, size, size, owner, 0)
                    if size > 0
                    else (Action.FREE_COMPLETED, address, 0, 0, 0, 0)
                )
            explained.append(total)
        times, blocks, first = self._times(reports), events_of(rows, device), events_of(older, device)
        blocks["time"], index = times, np.arange(len(blocks))
        rest = np.maximum(_sizes(reports, "Total Allocated") - np.array(explained) - first["size"].sum(), 0)
        rests, at = totals.allocated_events(times, rest, self._unexplained(), device)
        # The placeholder shrinks before each block's event and grows after it, so that no false peak appears.
        grew = (np.diff(rest, prepend=0)[at] > 0) & (at > 0)
        held = _sizes(reports, "Total Reserved").clip(0)
        if not any("Total Reserved" in report["args"] for report in reports):
            held = np.array(explained) + first["size"].sum()
            self._builder.warnings.append(
                "its memory events have no totals, so reserved memory is unknown and is shown as allocated"
            )
        reserved = totals.reserved_events(times, held if device >= 0 else np.zeros_like(held), device)
        return Memory(
            first, totals.interleaved(reserved, (rests[~grew], at[~grew]), (blocks, index), (rests[grew], at[grew]))
        )

    def read_ranges(self) -> None:
        steps = []
        for number, event in enumerate(self._of("user_annotation")):
            name, start, end = text(event["name"]), self._time(event), self._time(event, end=True)
            if name.startswith(OPTIMIZER_STEP):
                steps.append(Step(end, start))
            elif not name.startswith(("Optimizer.", "nccl:", "gloo:", "FSDP::")):
                self._builder.notes.append(Range(-1 - number, "mark", name, start, end))
        for event in self._of("missing"):  # Only gpuviz's own exports have these.
            self._builder.notes.append(Loss(self._time(event), self._time(event, end=True), text(event["name"])))
        if known := [note for note in self._builder.notes if isinstance(note, Step)]:  # They are a snapshot's.
            if not any(isinstance(note, DeviceStep) for note in self._builder.notes):
                self._builder.notes += self._parts().of(sorted(known, key=lambda step: step.time))
        elif steps:
            self._read_steps(sorted(steps))

    def _parts(self) -> StepParts:
        spans = self._of("python_function", "cpu_op", "operator", "user_annotation")
        launches, work = self._of("cuda_runtime", "cuda_driver", "runtime"), self._of("kernel", "gpu_memcpy")
        return StepParts(spans, launches, work, lambda event: (self._time(event), self._time(event, end=True)))

    def _read_steps(self, steps: list[Step]) -> None:
        # An optimizer that wraps another opens its range twice.
        earliest = list(itertools.accumulate((step.start for step in reversed(steps)), min))[::-1]
        steps = [step for step, later in zip(steps, [*earliest[1:], math.inf], strict=True) if step.start < later]
        timed = self._parts().of(steps)
        self._builder.notes += [*steps, *timed]
        first = min([steps[0].start, *map(self._time, self._of("cpu_op", "operator"))])
        self._builder.stepped = [first, steps[-1].time, *(row.ended_at for row in timed[-1:])]

    def _described(self, event: Event, facts: Event, name: str) -> Call:
        group = text(facts.get("Process Group Name") or next(iter(self._builder.groups), "0"))
        dtype, width = nccl_names.dtype(text(facts.get("dtype") or ""))
        operation = nccl_names.operation(text(facts.get("Collective name") or name))
        call = Call(
            group,
            operation,
            integer(facts.get("Seq", 0)),
            self._time(event),
            self._time(event),
            self._time(event, end=True),
        )
        if operation != "barrier":
            call.dtype = dtype
            call.bytes = integer(facts.get("bytes", integer(facts.get("In msg nelems", 0)) * width))
            call.output_bytes = integer(facts.get("output_bytes", integer(facts.get("Out msg nelems", 0)) * width))
            if "bytes" not in facts and not (width and "Out msg nelems" in facts):
                call.flags |= Flag.UNSIZED
        call.stream, call.device = (
            integer(facts.get("stream") or 0),
            min(max(integer(facts.get("device", 0)), CPU), MOST_DEVICES),
        )
        known = self._builder.groups.get(group)
        if known is None or (not known.members and facts.get("Process Group Ranks")):
            members = kineto_groups.members(facts.get("Process Group Ranks"), facts.get("Group size"))
            description = text(facts.get("Process Group Description") or "") or None
            known = self._builder.groups[group] = (known or GroupFacts([], "nccl", description))._replace(
                members=members
            )
        call.peer = self._peer(facts, name, known.members)
        return call

    def _peer(self, facts: Event, name: str, members: list[int]) -> int:
        """The peer's place in the group, or -1 if it is unknown."""
        peer = facts.get("Dst Rank", facts.get("Src Rank"))
        if peer is None:
            return int(named[2]) if (named := nccl_names.PEERS.search(name)) else -1
        if self._peers_are_global:
            return members.index(peer) if peer in members else -1
        return min(max(integer(peer), -1), 2**20)

    def read_collectives(self) -> None:
        launches = {
            e["args"].get("correlation"): e for e in self._of("cuda_runtime", "cuda_driver", "runtime") if "args" in e
        }
        described = {
            e["args"].get("External id"): e["args"] for e in self._of("cpu_op") if e["name"] == "record_param_comms"
        }
        calls, callers, annotations = [], [], _Annotations(self._of("user_annotation", "cpu_op"))
        for event in self._of("kernel", "collective"):
            if (kernel := _KERNEL.search(text(event["name"]))) or event["cat"] == "collective":
                facts = described.get(event.get("args", {}).get("External id"), {}) | event.get("args", {})
                callers.append(launches.get(facts.get("correlation"), event))
                name = kernel[1] if kernel else event["name"]
                if annotation := annotations.above(callers[-1]):
                    name, facts = annotation["name"].removeprefix("nccl:"), _inputs(annotation) | facts
                calls.append(call := self._described(event, facts, name))
                call.issued_at = min(self._time(callers[-1]) - integer(facts.get("queued_ns", 0)), call.started_at)
                if facts.get("in_flight"):
                    call.ended_at = 0
        for event in self._of("user_annotation", "cpu_op"):
            if text(event["name"]).startswith("gloo:"):
                calls.append(call := self._described(event, _inputs(event) | {"device": CPU}, event["name"][5:]))
                call.flags |= Flag.ESTIMATED
                callers.append(event)
        for call, owner in zip(calls, self._stacks.owners(callers), strict=True):
            call.owner = owner
        self._builder.profiled += calls


def read(document: Any, builder: Builder) -> None:
    information = document.get("distributedInfo") or {}
    for group in information.get("pg_config") or []:
        facts = GroupFacts(
            kineto_groups.members(group.get("ranks"), group.get("pg_size")),
            text(information.get("backend") or ""),
            text(group.get("pg_desc") or ""),
        )
        builder.groups.setdefault(text(group["pg_name"]), facts)
    for device in document.get("deviceProperties") or []:
        total = integer(device.get("totalGlobalMem", 0)) or None
        properties = DeviceProperties(name=text(device.get("name", "")), total_memory=total)
        builder.notes.append(DeviceRow(integer(device["id"]), properties))
    if document.get("host_name"):
        builder.host = text(document["host_name"])
    builder.mode = builder.mode or "profiler"
    reader = _Reader(document, builder)
    reader.read_memory()
    reader.read_ranges()
    reader.read_collectives()
    if not builder.memory and not builder.profiled and "gpuviz" not in document:
        builder.warnings.append("it holds no memory events and no collectives; profile with profile_memory=True")
