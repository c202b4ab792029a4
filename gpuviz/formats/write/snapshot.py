"""Writes a memory snapshot that torch's memory_viz can open. Each device of each rank becomes one of its devices."""

from __future__ import annotations

import functools
import itertools
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from gpuviz.analysis.attribution.owners import owners_of
from gpuviz.analysis.blocks.lifetimes import FREE, layout_at
from gpuviz.analysis.prediction.allocator.settings import ties_in
from gpuviz.core import CPU, NEVER, Action, unsigned
from gpuviz.errors import GpuvizError
from gpuviz.session.run import Run
from gpuviz.session.tables.rows import DEFAULT_ORIGIN
from gpuviz.session.trace import Trace
from gpuviz.units import MIB

from .plain_trace import plain_events

MOST_EVENTS = 20_000_000
_STATES = ("active_allocated", "active_pending_free", "inactive")
Frames = Callable[[int], list[dict[str, Any]]]


def _frames_of(trace: Trace) -> Frames:
    @functools.cache
    def frame(file: str, line: int, function: str) -> dict[str, Any]:
        # Readers recognise a Python frame by its file name, which must end in .py or start with "<".
        return {"filename": f"<{file}>" if file.startswith("cell [") else file, "line": line, "name": function}

    @functools.cache
    def frames(owner: int) -> list[dict[str, Any]]:
        return [frame(line.file, line.line, line.function) for line in owners_of(trace)[owner].stack[::-1]]

    return frames


class _Tile(NamedTuple):
    """A block or a hole."""

    segment: int
    state: int
    address: int
    size: int
    requested: int
    owner: int


def _segments(trace: Trace, device: int, index: int, frames: Frames) -> list[dict[str, Any]]:
    layout = layout_at(trace, device, NEVER - 1)
    if layout is None:
        return []
    fields = (layout.blocks[name].tolist() for name in ("address", "size", "requested", "owner"))
    rows = map(_Tile, layout.segment_of.tolist(), layout.state.tolist(), *fields)
    segments = []
    for number, members in itertools.groupby(rows, key=lambda tile: tile.segment):
        segment, tiles = layout.segments[number], list(members)
        origin, size = trace.notes.origins.get(int(segment["origin"]), DEFAULT_ORIGIN), int(segment["size"])
        small = size == 2 * MIB or (segment["expandable"] and size % (20 * MIB) != 0)
        blocks = [
            {
                "address": unsigned(tile.address),
                "size": tile.size,
                "requested_size": tile.requested,
                "state": _STATES[tile.state],
                "frames": frames(tile.owner),
            }
            for tile in tiles
        ]
        segments.append(
            {
                "device": index,
                "address": unsigned(int(segment["address"])),
                "total_size": size,
                "allocated_size": sum(tile.size for tile in tiles if not tile.state),
                "active_size": sum(tile.size for tile in tiles if tile.state != FREE),
                "requested_size": sum(tile.requested for tile in tiles),
                "stream": unsigned(origin.stream),
                "segment_type": "small" if small else "large",
                "segment_pool_id": origin.pool_id,
                "is_expandable": bool(segment["expandable"]),
                "frames": [],
                "blocks": blocks,
            }
        )
    return segments


def _entries(trace: Trace, device: int, frames: Frames) -> list[dict[str, Any]]:
    entries, names = [], {int(action): action.name.lower() for action in Action}

    for events in plain_events(trace, device):
        fields = events[["action", "time", "address", "requested", "size", "owner", "origin"]].tolist()
        for action, time, address, requested, size, owner, number in fields:
            origin = trace.notes.origins.get(number, DEFAULT_ORIGIN)
            entries.append(
                {
                    "action": names[action],
                    "device_free" if action == Action.OOM else "addr": unsigned(address),
                    "size": requested,
                }
                | {
                    "block_size": size,
                    "stream": unsigned(origin.stream),
                    "pool_id": origin.pool_id,
                    "time_us": time // 1000,
                    "frames": frames(owner),
                }
            )
    return entries


def _annotations(trace: Trace) -> list[dict[str, Any]]:
    spans = [(s.title, s.start, s.end or trace.end) for s in trace.notes.ranges.values()]
    spans += [("Optimizer.step#step", start, end) for end, start in trace.notes.steps.rows[["time", "start"]].tolist()]
    edges = [(time, stage, name) for name, start, end in spans for time, stage in ((start, "START"), (end, "END"))]
    return [{"stage": stage, "name": name, "device": 0, "time_us": time // 1000} for time, stage, name in sorted(edges)]


def write(run: Run, path: Path) -> None:
    devices = [(trace, device) for trace in run.traces for device in trace.devices]
    if not devices:
        raise GpuvizError("there is no memory in this session to make a snapshot of")
    if (events := sum(trace.totals(device).events for trace, device in devices)) > MOST_EVENTS:
        raise GpuvizError(f"{events:,} events are too many for a snapshot; choose a time range or fewer ranks")
    first, _ = devices[0]
    if len(run.traces) == 1:  # With one rank, each GPU keeps its own index.
        devices = [(first, device) for device in range(max(first.devices) + 1)] + (
            [(first, CPU)] if first.has(CPU) else []
        )
    ours: dict[str, Any] = {"devices": [[trace.rank, device] for trace, device in devices], "ties": ties_in(first).name}
    ours["missing"] = run.missing
    snapshot: dict[str, Any] = {"gpuviz": ours}
    snapshot |= {"segments": [], "device_traces": [], "external_annotations": _annotations(first)}
    if first.notes.settings:
        snapshot["allocator_settings"] = {"PYTORCH_CUDA_ALLOC_CONF": first.notes.settings[-1].text}
    for index, (trace, device) in enumerate(devices):
        frames = _frames_of(trace)
        snapshot["segments"] += _segments(trace, device, index, frames)
        snapshot["device_traces"].append(_entries(trace, device, frames))
    with path.open("wb") as file:
        pickle.dump(snapshot, file, protocol=4)
