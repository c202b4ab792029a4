"""How much PyTorch could reserve on a device."""

from __future__ import annotations

from typing import NamedTuple

from ...session.notes import Oom
from ...session.trace import Trace
from ...units import MIB, format_size
from ..blocks import layout_at
from ..ledger import driver_at
from . import settings


class Limit(NamedTuple):
    bytes: int
    of_process: bool  # set with set_per_process_memory_fraction; otherwise the device is simply full
    bounds: tuple[int, int] | None = None  # where it is only inferred

    @property
    def caveat(self) -> str | None:
        if self.bounds is None:
            return None
        low, high = map(format_size, self.bounds)
        return (
            f"The file does not hold the process's limit. The refusal puts it between {low} and {high}, "
            f"so {format_size(self.bytes)} is inferred."
        )


def segment_for(size: int, large_segment: int) -> int:
    """What the allocator asks of the driver for a request that its cache cannot serve."""
    return 2 * MIB if size <= MIB else large_segment if size < 10 * MIB else -(-size // (2 * MIB)) * 2 * MIB


def _highest_reserved(trace: Trace, device: int, ceiling: int, least: int) -> int:
    """A peak above the ceiling was reached under another limit, and says nothing of this one."""
    peak = trace.totals(device).peak_reserved
    return peak if least <= peak < ceiling else least


def at_oom(trace: Trace, oom: Oom) -> Limit:
    layout = layout_at(trace, oom.device, oom.time)
    reserved = int(layout.segments["size"].sum()) if layout else trace.totals(oom.device).peak_reserved
    asked = segment_for(oom.requested, settings.recorded(trace, oom.time).large_segment)
    # The limit is sampled, and may have been set a moment before the refusal.
    series = trace.notes.driver.get(oom.device)
    later = series.rows[series.rows["time"] > oom.time][:1]["limit"].tolist() if series else []
    for limit in (driver_at(trace, oom.device, oom.time)["limit"], *later):
        if limit and 0 < limit < min(reserved + asked, reserved + oom.device_free):
            return Limit(limit, True)
    if oom.device_free < asked + 32 * MIB:  # the driver keeps a little for itself
        return Limit(reserved + min(oom.device_free, asked - 1), False)
    low, high = _highest_reserved(trace, oom.device, reserved + asked, reserved), reserved + asked
    return Limit((low + high) // 2, True, (low, high))


def of_run(trace: Trace, device: int) -> Limit | None:
    """None where the file gives no clue."""
    ooms = [oom for oom in trace.notes.ooms if oom.device == device]
    limits = [at_oom(trace, oom) for oom in ooms[-3:]]
    if limits:
        return min(limits[::-1], key=lambda limit: limit.bounds[1] if limit.bounds else 0)
    driver = driver_at(trace, device, trace.end)
    room = driver["total"] and max(driver["total"] - (driver["outside"] or 0), trace.totals(device).peak_reserved)
    if driver["limit"] and (not room or driver["limit"] < room):
        return Limit(driver["limit"], True)
    return Limit(room, False) if room else None
