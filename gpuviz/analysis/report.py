"""`session.report()`: plain data that survives JSON."""

from __future__ import annotations

from typing import Any

from ..session.mirror import device_name
from ..session.run import Run
from ..session.trace import Trace
from .ledger import driver_at

VERSION = 1


def _device(trace: Trace, device: int) -> dict[str, Any]:
    totals = trace.totals(device)
    gaps = [gap for gap in trace.notes.gaps if gap.device == device]
    driver = driver_at(trace, device, trace.end)
    return {
        "rank": trace.rank,
        "device": device_name(device),
        "name": (trace.notes.value("devices", device) or {}).get("name"),
        **totals._asdict(),
        "dropped": sum(gap.dropped for gap in gaps),
        "inexact": [{"start": gap.start, "end": gap.end, "dropped": gap.dropped} for gap in gaps],
        "ooms": sum(oom.device == device for oom in trace.notes.ooms),
        "total": driver["total"],
        "used": driver["used"],
        "outside_torch": driver["outside"],
        "other_processes": driver["others"],
        "limit": driver["limit"],
    }


def _pinned(trace: Trace) -> dict[str, Any]:
    rows = trace.notes.pinned.rows
    return {"rank": trace.rank, "held": int(rows["held"][-1]), "peak_held": int(rows["peak_held"].max())}


def _process(trace: Trace) -> dict[str, Any]:
    notes = trace.notes
    return {
        "rank": trace.rank,
        **{key: trace.header.get(key) for key in ("job", "attempt", "host", "pid")},
        "start": trace.start,
        "end": trace.end,
        "finished": trace.finished,
        "failure": trace.failure,
        "steps": len(notes.steps.rows),
        "marks": [{"name": s.name, "start": s.start, "end": s.end} for s in notes.ranges.values() if s.kind == "mark"],
        "versions": (notes.value("info", "versions") or {}) | {"driver": notes.value("info", "driver")},
        "allocator_settings": notes.settings[-1][1] if notes.settings else None,
    }


def report(run: Run) -> dict[str, Any]:
    return {
        "version": VERSION,
        "mode": run.traces[0].header["mode"] if run.traces else None,
        "devices": [_device(trace, device) for trace in run.traces for device in trace.devices],
        "pinned": [_pinned(trace) for trace in run.traces if len(trace.notes.pinned.rows)],
        "collectives": {"count": 0},
        "findings": [],
        "processes": [_process(trace) for trace in run.traces],
    }
