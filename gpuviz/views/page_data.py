"""One device's history, packed for the exported page. widgets/page/history.js reads it."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..analysis import timeline
from ..analysis.holdings import steps_of
from ..analysis.ledger import driver_at
from ..analysis.memory.roles import ROLES, roles_of
from ..analysis.owners import GROUPINGS, owners_of
from ..analysis.ranks import buffers
from ..analysis.text import printable
from ..core import BLOCK, NEVER, SPAN, Rows, select
from ..session.trace import Trace
from . import markup
from .focus import Scene
from .segment_map import heading

ENVELOPE_BINS = 4096


class Packer:
    """Arrays of integers as planes of bytes, which gzip shrinks far better."""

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
    return values.astype(np.int64) % 2**52


def _kept_blocks(trace: Trace, device: int, most: int, moments: list[int]) -> tuple[Rows, Rows, Rows, int]:
    """Blocks, their roles, segments, and how many were left out: the least blocks, and none held at `moments`."""
    (starts, chunks), share = trace.chunks(device), min(3 * most / max(trace.totals(device).events, 1), 1)
    blocks, roles, spans, left_out = [np.zeros(0, BLOCK)], [np.zeros(0, np.int32)], [np.zeros(0, SPAN)], 0
    for chunk, start, end, following in zip(chunks, starts, [*starts[1:], NEVER], [*chunks[1:], None], strict=True):
        if (replay := trace.replay(chunk, device)) is None:
            continue
        (rows, role), segments = roles_of(trace).of_replay(replay), replay.spans()
        segments["start"], segments["end"] = np.maximum(segments["start"], start), np.minimum(segments["end"], end)
        if following and following.offset:  # it comes again there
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


def _owners(scene: Scene, numbers: list[int]) -> dict[str, Any]:
    texts: dict[str, int] = {}

    def shared(text: str | None) -> int:
        return texts.setdefault(text or "", len(texts))

    rows = []
    for number, role in (divmod(number, len(ROLES)) for number in numbers):  # each row is an owner in one role
        owner = scene.owners[number]
        groups = (*map(owner.group, GROUPINGS), ROLES[role])
        words = (owner.place, owner.module, owner.folded_module, owner.phase, owner.code, *groups)
        row = [shared(printable(word or "")) for word in words] + [shared(owner.summary), shared(markup.stack(owner))]
        rows.append([*row, [shared(printable(word)) for step in steps_of(owner) for word in step]])
    return {"texts": list(texts), "rows": rows}


def history(scene: Scene, most_blocks: int, pack: Packer) -> dict[str, Any]:
    """Times are nanoseconds from the axis's zero."""
    trace, device, zero = scene.trace, scene.device, scene.origin
    assert device is not None
    peak = trace.totals(device).peak_at
    moments = [
        peak,
        *(oom.time for oom in trace.notes.ooms[-64:]),
        *(found.time + scene.ahead for found in scene.findings),
    ]
    blocks, roles, spans, left_out = _kept_blocks(trace, device, most_blocks, moments)
    born, freeing, freed = (
        np.maximum(blocks[name], zero) for name in ("allocated_at", "free_requested_at", "freed_at")
    )
    times = np.unique(np.concatenate([born, freeing, freed]))
    born, freeing, freed = (np.searchsorted(times, column) for column in (born, freeing, freed))
    microseconds, rest = np.divmod(times[times != NEVER] - zero, 1000)
    owners, owner = np.unique(blocks["owner"].astype(np.int64) * len(ROLES) + roles, return_inverse=True)
    origins = {n: trace.notes.origin(n) for n in np.unique(np.append(blocks["origin"], spans["origin"])).tolist()}
    trimmed = any(not chunk.offset for chunk in trace.chunks(device)[1])
    grouping = owners_of(trace).grouping("line")
    exact = timeline.columns(
        trace, device, grouping, scene.start, scene.end, ENVELOPE_BINS if left_out or trimmed else 1, 0
    )
    sampled = trace.notes.driver[device].rows["time"] if device in trace.notes.driver else np.array([zero])
    samples = sampled[:: len(sampled) // 500 + 1].tolist() or [zero]
    return {
        "times": {"microseconds": pack(microseconds, running=True), "rest": pack(rest)},
        "blocks": {
            name: pack.repeated(_exact_in_js(blocks[name])) for name in ("address", "size", "requested", "origin")
        }
        | {
            "born": pack(born, running=True),
            "lived": pack(freeing - born),
            "pended": pack(freed - freeing),
            "owner": pack(owner),
        },
        "spans": {name: pack(_exact_in_js(spans[name])) for name in ("address", "size", "origin")}
        | {name: pack(np.clip(spans[name] - zero, 0, 2**52)) for name in ("start", "end")}
        | {"registered": pack(buffers.registered(trace, spans))},
        "envelope": {
            "time": pack(np.maximum(exact.time - zero, 0), running=True),
            "allocated": pack(exact.allocated),
            "reserved": pack(exact.reserved),
        },
        "owners": _owners(scene, owners.tolist()),
        "origins": {
            n: {"heading": heading(trace.notes, n), "stream": o and (f"{o.stream:#x}" if o.stream else "default")}
            for n, o in origins.items()
        },
        "driver": [{"time": time - zero, **driver_at(trace, device, time)} for time in samples],
        "segmented": trace.has_segments(device),
        "onGpu": device >= 0,
        "peak": peak - zero,
        "extent": [scene.start - zero, scene.end - zero, scene.latest - zero],
        "leftOut": left_out,
        "trimmed": trimmed,
    }
