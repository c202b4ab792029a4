"""Every finding about memory in a run, with ranks that tell the same story merged."""

from __future__ import annotations

from dataclasses import replace

from ...session.run import Run
from ...session.trace import Trace
from ...units import SECOND, format_ranks
from ..finding import Finding, at_place
from ..ranks.clocks import offsets
from . import waste
from .leaks import leaks
from .ooms import fatal_ooms, out_of_memory

MOST_DEVICES = 8  # those that ran out, then those with the highest peaks


def _of_device(trace: Trace, device: int) -> list[Finding]:
    fatal, growing = fatal_ooms(trace, device), list[Finding]()
    if trace.mode != "counters":
        # A job that went on in a notebook may have mended its leak, or may have another.
        growing = (leaks(trace, device, fatal[0].time) if fatal else []) or leaks(trace, device)
    found = out_of_memory(trace, device, fatal, next(iter(growing), None))
    if trace.has_segments(device):
        growing += [] if fatal else waste.reserved_for_nothing(trace, device)
        growing += [] if found else waste.churn(trace, device)
    return found + growing


def _cached(trace: Trace, device: int) -> list[Finding]:
    key = "memory findings", device
    state = trace.totals(device).events, trace.notes.count, trace.rank, trace.end - trace.last_event > SECOND
    if trace.derived.get(key, [None])[0] != state:
        with trace.decoding():
            trace.derived[key] = state, _of_device(trace, device)
    return trace.derived[key][1]


def examined(run: Run) -> list[tuple[Trace, int]]:
    def urgency(pair: tuple[Trace, int]) -> tuple[bool, bool, int]:
        trace, device = pair
        return any(oom.device == device for oom in trace.notes.ooms), device >= 0, trace.totals(device).peak_allocated

    every = ((trace, device) for trace in run.traces for device in trace.devices)
    return sorted(every, key=urgency, reverse=True)[:MOST_DEVICES]


def memory_findings(run: Run) -> list[Finding]:
    found = [(trace, finding) for trace, device in examined(run) for finding in _cached(trace, device)]
    found += [(trace, finding) for trace in run.traces[:MOST_DEVICES] for finding in waste.pinned(trace)]
    merged: dict[object, Finding] = {}
    for trace, finding in found:
        device = finding.device if len(trace.devices) > 1 else None
        story = finding.kind, finding.cause, at_place(finding.owner), finding.details.get("survived"), device
        if story not in merged:
            merged[story] = replace(finding, ranks=[], time=finding.time - offsets(run)[trace.rank])
            merged[story].details = finding.details | {"rank": trace.rank}
        merged[story].ranks = sorted({*merged[story].ranks, trace.rank})
    for finding in merged.values():
        if len(run.traces) > 1:
            finding.message = f"{format_ranks(finding.ranks).capitalize()}: {finding.message}"
    return list(merged.values())
