"""A device's capacity, as the header and the timeline show it. The findings use the same figure."""

from __future__ import annotations

from gpuviz.analysis.blocks.ledger import driver_at
from gpuviz.analysis.prediction.allocator import limits
from gpuviz.analysis.prediction.allocator.limits import Limit
from gpuviz.session.cache import Lag
from gpuviz.session.tables.versions import NOTES, Table
from gpuviz.session.trace import Trace


def capacity(trace: Trace, device: int) -> Limit | None:
    peak = trace.totals(device).peak_reserved

    def work_out() -> Limit | None:
        limit = limits.of_run(trace, device)
        if limit is None or peak <= limit.bytes or limits.measured_against(trace, device):
            return limit
        # The limit that an OOM ran into has been lifted since.
        driver = driver_at(trace, device, trace.end)
        capacity = driver.limit or (driver.total and driver.total - (driver.outside or 0))
        return Limit(max(capacity, peak), bool(driver.limit)) if capacity else None

    # Only a new peak can change the capacity, and the layout at an OOM is too costly to read for every frame.
    return trace.cache.get((capacity, device), work_out, reads=NOTES, lag=Lag(Table.EVENTS | Table.CLOCK, peak))
