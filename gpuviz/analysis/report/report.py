"""Builds `session.report()`, as plain data that can be written as JSON."""

from __future__ import annotations

from typing import Any

from gpuviz.analysis.blocks.ledger import driver_at
from gpuviz.analysis.findings import findings
from gpuviz.analysis.memory.composition import peak_composition
from gpuviz.analysis.memory.findings import examined
from gpuviz.analysis.ranks.calls.clocks import offsets
from gpuviz.analysis.ranks.calls.matching import matched_calls
from gpuviz.analysis.ranks.calls.unseen import unseen_collectives
from gpuviz.analysis.timing.steps import step_count
from gpuviz.analysis.timing.typical_step import first_with_steps, typical_step
from gpuviz.session.file.mirror import device_name
from gpuviz.session.mode_notice import mode_notice
from gpuviz.session.run import Run
from gpuviz.session.trace import Trace

from .host import host_entry
from .restarts import earlier_attempts, other_jobs

VERSION = 1


def _peak_parts(trace: Trace, device: int) -> list[dict[str, Any]] | None:
    if (parts := peak_composition(trace, device)) is None:
        return None
    return [
        {"role": part.name, "bytes": part.bytes, "modules": [{"module": m, "bytes": size} for m, size in part.modules]}
        for part in parts
    ]


def _device(trace: Trace, device: int, ahead: int, detailed: bool) -> dict[str, Any]:
    totals = trace.totals(device)
    gaps = [gap for gap in trace.notes.gaps if gap.device == device]
    driver = driver_at(trace, device, trace.end)
    return {
        "rank": trace.rank,
        "device": device_name(device),
        "name": trace.notes.properties(device).get("name"),
        **totals._replace(peak_at=totals.peak_at - ahead)._asdict(),
        "dropped": sum(gap.dropped for gap in gaps),
        "inexact": [{"start": gap.start - ahead, "end": gap.end - ahead, "dropped": gap.dropped} for gap in gaps],
        "ooms": sum(oom.device == device for oom in trace.notes.ooms) + trace.notes.removed("ooms", device),
        "total": driver.total,
        "used": driver.used,
        "outside_torch": driver.outside,
        "other_processes": driver.others,
        "limit": driver.limit,
        "peak_parts": _peak_parts(trace, device) if detailed else None,
    }


def _pinned(trace: Trace) -> dict[str, Any]:
    rows = trace.notes.pinned.rows
    return {"rank": trace.rank, "held": int(rows["held"][-1]), "peak_held": int(rows["peak_held"].max())}


def _process(trace: Trace, ahead: int) -> dict[str, Any]:
    notes = trace.notes
    return {
        "rank": trace.rank,
        **{key: trace.header.get(key) for key in ("job", "attempt", "host", "pid")},
        "start": trace.start - ahead,
        "end": trace.end - ahead,
        "clock_offset": ahead,
        "collectives": trace.collectives.count,
        "collectives_dropped": int(notes.dropped.rows["dropped"].sum()),
        "gc_pauses": None if "gc_callback" in trace.left_out else len(notes.pauses) + notes.removed("pauses"),
        "gc_pause_ns": None if "gc_callback" in trace.left_out else notes.time_in_pauses(),
        "mode": trace.mode,
        "mode_notice": mode_notice(trace),
        "finished": trace.finished,
        "failure": trace.failure,
        "steps": step_count(trace),
        "marks": [
            {"name": s.name, "start": s.start - ahead, "end": s.end and s.end - ahead}
            for s in notes.ranges.values()
            if s.kind == "mark"
        ],
        "versions": notes.info.get("versions", {}) | {"driver": notes.info.get("driver")},
        "allocator_settings": notes.settings[-1].text if notes.settings else None,
    }


def _typical_step(run: Run) -> dict[str, Any] | None:
    if not (trace := first_with_steps(run)) or not (step := typical_step(run, trace)):
        return None
    return {"rank": trace.rank, "steps": step.steps, "length": step.length, **step.times}


def report(run: Run, hang_after: float) -> dict[str, Any]:
    ahead, closest = offsets(run), examined(run)
    every = [(trace, device) for trace in run.traces for device in trace.devices]
    groups = [
        {
            "group": group.name,
            "description": group.description,
            "backend": group.backend,
            "members": list(group.members),
        }
        for group in matched_calls(run).groups
    ]
    return {
        "version": VERSION,
        "mode": max((trace.mode for trace in run.traces), key=lambda mode: mode != "native") if run.traces else None,
        "devices": [_device(trace, device, ahead[trace.rank], (trace, device) in closest) for trace, device in every],
        "pinned": [_pinned(trace) for trace in run.traces if len(trace.notes.pinned.rows)],
        "host": [host_entry(trace) for trace in run.traces if len(trace.notes.host)],
        "collectives": {
            "count": sum(trace.collectives.count for trace in run.traces),
            "groups": groups,
            "unseen": [each._asdict() for each in unseen_collectives(run)],
        },
        "typical_step": _typical_step(run),
        "findings": [finding.as_data() for finding in findings(run, hang_after)],
        "processes": [_process(trace, ahead[trace.rank]) for trace in run.traces],
        "warnings": run.warnings,
        "earlier_attempts": earlier_attempts(run),
        "other_jobs": other_jobs(run),
    }
