"""Gathers a run's findings about memory, and merges those that are the same on several ranks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from gpuviz.analysis.fatal_errors import fatal_ooms
from gpuviz.analysis.finding import Finding, at_place
from gpuviz.analysis.host.findings import host_findings
from gpuviz.analysis.ranks.calls.clocks import offsets
from gpuviz.analysis.ranks.grids import highest_allocated
from gpuviz.analysis.selection import select_devices
from gpuviz.core import CPU, NEVER
from gpuviz.session.cache import Lag
from gpuviz.session.run import Run
from gpuviz.session.tables.versions import NOTES, Table
from gpuviz.session.trace import Trace
from gpuviz.units import SECOND, format_ranks

from . import outside_torch, waste
from .leaks import leaks
from .measured import over_capacity
from .near_limit import near_limit
from .ooms import out_of_memory
from .peaks import peak_causes
from .wrong_device import on_others_gpus

MOST_DEVICES = 8
_MOST_CHECKED_FOR_LEAKS = 64


def _of_device(trace: Trace, device: int) -> list[Finding]:
    fatal, growing = fatal_ooms(trace, device), list[Finding]()
    if trace.mode != "counters":
        # A notebook goes on after an OOM, so look for a leak before the OOM first, and then for a later one.
        growing = (leaks(trace, device, fatal[0].time) if fatal else []) or leaks(trace, device)
    found = out_of_memory(trace, device, fatal, next(iter(growing), None))
    if not fatal and (too_large := over_capacity(trace, device)):
        return too_large + growing + peak_causes(trace, device)
    growing += outside_torch.leak(trace, device, fatal[0].time if fatal else NEVER - 1)
    if trace.mode != "counters" and not fatal and not growing:  # Those findings say what to change already.
        growing += peak_causes(trace, device)
    if not any(each.is_problem for each in found + growing):
        growing += near_limit(trace, device, max((oom.time for oom in fatal), default=0))
    if trace.has_segments(device):
        growing += [] if fatal else waste.over_reserved(trace, device)
        growing += [] if found else waste.churn(trace, device)
    return found + growing


def _cached(trace: Trace, device: int, find: Callable[[Trace, int], list[Finding]]) -> list[Finding]:
    # Other devices' events change nothing. Nor does passing time, except that some findings catch up at a pause.
    lag = Lag(Table.EVENTS | Table.CLOCK, renew_on=(trace.totals(device).events, trace.end - trace.last_event > SECOND))
    reads = NOTES | Table.ENDING
    with trace.decoding():
        return trace.cache.get((find, device), lambda: find(trace, device), reads=reads, given=trace.rank, lag=lag)


def _rise(trace: Trace, device: int) -> int:
    """A quick sign of a leak: how much higher memory went in the last third of the steps than in the middle third."""
    ends = trace.notes.steps.rows["time"]
    first, last = ends[[0, -1]].tolist() if len(ends) > 1 else (trace.start, trace.last_event)
    _, middle, late = highest_allocated(trace, device, first, max(last, first + 3), 3, exact=False)
    return int(late - middle)


def _by_urgency(run: Run) -> list[tuple[Trace, int]]:
    """First the devices that ran out of memory, then those that grew most, then the highest."""

    def urgency(pair: tuple[Trace, int]) -> tuple[bool, int, bool, int]:
        trace, device = pair
        ran_out = any(oom.device == device for oom in trace.notes.ooms)
        rise = max(_rise(trace, device), 0) if len(every) > MOST_DEVICES else 0
        return ran_out, rise, device >= 0, trace.totals(device).peak_allocated

    every, reads = select_devices(run), Table.EVENTS | Table.CLOCK | Table.OOMS | Table.STEPS
    return run.cache.get(_by_urgency, lambda: sorted(every, key=urgency, reverse=True), reads=reads)


def examined(run: Run) -> list[tuple[Trace, int]]:
    """The devices that are analysed in full."""
    return _by_urgency(run)[:MOST_DEVICES]


def memory_findings(run: Run, *, every_device: bool = False) -> list[Finding]:
    devices = select_devices(run) if every_device else examined(run)
    found = [(trace, finding) for trace, device in devices for finding in _cached(trace, device, _of_device)]
    for trace, device in _by_urgency(run)[len(devices) : _MOST_CHECKED_FOR_LEAKS]:
        found += [(trace, finding) for finding in _cached(trace, device, leaks)] if trace.mode != "counters" else []
    recorded, tensor_leaks = {trace.header.get("pid") for trace in run.traces}, found.copy()
    for index, trace in enumerate(run.traces):
        is_examined = every_device or index < MOST_DEVICES
        of_cpu = [each for its, each in tensor_leaks if its is trace and each.kind == "leak" and each.device == CPU]
        found += [(trace, finding) for finding in host_findings(trace, of_cpu, recorded, is_examined=is_examined)]
    found += on_others_gpus(run) if len(run.traces) > 1 else []
    merged: dict[object, Finding] = {}
    for trace, finding in found:
        which = finding.device if len(trace.devices) > 1 else None
        key: tuple[object, ...] = (
            finding.kind,
            finding.cause,
            at_place(finding.owner),
            finding.details.get("survived"),
            which,
        )
        key += (finding.details.get("process"),)
        if key not in merged:
            merged[key] = replace(finding, ranks=[], time=finding.time - offsets(run)[trace.rank])
            merged[key].details = {**finding.details, "rank": trace.rank}
        merged[key].ranks = sorted({*merged[key].ranks, trace.rank})
    for finding in merged.values():
        if len(run.traces) > 1:
            finding.message = f"{format_ranks(finding.ranks).capitalize()}: {finding.message}"
    return list(merged.values())
