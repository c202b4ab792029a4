"""Accounts for a device's memory at one moment, from the driver's total down to the bytes of tensors."""

from __future__ import annotations

from typing import TypedDict

from gpuviz.session.rows import DriverSample
from gpuviz.session.trace import Trace

from .blocks import FREE, LIVE, PENDING_FREE, Layout


class Ledger(TypedDict):
    total: int | None
    outside: int | None  # In use outside PyTorch's segments, by this process or by others.
    others: int | None  # The part of that which belongs to other processes.
    cached: int
    pending: int
    allocated: int
    requested: int


def driver_at(trace: Trace, device: int, time: int) -> DriverSample:
    """The driver's figures as they were last sampled by `time`."""
    series = trace.notes.driver.get(device)
    sample = (series.at(time) if series else None) or DriverSample(device, time)
    return sample._replace(total=sample.total or trace.notes.properties(device).get("total_memory"))


def ledger(trace: Trace, device: int, time: int, layout: Layout) -> Ledger:
    driver = driver_at(trace, device, time)
    return Ledger(
        total=driver.total,
        outside=driver.outside,
        others=driver.others,
        cached=layout.total(FREE),
        pending=layout.total(PENDING_FREE),
        allocated=layout.total(LIVE),
        requested=int(layout.blocks["requested"][layout.state == LIVE].sum()),
    )
