"""A device's history for the exported page, where widgets/page/history.js reads it.

Times are nanoseconds from the zero of the axis. A table is a dictionary of columns.
"""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from gpuviz.analysis.arrays import distinct_rows
from gpuviz.analysis.attribution.by_owner import call_path
from gpuviz.analysis.attribution.module_names import layer_of
from gpuviz.analysis.attribution.owners import GROUPINGS
from gpuviz.analysis.attribution.roles import roles_of
from gpuviz.analysis.attribution.shapes import tensors_of
from gpuviz.analysis.blocks import timeline
from gpuviz.analysis.blocks.ledger import driver_at, outside_torch
from gpuviz.analysis.ranks.calls import buffers
from gpuviz.core import BLOCK, NEVER, SPAN, select
from gpuviz.core.array_types import Blocks, Indexes, Integers, OwnerNumbers, RoleNumbers, Spans
from gpuviz.session.file.collectives import Flag, has
from gpuviz.session.trace import Trace
from gpuviz.views.panels.details import code_link, owner_details, private_pool, stream_name
from gpuviz.views.panels.memory.segment_shapes import heading
from gpuviz.views.panels.memory.segments import why_no_segments
from gpuviz.views.panels.memory.timeline import caption
from gpuviz.views.state.capacity import capacity
from gpuviz.views.state.one_step import one_step
from gpuviz.views.state.scene import Scene

ENVELOPE_BINS = 4096
MOST_SAMPLES = MOST_CALLS = 20_000
_FAR_FUTURE = 2**52  # JavaScript's numbers are exact up to here.


def _exact_in_js(values: Integers) -> Integers:
    return values.astype(np.int64) % _FAR_FUTURE


def _kept_blocks(trace: Trace, device: int, most: int, moments: list[int]) -> tuple[Blocks, RoleNumbers, Spans, int]:
    """The blocks to keep, their roles, the segments, and how many blocks were left out.

    The smallest and briefest blocks are left out first, but never one that is held at any of `moments`.
    """
    (starts, chunks), share = trace.chunks(device), min(3 * most / max(trace.totals(device).events, 1), 1)
    blocks, roles, spans, left_out = [np.zeros(0, BLOCK)], [np.zeros(0, np.int32)], [np.zeros(0, SPAN)], 0
    for chunk, start, end, following in zip(chunks, starts, [*starts[1:], NEVER], [*chunks[1:], None], strict=True):
        if (replay := trace.replay(chunk, device)) is None:
            continue
        (rows, role), segments = roles_of(trace).of_replay(replay), replay.spans()
        segments["start"], segments["end"] = np.maximum(segments["start"], start), np.minimum(segments["end"], end)
        if following and following.offset:  # Blocks that are still held will be in the next chunk too.
            rows, role = select(rows, ended := rows["freed_at"] != NEVER), role[ended]
        elif following:
            rows = rows.copy()
            rows["freed_at"], rows["free_requested_at"] = (
                np.minimum(rows[name], end) for name in ("freed_at", "free_requested_at")
            )
        weight = rows["size"] * (np.minimum(rows["freed_at"], trace.end) - rows["allocated_at"] + 1.0)
        kept = (rows["freed_at"] == NEVER) | (share == 1)
        kept[np.argsort(-weight)[: int(len(rows) * share)]] = True
        times = np.array(sorted(moments), np.int64)
        kept |= np.searchsorted(times, rows["allocated_at"], "left") < np.searchsorted(times, rows["freed_at"], "left")
        blocks.append(select(rows, kept))
        roles.append(role[kept])
        spans.append(segments)
        left_out += int((~kept).sum())
    every = np.concatenate(blocks)
    order = np.argsort(every["allocated_at"], kind="stable")
    return every.take(order), np.concatenate(roles)[order], np.concatenate(spans), left_out


def _earlier_roles(scene: Scene, device: int, blocks: Blocks, roles: RoleNumbers) -> list[tuple[int, int, int, int]]:
    """A role is judged chunk by chunk, and `roles` are from each block's last chunk.

    This lists the exceptions, as a block's index, the start and end of an earlier chunk, and its role there.
    """
    trace, found = scene.trace, []
    starts, chunks = trace.chunks(device)
    index_of = {key: index for index, key in enumerate(blocks[["allocated_at", "address"]].tolist())}
    for chunk, start, end in zip(chunks, [scene.origin, *starts[1:]], starts[1:], strict=False):
        if replay := trace.replay(chunk, device):
            rows, judged = roles_of(trace).of_replay(replay)
            held = rows["freed_at"] == NEVER
            for key, role in zip(rows[held][["allocated_at", "address"]].tolist(), judged[held].tolist(), strict=True):
                if (index := index_of.get(key)) is not None and roles[index] != role:
                    found.append((index, start - scene.origin, end - scene.origin, role))
    return found[-MOST_SAMPLES:]


