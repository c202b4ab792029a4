"""Tells whether the host has the memory for more DataLoader workers."""

from __future__ import annotations

from gpuviz.session.trace import Trace
from gpuviz.units import format_size

_SHORT = 0.8  # Of the limit.
_SHARED_SHORT = 0.5  # Twice the workers keep twice the batches in /dev/shm.


def why_memory_is_short(trace: Trace) -> str | None:
    """A clause that says why more workers are unsafe. None if twice as many would fit, or if nothing was sampled."""
    if not len(rows := trace.notes.host.rows):
        return None
    tightest = rows[rows["free"].argmin()]
    free, limit = int(tightest["free"]), int(tightest["limit"])
    if free <= (1 - _SHORT) * limit or (rows["total"] - rows["resident"] > rows["free"]).any():
        return f"host memory is short (only {format_size(free)} of {format_size(limit)} was free)"
    fullest = rows[rows["shared"].argmax()]
    if fullest["shared"] >= _SHARED_SHORT * fullest["shared_limit"] > 0:
        share, size = fullest["shared"] / fullest["shared_limit"], format_size(int(fullest["shared_limit"]))
        return f"/dev/shm is short ({share:.0%} of its {size} was in use)"
    return "the job ran out of host memory or lost a worker" if len(trace.notes.host_errors) else None
