"""Packs a device's history for the exported page, where widgets/page/history.js reads it."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from gpuviz.analysis.attribution.by_owner import call_path
from gpuviz.analysis.attribution.module_names import layer_of
from gpuviz.analysis.attribution.owners import GROUPINGS, owners_of
from gpuviz.analysis.attribution.roles import ROLES, roles_of
from gpuviz.analysis.attribution.shapes import tensors_of
from gpuviz.analysis.blocks import timeline
from gpuviz.analysis.blocks.ledger import driver_at
from gpuviz.analysis.ranks.calls import buffers
from gpuviz.core import BLOCK, NEVER, PINNED, SPAN, Rows, select
from gpuviz.session.file.collectives import Flag, has
from gpuviz.session.trace import Trace
from gpuviz.views.panels.details import owner_details, private_pool, stream_name
from gpuviz.views.panels.memory.pinned import why_nothing_pinned
from gpuviz.views.panels.memory.segment_shapes import heading
from gpuviz.views.panels.memory.segments import why_no_segments
from gpuviz.views.state.scene import Scene

ENVELOPE_BINS = 4096
MOST_SAMPLES = MOST_CALLS = 20_000
_FAR_FUTURE = 2**52  # JavaScript's numbers are exact up to here.


class Packer:
    """Stores an array of integers as all their first bytes, then all their second bytes, which compresses well."""

    def __init__(self) -> None:
        self.data = bytearray()

    def __call__(self, values: Rows, *, running: bool = False) -> dict[str, int]:
        values = np.asarray(values, np.int64)
        values = np.diff(values, prepend=0) if running else values
        least = int(values.min(initial=0))
        width = max((int(values.max(initial=0)) - least).bit_length() + 7 >> 3, 1)
        place = {"at": len(self.data), "count": len(values), "width": width, "least": least, "running": int(running)}
        self.data += (values - least).astype("<u8").view(np.uint8).reshape(-1, 8)[:, :width].T.tobytes()
        return place

    def repeated(self, values: Rows) -> dict[str, Any]:
        distinct, index = np.unique(values, return_inverse=True)
        return {"values": self(distinct, running=True), "index": self(index)}


def _exact_in_js(values: Rows) -> Rows:
    return values.astype(np.int64) % _FAR_FUTURE


def _kept_blocks(trace: Trace, device: int, most: int, moments: list[int]) -> tuple[Rows, Rows, Rows, int]:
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


def _earlier_roles(scene: Scene, device: int, blocks: Rows, roles: Rows) -> list[tuple[int, int, int, int]]:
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


def _owners(scene: Scene, numbers: list[int]) -> dict[str, Any]:
    shared, usual_roles, rows = _Shared(), roles_of(scene.trace).of(np.array(numbers, int)).tolist(), []
    for number, role in zip(numbers, usual_roles, strict=True):
        owner, details = scene.owners[number], owner_details(scene.owners[number])
        groups = [*map(owner.group, GROUPINGS), ROLES[role]]
        fields = {**details, "code": owner.code, "summary": owner.summary, "groups": groups, "path": call_path(owner)}
        rows.append({name: shared.number(value) for name, value in fields.items()})
    return {"values": shared.in_order(), "rows": rows}


def _moments_to_keep(scene: Scene) -> list[int]:
    """The times at which the page stays exact, however much else it leaves out."""
    trace = scene.trace
    peaks = [trace.totals(device).peak_at for device in trace.devices]
    return [
        *peaks,
        *(oom.time for oom in trace.notes.ooms[-64:]),
        *(each.time + scene.ahead for each in scene.findings),
    ]


def _kept_samples(scene: Scene, rows: Rows) -> Rows:
    in_force = np.searchsorted(rows["time"], _moments_to_keep(scene), "right") - 1
    evenly = np.arange(0, len(rows), len(rows) // MOST_SAMPLES + 1)
    return rows[np.union1d(evenly, in_force[in_force >= 0])]


def _history(scene: Scene, device: int, most_blocks: int, pack: Packer) -> dict[str, Any]:
    """A device's blocks and segments. Times are nanoseconds from the zero of the axis."""
    trace, zero = scene.trace, scene.origin
    blocks, roles, spans, left_out = _kept_blocks(trace, device, most_blocks, _moments_to_keep(scene))
    born, freeing, freed = (
        np.maximum(blocks[name], zero) for name in ("allocated_at", "free_requested_at", "freed_at")
    )
    times = np.unique(np.concatenate([born, freeing, freed]))
    born, freeing, freed = (np.searchsorted(times, column) for column in (born, freeing, freed))
    microseconds, rest = np.divmod(times[times != NEVER] - zero, 1000)
    owners, owner = np.unique(blocks["owner"], return_inverse=True)
    labels, label = _Shared(), np.full(len(blocks), -1)
    for index, (_, module) in roles_of(trace).labelled(blocks).items():
        label[index] = labels.number(scene.owners.folded(module))
    modules = [*labels.in_order(), *(scene.owners[number].folded_module for number in owners.tolist())]
    (tensors, tensor), forms = tensors_of(trace, blocks), _Shared()
    form_numbers = np.array([forms.number([each.form, each.operator]) for each in tensors], int)
    starts, chunks = trace.chunks(device)
    bounds = zip(chunks, [zero, *starts[1:]], [*starts[1:], zero + _FAR_FUTURE], strict=False)
    trimmed = [[start - zero, end - zero] for chunk, start, end in bounds if not chunk.offset]
    bins = ENVELOPE_BINS if left_out or trimmed else 1
    by_line = owners_of(trace).grouping("line")
    exact = timeline.columns(trace, device, by_line, scene.start, scene.end, bins, 0, scene.scale)
    origins = {n: trace.notes.origins.get(n) for n in np.unique(np.append(blocks["origin"], spans["origin"])).tolist()}
    lives = {"born": pack(born, running=True), "lived": pack(freeing - born), "pended": pack(freed - freeing)}
    return {
        "times": {"microseconds": pack(microseconds, running=True), "rest": pack(rest)},
        "blocks": {
            **{name: pack.repeated(_exact_in_js(blocks[name])) for name in ("address", "size", "requested", "origin")},
            **lives,
            **{
                "owner": pack(owner),
                "role": pack(roles),
                "label": pack(label),
                "tensor": pack(form_numbers[tensor]),
                "older": pack(blocks["allocated_at"] == 0),
            },
        },
        "spans": {
            **{name: pack(_exact_in_js(spans[name])) for name in ("address", "size", "origin")},
            **{name: pack(np.clip(spans[name] - zero, 0, _FAR_FUTURE)) for name in ("start", "end")},
            "registered": pack(buffers.registered(trace, spans)),
        },
        "envelope": {
            "time": pack(np.maximum(exact.time - zero, 0), running=True),
            "allocated": pack(exact.allocated),
            "reserved": pack(exact.reserved),
        },
        "owners": _owners(scene, owners.tolist()),
        "roles": ROLES,
        "earlierRoles": _earlier_roles(scene, device, blocks, roles),
        "labels": labels.in_order(),
        "layers": list({module: layer_of(module) for module in modules if module}.items()),
        "tensors": forms.in_order(),
        "origins": {
            n: {"heading": heading(trace.notes, n), "stream": stream_name(origin, device), "pool": private_pool(origin)}
            for n, origin in origins.items()
        },
        "onGpu": device >= 0,
        "leftOut": left_out,
        "trimmed": trimmed,
    }


