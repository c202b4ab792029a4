"""Reads a memory snapshot from `torch.cuda.memory._snapshot()`, as written by any version of torch."""

from __future__ import annotations

import itertools
from operator import itemgetter
from typing import Any

import numpy as np

from gpuviz.core import EVENT, EXPANDABLE, PINNED, Action, Replay
from gpuviz.core.array_types import Addresses, Events, Integers, Numbers
from gpuviz.core.simulation import Ties
from gpuviz.formats.read.builder import UNTIMED_START, UNTIMED_TICK, Builder, events_of, integer, text
from gpuviz.formats.read.builder import address as as_address
from gpuviz.formats.read.stack_frames import StackReader
from gpuviz.formats.read.unpacking.documents import Refused
from gpuviz.session.tables.facts import info_rows
from gpuviz.session.tables.rows import Loss, Origin, PinnedSample, Range, SettingsRow
from gpuviz.session.tables.step_rows import Step
from gpuviz.units import MIB, format_size

from .first_state import rebuild

MOST_DEVICES = 127
_ACTIONS = {action.name.lower(): int(action) for action in Action if action < Action.CUT} | {"free": 2}
_OWNED = (Action.ALLOC, Action.SEGMENT_ALLOC, Action.SEGMENT_FREE, Action.SEGMENT_MAP, Action.SEGMENT_UNMAP, Action.OOM)


def recognises(document: Any) -> bool:
    if isinstance(document, list):
        return bool(document) and isinstance(document[0], dict) and "total_size" in document[0]
    return isinstance(document, dict) and isinstance(document.get("segments"), list)


def _column(entries: list[dict[str, Any]], key: str) -> Integers:
    is_address = key in ("addr", "stream")
    try:
        values = np.fromiter(map(itemgetter(key), entries), np.int64, len(entries))
    except (KeyError, TypeError, OverflowError):
        convert = as_address if is_address else integer
        values = np.fromiter((convert(entry.get(key) or 0) for entry in entries), np.int64, len(entries))
    if len(values) and not is_address and not 0 <= values.min() <= values.max() < 2**52:
        raise ValueError(f"a {key} is out of range")
    return values


