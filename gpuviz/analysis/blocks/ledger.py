"""Accounts for a device's memory at one moment, from the driver's total down to the bytes of tensors."""

from __future__ import annotations

from collections import Counter
from typing import TypedDict

import numpy as np

from gpuviz.core.array_types import Sizes, Times
from gpuviz.session.tables.rows import DriverSample
from gpuviz.session.trace import Trace

from .lifetimes import FREE, LIVE, PENDING_FREE, Layout, layout_at


class Ledger(TypedDict):
    total: int | None
    outside: int | None  # In use outside PyTorch's segments, by this process or by others.
    others: int | None  # The part of that which belongs to other processes.
    cached: int
    pooled: int  # The part of that which lies in a CUDA graph's or a MemPool's pool, and so is free only for it.
    pending: int
    allocated: int
    requested: int


def driver_at(trace: Trace, device: int, time: int) -> DriverSample:
    """The driver's figures as they were last sampled by `time`."""
    series = trace.notes.driver.get(device)
    sample = (series.at(time) if series else None) or DriverSample(device, time)
    return sample._replace(total=sample.total or trace.notes.properties(device).get("total_memory"))


def ledger(trace: Trace, device: int, time: int, layout: Layout) -> Ledger:
    driver, free = driver_at(trace, device, time), layout.state == FREE
    private = [number for number, origin in trace.notes.origins.items() if origin.is_private_pool]
    in_pool = np.isin(layout.segments["origin"], private)[layout.segment_of]
    return Ledger(
        total=driver.total,
        outside=driver.outside,
        others=driver.others,
        cached=layout.total(FREE),
        pooled=int(layout.blocks["size"][free & in_pool].sum()),
        pending=layout.total(PENDING_FREE),
        allocated=layout.total(LIVE),
        requested=int(layout.blocks["requested"][layout.state == LIVE].sum()),
    )


def private_pools(trace: Trace, device: int) -> list[int]:
    """The reserved bytes of each CUDA graph's or MemPool's pool, at the end of the recording."""
    pools = {number: origin.pool for number, origin in trace.notes.origins.items() if origin.is_private_pool}
    layout = layout_at(trace, device, trace.end) if pools and trace.has_segments(device) else None
    sizes = Counter[str]()
    for origin, size in layout.segments[["origin", "size"]].tolist() if layout else ():
        if origin in pools:
            sizes[pools[origin]] += size
    return list(sizes.values())


def outside_torch(trace: Trace, device: int, times: Times) -> Sizes:
    """The bytes outside PyTorch at each time, less other processes' if those are known. It is 0 before any sample."""
    if not (series := trace.notes.driver.get(device)):
        return np.zeros(len(times), np.int64)
    index = np.searchsorted(series.rows["time"], times, "right") - 1
    samples = series.rows[np.maximum(index, 0)]
    held = samples["used"] - samples["reserved"] - samples["others"].clip(0)
    return np.where((index >= 0) & (samples["reserved"] >= 0), held.clip(0), 0)
