"""Asks what keeps the selected block or owner alive. Only the job's own process can answer."""

from __future__ import annotations

import numpy as np

from gpuviz.analysis.attribution.by_owner import by_owner
from gpuviz.analysis.attribution.owners import owners_of
from gpuviz.analysis.blocks.lifetimes import live_at
from gpuviz.core import NEVER, select
from gpuviz.core.array_types import Blocks
from gpuviz.session.run import Run
from gpuviz.session.trace import Trace

from .focus import Focus, Holders


def can_ask(run: Run, trace: Trace, focus: Focus) -> bool:
    reachable = run.job is not None and trace.path == run.own_file and not trace.finished
    return reachable and focus.selection is not None and not focus.exporting


def still_live(trace: Trace, device: int | None, focus: Focus) -> Blocks:
    """The blocks of the selection that are live at the end of the recording."""
    block, live = focus.block, live_at(trace, device or 0, NEVER - 1)
    assert live is not None  # The end of a recording is never trimmed.
    if block is not None:
        return select(live, (live["address"] == block["address"]) & (live["allocated_at"] == block["allocated_at"]))
    owners = owners_of(trace)
    alike = [each.number for each in by_owner(owners, live) if each.owner.row == owners[focus.owner or 0].row]
    return select(live, np.isin(live["owner"], alike))


def ask(run: Run, trace: Trace, device: int | None, focus: Focus, now: int) -> Holders | None:
    """The search holds the job's GIL, so it is made only when the user asks."""
    if run.job is None or not can_ask(run, trace, focus):
        return None
    addresses = still_live(trace, device, focus)["address"].tolist()
    return Holders(focus.selection, [holder.name for holder in run.job.holders(addresses)] if addresses else [], now)