class _Shared(dict[str, int]):
    """Numbers each distinct JSON value, so that one that many owners share is stored once."""

    def number(self, value: object) -> int:
        return self.setdefault(json.dumps(value), len(self))

    def in_order(self) -> list[Any]:
        return list(map(json.loads, self))


def _owners(scene: Scene, numbers: OwnerNumbers) -> dict[str, Any]:
    """Each owner's description, and its group under each way of stacking."""
    groupings = {by: scene.owners.grouping(by) for by in GROUPINGS} | {"role": roles_of(scene.trace)}
    shared, rows = _Shared(), {}
    for number in numbers.tolist():
        owner = scene.owners[number]
        fields = {**owner_details(owner), "code": owner.code, "summary": owner.summary, "path": call_path(owner)}
        fields["link"] = code_link(owner)
        rows[number] = {name: shared.number(value) for name, value in fields.items()}
    groups: dict[str, dict[str, object]] = {
        by: {"names": grouping.names, "ofOwner": dict(zip(rows, grouping.of(numbers).tolist(), strict=True))}
        for by, grouping in groupings.items()
    }
    lines = groupings["line"]
    groups["line"]["captions"] = {n: caption(scene.owners, lines, n) for n in np.unique(lines.of(numbers)).tolist()}
    return {"owners": {"values": shared.in_order(), "rows": rows}, "groupings": groups}


def moments_to_keep(scene: Scene) -> list[int]:
    """The times at which the page stays exact, however much else it leaves out."""
    trace = scene.trace
    peaks = [trace.totals(device).peak_at for device in trace.devices]
    return [
        *peaks,
        *(oom.time for oom in trace.notes.ooms[-64:]),
        *(each.time + scene.ahead for each in scene.findings),
    ]


def _kinds(scene: Scene, blocks: Blocks, roles: RoleNumbers) -> tuple[Indexes, dict[str, Any]]:
    """A training loop makes the same blocks in each step. Returns each block's kind, and what describes the kinds."""
    labels, label = _Shared(), np.full(len(blocks), -1)
    for index, (_, module) in roles_of(scene.trace).labelled(blocks).items():
        label[index] = labels.number(scene.owners.folded(module))
    (tensors, tensor), forms = tensors_of(scene.trace, blocks), _Shared()
    form_numbers = np.array([forms.number([each.form, each.operator]) for each in tensors], int)
    columns = {name: blocks[name] for name in ("size", "requested", "owner", "origin")}
    columns |= {"role": roles, "label": label, "tensor": form_numbers[tensor]}
    kinds, kind = distinct_rows(**columns)
    modules = [*labels.in_order(), *(scene.owners[n].folded_module for n in np.unique(blocks["owner"]).tolist())]
    return kind, {
        "kinds": {name: kinds[name] for name in columns},
        "labels": labels.in_order(),
        "tensors": forms.in_order(),
        "layers": list({module: layer_of(module) for module in modules if module}.items()),
    }


def _envelope(scene: Scene, device: int) -> dict[str, Integers]:
    """The true totals at a coarser grain, for where blocks were left out or trimmed."""
    span, grouping = (scene.start, scene.end), scene.palette.grouping
    columns = timeline.columns(scene.trace, device, grouping, *span, ENVELOPE_BINS, 0, scene.scale)
    times, first = np.unique(columns.time, return_index=True)
    times, first = times[times > 0], first[times > 0]
    return {"time": times - scene.origin, "allocated": columns.allocated[first], "reserved": columns.reserved[first]}