def _apply_settings(events: Events, settings: dict[str, Any], expandable: bool) -> None:
    events["max_split_mib"] = min(max(integer(settings.get("max_split_size", -1)), 0) // MIB, 2**31)
    events["flags"] = EXPANDABLE * bool(settings.get("expandable_segments", expandable))
    if isinstance(by_size := settings.get("roundup_power2_divisions"), dict) and any(by_size.values()):
        divisions = np.array([min(max(integer(by_size.get(str(1 << n), 0)), 0), 128) for n in range(16)])
        events["divisions"] = divisions[np.clip(np.frexp(events["requested"])[1] - 21, 0, 15)]


class EntryReader:
    """Converts a snapshot's segments and trace entries into events."""

    def __init__(self, builder: Builder, settings: dict[str, Any], most_rows: int) -> None:
        self._builder, self._settings, self._room = builder, settings, most_rows
        self._stacks = StackReader(builder.names)

    def _spend(self, rows: int) -> None:
        """Count rows against the file's size, since a small pickle can refer to one long list many times."""
        self._room -= rows
        if self._room < 0:
            raise Refused("it describes more blocks than it could hold")

    def _origin(self, stream: Any, pool: Any) -> int:
        return self._builder.names.number(Origin, 0, as_address(stream or 0), *map(integer, (pool or (0, 0))[:2]))

    def state(self, device: int, segments: list[dict[str, Any]]) -> Events:
        rows = []
        for segment in segments:
            origin = self._origin(segment.get("stream"), segment.get("segment_pool_id"))
            address, size = as_address(segment["address"]), integer(segment["total_size"])
            rows.append(
                (
                    Action.SEGMENT_MAP if segment.get("is_expandable") else Action.SEGMENT_ALLOC,
                    address,
                    size,
                    size,
                    0,
                    origin,
                )
            )
            self._spend(1 + len(segment["blocks"]))
            for block in segment["blocks"]:
                address, size = as_address(block.get("address", address)), integer(block["size"])
                if text(block["state"]).startswith("active"):
                    past = (block.get("history") or [{}])[0]
                    requested = integer(block.get("requested_size") or past.get("real_size") or size)
                    owner = self._stacks.owner(block.get("frames") or past.get("frames"))
                    rows.append((Action.ALLOC, address, requested, size, owner, origin))
                    if block["state"] != "active_allocated":
                        rows.append((Action.FREE_REQUESTED, address, 0, 0, 0, 0))
                address += size
        state = events_of(rows, device)
        if len(state) and not 0 <= state["size"].min() <= state["size"].max() < 2**52:
            raise ValueError("a block is out of range")
        return state

    def events(self, device: int, entries: list[dict[str, Any]], last: Events) -> Events:
        self._spend(len(entries))
        events = np.zeros(len(entries), EVENT)
        names = map(itemgetter("action"), entries)
        events["action"] = np.fromiter(map(_ACTIONS.get, names, itertools.repeat(9)), np.uint8, len(entries))
        events["address"], events["requested"], events["device"] = (
            _column(entries, "addr"),
            _column(entries, "size"),
            device,
        )
        if entries and "block_size" in entries[0]:  # Only snapshots that gpuviz exported have this.
            events["size"] = _column(entries, "block_size")
        times = _column(entries, "time_us") * 1000 if entries and "time_us" in entries[-1] else events["time"]
        if len(entries) and not times.all():
            self._builder.untimed, times = True, UNTIMED_START + np.arange(len(entries)) * UNTIMED_TICK
        events["time"] = np.maximum.accumulate(times)
        for index in np.flatnonzero(events["action"] == Action.OOM).tolist():
            events["address"][index] = integer(entries[index].get("device_free") or 0)
        owned = np.flatnonzero(np.isin(events["action"], _OWNED))
        owning = [entries[index] for index in owned.tolist()]
        events["owner"][owned] = [self._stacks.owner(entry.get("frames")) for entry in owning]
        if self._stacks.saw_python and device >= 0:  # Only autograd's threads have no Python frames.
            nameless = owned[events["owner"][owned] == 0]
            events["owner"][nameless] = self._builder.names.owner([], None, "backward")
        # A freed block needs no origin, since its segment has one. A freed segment does, to rebuild the first state.
        placed = np.flatnonzero(
            (events["action"] != Action.FREE_COMPLETED) & (events["action"] != Action.FREE_REQUESTED)
        )
        events["origin"][placed] = self._origins(
            [entries[index] for index in placed.tolist()], events["address"][placed], last
        )
        _apply_settings(
            events, self._settings, bool(np.isin(np.append(last["action"], events["action"]), [5, 6]).any())
        )
        return events

    def _origins(self, entries: list[dict[str, Any]], addresses: Addresses, last: Events) -> Numbers:
        streams, index = np.unique(_column(entries, "stream"), return_inverse=True)
        if entries and "pool_id" in entries[0]:
            pools = list(map(tuple, map(itemgetter("pool_id"), entries)))
            keys = list(zip(streams[index].tolist(), pools, strict=True))
            numbers = {key: self._origin(*key) for key in set(keys)}
            return np.array([numbers[key] for key in keys], np.uint32)
        # Older traces name no pool, so it is taken from the segment at that address, if that still exists.
        origins = np.array([self._origin(stream, None) for stream in streams.tolist()], np.uint32)[index]
        segments = np.sort(last[last["action"] >= Action.SEGMENT_ALLOC], order="address")
        if len(segments) and len(entries):
            inside = segments[np.maximum(np.searchsorted(segments["address"], addresses, "right") - 1, 0)]
            stream_of = {note.number: note.stream for note in self._builder.names.notes if isinstance(note, Origin)}
            stream = np.array([stream_of.get(n, -1) for n in range(max(stream_of) + 1)])[inside["origin"]]
            same = (
                (addresses >= inside["address"])
                & (addresses < inside["address"] + inside["size"])
                & (stream == streams[index])
            )
            origins = np.where(same, inside["origin"], origins)
        return origins

    def read(self, device: int, segments: list[dict[str, Any]], entries: list[dict[str, Any]], complete: bool) -> None:
        """`complete` says that the trace begins with nothing allocated, so that `segments` are not needed."""
        last = self.state(device, segments)
        events = self.events(device, entries, last)
        if not len(last) and (events["action"] == Action.SNAPSHOT).all():
            return
        memory, excess = rebuild(device, last, events)
        if complete or device == PINNED:
            memory = memory._replace(last_state=None)
        if memory.last_state is not None:
            self._builder.warnings.append(
                "its events do not add up to its final state, so totals before the end are inexact"
            )
        if excess and device >= 0:
            self._builder.warnings.append(
                f"it contradicts itself: up to {format_size(excess)} more is allocated than its segments hold, "
                "so its figures cannot be trusted"
            )
        self._builder.memory[device] = memory


def _pinned_counters(builder: Builder) -> None:
    """Derive the pinned counters from the trace. Replay does not track host segments, so they are summed here."""
    first, events, _ = builder.memory[PINNED]
    segment = (events["action"] == Action.SEGMENT_ALLOC).astype(int) - (events["action"] == Action.SEGMENT_FREE)
    at_first = first["size"][first["action"] == Action.SEGMENT_ALLOC]
    held, blocks = at_first.sum() + np.cumsum(segment * events["requested"]), len(at_first) + np.cumsum(segment)
    replay = Replay(PINNED)
    replay.restore(first, 1)
    change = (events["action"] == Action.ALLOC).astype(int) - (events["action"] == Action.FREE_REQUESTED)
    in_use = replay.totals.allocated + np.cumsum(change * events["size"])
    rows = list(zip(*(column.tolist() for column in (events["time"], held, in_use, blocks)), strict=True))
    rows = rows or [(builder.seen_at or UNTIMED_START, int(at_first.sum()), replay.totals.allocated, len(at_first))]
    builder.notes += [PinnedSample(time, size, used, count, None, None, size) for time, size, used, count in rows]
    builder.notes += info_rows(saw_every_pin=True)


def _annotations(annotations: list[dict[str, Any]], builder: Builder) -> None:
    begun: dict[str, list[int]] = {}
    steps: list[Step] = []
    for number, annotation in enumerate(annotations):
        name, time = text(annotation.get("name", "")), integer(annotation.get("time_us", 0)) * 1000
        if annotation.get("stage") == "START":
            begun.setdefault(name, []).append(time)
        elif begun.get(name) and name.startswith("Optimizer.step#"):
            start = begun[name].pop()
            if not begun[name]:  # An optimizer that wraps another opens the range twice.
                steps.append(Step(integer(time), start))
        elif begun.get(name) and not name.startswith(("Optimizer.", "nccl:", "FSDP::")):
            builder.notes.append(Range(number, "mark", name, begun[name].pop(), integer(time)))
    builder.notes += sorted(steps)


def _ties(settings: dict[str, Any], traces: list[Any]) -> Ties:
    """Infer how the allocator chose between equal free blocks, from keys that torch added in the same versions."""
    if "max_cached_size" in settings:  # 2.13
        return Ties.OLDEST_SEGMENT
    if any("pool_id" in entries[0] for entries in traces if entries):  # 2.12
        return Ties.OLDEST_BLOCK
    return Ties.LOWEST_ADDRESS


def parts(document: Any) -> dict[int | None, Any]:
    """Split a snapshot by rank. Only one that gpuviz exported names ranks, so for any other the key is None."""
    devices = document.get("gpuviz", {}).get("devices") if isinstance(document, dict) else None
    return dict.fromkeys((integer(rank) for rank, _ in devices), document) if devices else {None: document}


def read(document: Any, builder: Builder, rank: int, most_rows: int) -> None:
    document = {"segments": document} if isinstance(document, list) else document
    settings, traces = document.get("allocator_settings") or {}, document.get("device_traces") or []
    by_device: dict[int, list[Any]] = {}
    for segment in document["segments"]:
        by_device.setdefault(integer(segment.get("device", 0)), []).append(segment)
    indices = sorted(by_device.keys() | {index for index, entries in enumerate(traces) if entries})
    ours = document.get("gpuviz", {}).get("devices")
    reader = EntryReader(builder, settings, most_rows)
    for index in indices:
        owner, device = ours[index] if ours else (rank, index)
        if not -1 <= integer(device) < MOST_DEVICES or index < 0:
            raise ValueError("a device is out of range")
        if owner == rank:
            reader.read(device, by_device.get(index, []), traces[index] if index < len(traces) else [], device < 0)
    if document.get("host_segments") or document.get("host_traces"):
        reader.read(PINNED, document.get("host_segments") or [], document.get("host_traces") or [], False)
    if PINNED in builder.memory:
        _pinned_counters(builder)
    if not builder.untimed:
        _annotations(document.get("external_annotations") or [], builder)
    configured = next((value for key, value in settings.items() if text(key).endswith("ALLOC_CONF")), "")
    if settings:
        builder.notes.append(SettingsRow(0, text(configured)))
    ties = text(document["gpuviz"].get("ties", "")) if ours else _ties(settings, traces).name
    builder.notes += info_rows(ties=ties)
    builder.notes += [Loss(0, 0, text(message)) for message in document.get("gpuviz", {}).get("missing", [])[:100]]
    builder.mode = "snapshot"
