"""Works out how much memory PyTorch was able to reserve on a device."""

from __future__ import annotations

from typing import NamedTuple

from gpuviz.analysis.blocks.ledger import driver_at
from gpuviz.analysis.blocks.lifetimes import layout_at
from gpuviz.analysis.prediction.allocator import settings
from gpuviz.core.simulation import segment_size
from gpuviz.session.tables.rows import Oom
from gpuviz.session.trace import Trace
from gpuviz.units import MIB, format_sizes

_KEPT_BY_THE_DRIVER = 32 * MIB


class Limit(NamedTuple):
    bytes: int
    of_process: bool  # Whether it comes from set_per_process_memory_fraction, and not from the GPU's size.
    bounds: tuple[int, int] | None = None  # Set if the limit is only inferred from an OOM.

    @property
    def caveat(self) -> str | None:
        if self.bounds is None:
            return None
        low, high, middle = format_sizes(*self.bounds, self.bytes)
        return (
            f"The file does not record the process's memory limit. The OOM puts it between {low} and {high}, "
            f"so {middle} is inferred."
        )


def _highest_reserved(trace: Trace, device: int, ceiling: int, least: int) -> int:
    """A lower bound for the limit. A peak above `ceiling` is ignored, since it was reached under another limit."""
    peak = trace.totals(device).peak_reserved
    return peak if least <= peak < ceiling else least


def measured_against(trace: Trace, device: int) -> Limit | None:
    """The capacity that `measure` compared the job with. The trial itself was allowed to exceed it."""
    facts = trace.notes.info.get("measured")
    capacity = facts and facts["capacities"].get(str(device))
    return Limit(capacity, facts["of_process"]) if facts and capacity else None


def at_oom(trace: Trace, oom: Oom) -> Limit:
    """The limit that this allocation ran into."""
    if known := measured_against(trace, oom.device):
        return known
    layout = layout_at(trace, oom.device, oom.time)
    reserved = int(layout.segments["size"].sum()) if layout else trace.totals(oom.device).peak_reserved
    asked = segment_size(oom.requested, settings.recorded(trace, oom.time).large_segment)
    # The limit is sampled, and may have been set a moment before the OOM.
    series = trace.notes.driver.get(oom.device)
    later = series.rows[series.rows["time"] > oom.time][:1]["limit"].tolist() if series else []
    sampled = filter(None, (driver_at(trace, oom.device, oom.time).limit, *later))
    if exceeded := [limit for limit in sampled if 0 < limit < reserved + min(asked, oom.device_free)]:
        return Limit(next((limit for limit in exceeded if limit >= reserved), exceeded[0]), True)
    if oom.device_free < asked + _KEPT_BY_THE_DRIVER:
        return Limit(reserved + min(oom.device_free, asked - 1), False)
    low, high = _highest_reserved(trace, oom.device, reserved + asked, reserved), reserved + asked
    return Limit((low + high) // 2, True, (low, high))


def of_run(trace: Trace, device: int) -> Limit | None:
    """The limit that held for the run as a whole. None if the file has neither an OOM nor the GPU's size."""
    if (known := measured_against(trace, device)) or device < 0:
        return known
    ooms = [oom for oom in trace.notes.ooms if oom.device == device]
    limits = [at_oom(trace, oom) for oom in ooms[-3:]]
    if limits:
        return min(limits[::-1], key=lambda limit: limit.bounds[1] if limit.bounds else 0)
    driver = driver_at(trace, device, trace.end)
    capacity = driver.total and driver.total - (driver.outside or 0)
    if capacity and driver.available is not None:  # The host's own memory comes out of the same pool.
        capacity = min(capacity, (driver.reserved or 0) + driver.available)
    capacity = driver.total and max(capacity or 0, trace.totals(device).peak_reserved)
    if driver.limit and (not capacity or driver.limit < capacity):
        return Limit(driver.limit, True)
    return Limit(capacity, False) if capacity else None