def _calls(scene: Scene, pack: Packer) -> dict[str, Any]:
    """The latest collectives on the device, so that the segment map can mark their buffers."""
    calls = scene.trace.collectives.between(most=MOST_CALLS)
    calls = select(calls, (calls["device"] == scene.device) & (calls["input"] != 0) & ~has(calls, Flag.CAPTURED))
    ended = np.where(calls["ended_at"] > 0, calls["ended_at"] - scene.origin, _FAR_FUTURE)
    columns = {name: pack.repeated(_exact_in_js(calls[name])) for name in ("input", "output", "operation", "sequence")}
    return {
        "columns": {**columns, "issued": pack(calls["issued_at"] - scene.origin, running=True), "ended": pack(ended)},
        "operations": {label: scene.trace.notes.label(label) for label in np.unique(calls["operation"]).tolist()},
    }


def device_data(scene: Scene, most_blocks: int, pack: Packer) -> dict[str, Any]:
    trace, device, zero = scene.trace, scene.device, scene.origin
    data = {
        "extent": [scene.start - zero, scene.end - zero, scene.latest - zero],
        "noSegments": why_no_segments(trace, device),
        "nothingPinned": why_nothing_pinned(trace),
    }
    if device is None:
        return data
    times = (
        _kept_samples(scene, trace.notes.driver[device].rows)["time"].tolist() if device in trace.notes.driver else []
    )
    samples = [driver_at(trace, device, time) for time in times or [zero]]
    return data | {
        "history": _history(scene, device, most_blocks, pack),
        "peak": trace.totals(device).peak_at - zero,
        "calls": _calls(scene, pack),
        "driver": [
            {
                "time": each.time - zero,
                "total": each.total,
                "outside": each.outside,
                "others": each.others,
                "limit": each.limit,
            }
            for each in samples
        ],
    }


def pinned_data(scene: Scene, most_blocks: int, pack: Packer) -> dict[str, Any] | None:
    trace = scene.trace
    if why_nothing_pinned(trace):
        return None
    samples = _kept_samples(scene, trace.notes.pinned.rows)
    samples["time"] -= scene.origin
    return {
        "samples": {name: pack(samples[name], running=True) for name in samples.dtype.names or ()},
        "history": _history(scene, PINNED, most_blocks, pack) if trace.has(PINNED) else None,
        "sawEveryPin": trace.notes.info.get("saw_every_pin", False),
    }
