"""Saves what holds the memory at a fatal OOM or at the end of a leaking job, since only the job's process can tell."""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np

from gpuviz.analysis.attribution.by_owner import by_owner, by_site
from gpuviz.analysis.attribution.owners import owners_of
from gpuviz.analysis.blocks.lifetimes import live_at
from gpuviz.analysis.host.leaks import host_leaks
from gpuviz.analysis.host.pinned_leaks import pinned_leaks
from gpuviz.analysis.memory.leaks import leaks
from gpuviz.analysis.memory.ooms import OWNERS_NAMED
from gpuviz.capture import clock, ranges
from gpuviz.capture.host.pages import shared_mappings
from gpuviz.capture.referrers.holders import holders, says_it_gave_up
from gpuviz.capture.referrers.unused import unused
from gpuviz.core import NEVER, PINNED
from gpuviz.diagnostics import optional
from gpuviz.session.tables.variable_rows import HoldersRow, UnusedRow
from gpuviz.session.trace import Trace

LONGEST_SEARCH_S = 2
_MOST_NAMES = 2
_SHARED_HEADERS = (0, 64)  # With the "file_system" sharing strategy, a count of references comes before the data.


def _suspects(trace: Trace, device: int, *, after_oom: bool) -> dict[int, set[int]]:
    """The addresses of the live blocks of each owner that a finding will name."""
    owners, live = owners_of(trace), live_at(trace, device, NEVER - 1)
    ooms = [oom for oom in trace.notes.ooms[-1:] if after_oom and oom.device == device]
    if live is None or not len(live) or (after_oom and not ooms):
        return {}
    numbers = [leak.culprit for leak in leaks(trace, device, ooms[0].time if ooms else NEVER - 1)]
    if ooms and (then := live_at(trace, device, ooms[0].time)) is not None:
        numbers += [total.number for total in by_site(by_owner(owners, then))[:OWNERS_NAMED]]
    totals, found = by_owner(owners, live), {}
    for number in filter(None, numbers):
        alike = [total.number for total in totals if total.owner.row == owners[number].row]
        if alike:
            found[number] = set(live["address"][np.isin(live["owner"], alike)].tolist())
    return found


def _host_suspects(trace: Trace) -> dict[int, set[int]]:
    """The same for pinned blocks, and for the batches that a DataLoader's workers sent through /dev/shm."""
    found: dict[int, set[int]] = {}
    for leak in pinned_leaks(trace):
        if leak.culprit and (live := live_at(trace, PINNED, NEVER - 1)) is not None:
            found[leak.culprit] = set(live["address"][live["owner"] == leak.culprit].tolist())
    for leak in host_leaks(trace):
        if leak.cause == "shared" and leak.culprit:
            starts = shared_mappings()
            found.setdefault(leak.culprit, {start + offset for start in starts for offset in _SHARED_HEADERS})
    return found


def save_unused(oom: BaseException | None) -> None:
    """Call this on the job's thread, at an OOM or inside a step."""
    with optional("finding unused variables"):
        found, time = unused(sys.modules["torch"], oom, LONGEST_SEARCH_S), clock.now()
        for offset, (variable, addresses) in enumerate(found.items()):  # A row's time is its key.
            ranges.post(UnusedRow(time + offset, *variable, sorted(addresses)))


def save(file: Path, oom: BaseException | None = None) -> None:
    """Call this on the job's thread, once the file has been flushed."""
    if oom:
        save_unused(oom)
    with optional("saving holders"):
        trace, wanted = Trace(file), dict[int, set[int]]()
        for device in trace.devices if trace.mode != "counters" else ():
            wanted |= _suspects(trace, device, after_oom=oom is not None)
        wanted |= {} if oom else {owner: live for owner, live in _host_suspects(trace).items() if live}
        found = holders(sys.modules["torch"], list(wanted.values()), oom, LONGEST_SEARCH_S) if wanted else []
        for owner, each in zip(wanted, found, strict=True):
            left_out = [holder for holder in each if holder.kind == "autograd_graph"][1:]  # They share one graph.
            names = [holder.name for holder in each if holder.kind != "unknown" and holder not in left_out]
            if names := names or [holder.name for holder in each if says_it_gave_up(holder)]:
                ranges.post(HoldersRow(owner, clock.now(), names[:_MOST_NAMES]))