def _history(scene: Scene, device: int, most_blocks: int) -> dict[str, Any]:
    """Encode blocks, segments and chunks, with each time as a moment: its index among the distinct times.

    Moment 0 is before the recording, and the last moment means never. `gaps` are the distances between the others.
    """
    trace, (starts, chunks) = scene.trace, scene.trace.chunks(device)
    blocks, roles, spans, left_out = _kept_blocks(trace, device, most_blocks, moments_to_keep(scene))
    lives = [blocks[name] for name in ("allocated_at", "free_requested_at", "freed_at")]
    times = np.unique(np.concatenate([[0, NEVER], starts, spans["start"], spans["end"], *lives]))
    born, freeing, freed = (np.searchsorted(times, column) for column in lives)
    addresses, address = np.unique(_exact_in_js(blocks["address"]), return_inverse=True)
    kind, described = _kinds(scene, blocks, roles)
    trimmed = [not chunk.offset for chunk in chunks]
    origins = {
        n: trace.notes.origins.get(n) for n in np.unique([0, *described["kinds"]["origin"], *spans["origin"]]).tolist()
    }
    return {
        "gaps": np.diff(times[1:-1], prepend=scene.origin),
        "addressGaps": np.diff(addresses, prepend=0),
        "blocks": {
            "kind": kind,
            "address": address,
            "sinceLast": np.diff(born, prepend=0),
            "lived": freeing - born,
            "pended": freed - freeing,
        },
        "spans": {
            **{name: _exact_in_js(spans[name]) for name in ("address", "size", "origin", "expandable")},
            **{name: np.searchsorted(times, spans[name]) for name in ("start", "end")},
            "registered": buffers.registered(trace, spans).astype(int),
        },
        "chunks": {"start": np.searchsorted(times, starts), "trimmed": trimmed},
        "envelope": _envelope(scene, device) if left_out or any(trimmed) else None,
        **described,
        **_owners(scene, np.union1d(blocks["owner"], [0])),  # A hole has owner 0.
        "earlierRoles": _earlier_roles(scene, device, blocks, roles),
        "origins": {
            n: {"heading": heading(trace.notes, n), "stream": stream_name(origin, device), "pool": private_pool(origin)}
            for n, origin in origins.items()
        },
        "onGpu": device >= 0,
        "leftOut": left_out,
    }


def _calls(scene: Scene) -> dict[str, Any]:
    """The latest collectives on the device, so that the segment map can mark their buffers."""
    calls = scene.trace.collectives.between(most=MOST_CALLS)
    calls = select(calls, (calls["device"] == scene.device) & ((calls["input"] != 0) | (calls["output"] != 0)))
    in_flight = (calls["ended_at"] == 0) & ~has(calls, Flag.CAPTURED)
    return {
        **{name: _exact_in_js(calls[name]) for name in ("input", "output", "sequence")},
        "operation": [scene.trace.notes.label(label) for label in calls["operation"].tolist()],
        "issued": calls["issued_at"] - scene.origin,
        "ended": np.where(in_flight, _FAR_FUTURE, np.maximum(calls["issued_at"], calls["ended_at"]) - scene.origin),
    }


def _driver(scene: Scene, device: int) -> dict[str, Any]:
    """The driver's samples. There is always one, since the device's total may be known without any."""
    trace, times = scene.trace, np.array([scene.origin])
    if series := trace.notes.driver.get(device):
        times = series.rows["time"]
        in_force = np.searchsorted(times, moments_to_keep(scene), "right") - 1
        times = times[np.union1d(np.arange(0, len(times), len(times) // MOST_SAMPLES + 1), in_force[in_force >= 0])]
    samples = [driver_at(trace, device, time) for time in times.tolist()]
    return {
        **{name: [getattr(sample, name) for sample in samples] for name in ("total", "outside", "others", "limit")},
        "time": times - scene.origin,
        "ownOutside": outside_torch(trace, device, times),
    }


def _landmarks(scene: Scene, device: int) -> dict[str, Any]:
    """Where Peak and One step lead, the OOMs, and the limit."""
    trace, zero = scene.trace, scene.origin
    limit, step = capacity(trace, device), one_step(trace, device, scene.latest)
    ooms = [oom for oom in trace.notes.ooms if oom.device == device][-MOST_SAMPLES:]
    return {
        "peakAt": trace.totals(device).peak_at - zero,
        "limit": limit and limit.bytes,
        "ooms": [{"time": oom.time - zero, "requested": oom.requested} for oom in ooms],
        "step": step
        and {
            "window": [time - zero for time in step.window],
            "peakAt": step.peak_at - zero,
            "phases": [(name, start - zero, end - zero) for name, start, end in step.phases],
        },
    }


def device_data(scene: Scene, most_blocks: int) -> dict[str, Any]:
    trace, device, zero = scene.trace, scene.device, scene.origin
    times, positions = scene.scale.knots
    data = {
        "whole": [scene.start - zero, scene.end - zero],
        "latest": scene.latest - zero,
        "usualStackBy": scene.stack_by,
        "usualCursor": scene.cursor - zero,
        "folds": {"start": times[::2], "end": times[1::2], "left": positions[::2], "right": positions[1::2]},
        "noSegments": why_no_segments(trace, device),
    }
    if device is None:
        return data
    return data | {
        "history": _history(scene, device, most_blocks),
        "calls": _calls(scene),
        "driver": _driver(scene, device),
        **_landmarks(scene, device),
    }
