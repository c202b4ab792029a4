"""Records one test, and says what is wrong with its peak or with what it left behind."""

from __future__ import annotations

import gc
import sys
import tempfile
from pathlib import Path

import numpy as np

from gpuviz import api
from gpuviz.analysis.attribution.by_owner import blocks_of_row, by_owner, by_site
from gpuviz.analysis.attribution.owners import owners_of
from gpuviz.analysis.attribution.shapes import tensors_of
from gpuviz.analysis.blocks.lifetimes import live_at
from gpuviz.analysis.report.text import MOST_OWNERS, owner_lines
from gpuviz.capture.referrers.holders import holders
from gpuviz.core import NEVER, select
from gpuviz.core.array_types import Blocks
from gpuviz.recording.lifecycle import OwnJob
from gpuviz.recording.recorder import Recording
from gpuviz.session.file.mirror import device_name
from gpuviz.session.mode_notice import mode_notice
from gpuviz.session.trace import Trace
from gpuviz.terminal import printable
from gpuviz.units import format_size, format_sizes


def _over_the_limit(trace: Trace, device: int, limit: int) -> list[str]:
    totals, first = trace.totals(device), live_at(trace, device, 0)
    before = 0 if first is None else int(first["size"][first["allocated_at"] == 0].sum())
    if (peak := totals.peak_allocated - before) <= limit:
        return []
    lines = [
        "The test peaked at {1} on {0}, over its limit of {2}:".format(device_name(device), *format_sizes(peak, limit))
    ]
    live = live_at(trace, device, totals.peak_at)
    return lines if live is None else lines + owner_lines(trace, select(live, live["allocated_at"] > 0))


def _made_by_the_test(trace: Trace, live: Blocks) -> Blocks:
    """A module that the test was the first to import may keep constants, which are no leak."""
    owners, made = owners_of(trace), select(live, live["allocated_at"] > 0)
    numbers = np.unique(made["owner"]).tolist()
    importing = [n for n in numbers if any("importlib._bootstrap" in line.file for line in owners[n].stack)]
    return select(made, ~np.isin(made["owner"], importing))


def _left_behind(trace: Trace, device: int) -> list[str]:
    if (live := live_at(trace, device, NEVER - 1)) is None or not len(made := _made_by_the_test(trace, live)):
        return []
    owners, lines, total = owners_of(trace), list[str](), 0
    rows = [blocks_of_row(owners, made, each.owner) for each in by_site(by_owner(owners, made))]
    found = holders(sys.modules["torch"], [set(blocks["address"].tolist()) for blocks in rows])
    for blocks, held_by in zip(rows, found, strict=True):
        tensors, index = tensors_of(trace, blocks)
        is_tensor = np.array([tensor.dtype is not None for tensor in tensors])[index]
        # A library's workspace is the output of no operator, and nothing in Python refers to it.
        if is_tensor.any() or any(holder.kind != "unknown" for holder in held_by):
            blocks = select(blocks, is_tensor) if is_tensor.any() else blocks
            total += int(blocks["size"].sum())
            lines += [*owner_lines(trace, blocks), *(printable(f"  held by {each.name}") for each in held_by[:2])]
    head = f"The test left {format_size(total)} of tensors on {device_name(device)}:"
    return [head, *lines[: 3 * MOST_OWNERS]] if total else []


class MemoryChecks:
    def __enter__(self) -> MemoryChecks:
        gc.collect()  # Otherwise an earlier test's garbage could be freed in this one, and hide a part of its peak.
        self._folder = tempfile.TemporaryDirectory(prefix="gpuviz-")
        file = Path(self._folder.name, "test.gpuviz")
        self._session = api.session_of(OwnJob(Recording(file, cpu=None, max_disk=None, shapes=True, is_last=False)))
        return self

    def __exit__(self, *exception: object) -> None:
        self._session.stop()
        self._folder.cleanup()

    def complaints(self, limit: int | None, *, forbids_leaks: bool) -> list[str]:
        gc.collect()
        with api.run_of(self._session).reading() as run:
            (trace,) = run.traces
            if trace.failure or any(gap.dropped for gap in trace.notes.gaps):
                return [f"The test's memory could not be checked: {trace.failure or 'events were dropped'}."]
            if forbids_leaks and trace.mode == "counters":
                return [f"The test could not be checked for leaks. {mode_notice(trace)}"]
            lines = [line for d in trace.devices if limit is not None for line in _over_the_limit(trace, d, limit)]
            return lines + [line for device in trace.devices if forbids_leaks for line in _left_behind(trace, device)]
