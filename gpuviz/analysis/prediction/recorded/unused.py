"""Matches the variables that the job would not have read again with the blocks that they hold."""

from __future__ import annotations

import numpy as np

from gpuviz.core import NEVER
from gpuviz.core.array_types import Blocks, Mask
from gpuviz.session.tables.rows import Oom
from gpuviz.session.tables.variable_rows import UnusedRow
from gpuviz.session.trace import Trace

from .models import Models

_WORTH_NAMING = 0.005  # A share of the allocated bytes.


def unused_blocks(trace: Trace, blocks: Blocks, models: Models, oom: Oom | None) -> tuple[tuple[UnusedRow, ...], Mask]:
    """Those variables, the largest first, and a mask of their blocks. With no `oom`, it is for a measured step."""
    notes, calls = trace.notes, trace.notes.calls.rows
    since = oom.time if oom else 0 if "measured" in notes.info else NEVER
    until = min((each.time for each in notes.ooms if oom and each.time > since), default=NEVER)
    rows = [row for row in notes.unused.values() if since <= row.time < until and row.name.isidentifier()]
    if not rows:
        return (), np.zeros(len(blocks), bool)
    time = oom.time if oom else rows[0].time
    # A script may be finished with its model's name while the backward pass still needs the weights.
    stepped = notes.steps.rows["time"]
    latest = calls[(calls["time"] <= time) & (calls["time"] > stepped[stepped < time].max(initial=0))][-1:]
    in_use = {weight.address for number in latest["module"] for weight in models[number].all_weights}
    is_live = (blocks["allocated_at"] < time) & (blocks["free_requested_at"] >= time)
    masks = [is_live & np.isin(blocks["address"], row.addresses) for row in rows]
    sizes, least = (
        [blocks["requested"][mask].sum() for mask in masks],
        blocks["requested"][is_live].sum() * _WORTH_NAMING,
    )
    order = [n for n in np.argsort(sizes)[::-1].tolist() if sizes[n] > least and in_use.isdisjoint(rows[n].addresses)]
    return tuple(rows[index] for index in order), np.any(
        [np.zeros(len(blocks), bool), *(masks[n] for n in order)], axis=0
    )
