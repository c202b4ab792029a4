"""The few numbers about a run that are worth a curve in a logger."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuviz.analysis.blocks.ledger import outside_torch
from gpuviz.analysis.selection import highest_device, main_device, select_devices
from gpuviz.analysis.timing.steps import last_step_time
from gpuviz.core import NEVER
from gpuviz.session.run import Run
from gpuviz.session.trace import Trace


class Metrics(NamedTuple):
    device: int | None
    numbers: dict[str, int]


def _subject(run: Run) -> tuple[Trace | None, int | None]:
    """The reader's own process if it is recording, and otherwise the device with the highest peak."""
    if own := next((trace for trace in run.traces if trace.path == run.own_file), None):
        return own, main_device(own)
    return highest_device(run) if select_devices(run) else (next(iter(run.traces), None), None)


def metrics(run: Run) -> Metrics:
    """What is unknown is left out."""
    trace, device = _subject(run)
    if trace is None:
        return Metrics(None, {})
    found: dict[str, int | None] = {"step_time": last_step_time(trace)}
    if device is not None:
        totals = trace.totals(device)
        found |= {"allocated": totals.allocated, "reserved": totals.reserved, "peak_allocated": totals.peak_allocated}
        found["outside_torch"] = int(outside_torch(trace, device, np.array([NEVER]))[0]) or None
    if len(pinned := trace.notes.pinned.rows):
        found["pinned_held"] = int(pinned["held"][-1])
    if host := trace.notes.host.at(NEVER):
        found |= {"host_resident": host.resident, "host_children": host.children, "host_free": host.free}
        found["host_shared"] = host.shared
    return Metrics(device, {name: value for name, value in found.items() if value is not None})
