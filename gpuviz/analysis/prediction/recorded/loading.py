"""Reads a span of a recording into a workload."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import replace

import numpy as np

from gpuviz.analysis import frameworks
from gpuviz.analysis.attribution import roles
from gpuviz.analysis.attribution.owners import owners_of
from gpuviz.analysis.attribution.shapes import Tensor, tensors_of
from gpuviz.analysis.blocks.lifetimes import blocks_between
from gpuviz.analysis.fatal_errors import settles_at
from gpuviz.core import BLOCK, CPU, NEVER, select
from gpuviz.core.array_types import Blocks, RoleNumbers, Times
from gpuviz.errors import GpuvizError
from gpuviz.session.tables.rows import PHASES, Oom
from gpuviz.session.trace import Trace

from . import coarse
from .models import Models, recorded_models
from .unused import unused_blocks
from .workload import (
    CACHE_EMPTIED,
    FOREVER,
    NO_PHASE,
    PLANNED,
    STEP_ENDS,
    PlannedBlocks,
    Workload,
    new_blocks,
)

CHUNKS_READ = 4  # A prediction reads this many chunks, so that it costs the same however long the run is.


def span_around(trace: Trace, device: int, time: int) -> tuple[int, int]:
    starts, chunks = trace.chunks(device)
    middle = max(bisect_right(starts, time) - 1, 0)
    if not chunks or not chunks[middle].offset:
        raise GpuvizError(f"{trace.name}: the detail that a prediction needs was trimmed to keep within max_disk")
    last = min(max(middle + 2, CHUNKS_READ), len(starts))
    first = max(last - CHUNKS_READ, 0)
    since, until = trace.untrimmed_around(device, time)
    return max(starts[first] if first else 0, since), min(starts[last] - 1 if last < len(starts) else NEVER - 1, until)


def _releases(trace: Trace, device: int, start: int, end: int) -> Times:
    """The times at which segments were released, except where the allocator may have done so to avoid an OOM."""
    replay = trace.replay_at(device, end)
    if replay is None or len(trace.notes.retries) or trace.notes.ooms or "measured" in trace.notes.info:
        return np.zeros(0, np.int64)
    ends = replay.spans()["end"]
    return np.unique(ends[(ends >= start) & (ends <= end)])


def _markers(times: Times, role: int) -> PlannedBlocks:
    markers = new_blocks([0] * len(times), role, NO_PHASE)
    markers["time"] = markers["end"] = markers["done"] = times
    return markers


def _describe(trace: Trace, blocks: PlannedBlocks, models: Models) -> None:
    """Fill in each block's module. If a layer calls one that is in no model, its blocks count as the layer's."""
    numbers, index = np.unique(blocks["owner"], return_inverse=True)
    modules, is_stray = [], []
    for number in numbers.tolist():
        owner, row = owners_of(trace)[number], trace.notes.owners.get(number)
        modules.append(module := models.named(owner.module, row.module if row else 0))
        is_stray.append(not module.parent and sum(e.function == frameworks.MODULE_CALL for e in owner.stack) > 1)
    lender = np.maximum.accumulate(np.where(np.array(is_stray, bool)[index], 0, np.arange(len(blocks))))
    blocks["module"] = np.array([module.number for module in modules], int)[index][lender]


def _older_weights(trace: Trace, models: Models) -> PlannedBlocks:
    """CPU tensors that are older than the recording have no blocks, but the weights among them are known."""
    seen = set(blocks_between(trace, CPU, 0, NEVER - 1)["address"].tolist())
    sizes = [each.bytes for each in models.weights if each.is_here and each.address not in seen]
    return new_blocks(sizes, roles.PARAMETER, NO_PHASE)


def _with_calls(workload: Workload, start: int, end: int) -> Workload:
    notes, blocks = workload.trace.notes, workload.blocks
    if workload.models.is_coarse:
        calls = coarse.calls(workload)
        inputs = {number: [tensor] for number, tensor in enumerate(workload.tensors) if tensor.shape}
    else:
        calls = select(notes.calls.rows, (notes.calls.rows["time"] >= start) & (notes.calls.rows["time"] <= end))
        calls = calls.take(np.argsort(calls["time"], kind="stable"))
        rows = filter(None, map(notes.inputs.get, np.unique(calls["inputs"]).tolist()))
        inputs = {row.number: [Tensor(None, kind, tuple(shape)) for kind, shape in row.tensors] for row in rows}
    blocks["call"] = np.searchsorted(calls["time"], blocks["time"], "right")
    return replace(workload, calls=np.concatenate([workload.calls, calls]), inputs=inputs)


def _models(trace: Trace, device: int, found: Blocks, role: RoleNumbers, oom: Oom | None) -> Models:
    """Even a new file lacks these facts if its model was freed just after its first call."""
    rows = filter(None, map(trace.notes.owners.get, np.unique(found["owner"]).tolist()))
    models = recorded_models(trace.notes, device, (row.module for row in rows), oom.time if oom else NEVER)
    is_described = trace.notes.module_facts and (models.weights or roles.PARAMETER not in role)
    return models if is_described else coarse.models(trace, found, role)


def load(
    trace: Trace, device: int, *, span: tuple[int, int] | None = None, oom: Oom | None = None, whole: bool = False
) -> Workload:
    """Load the blocks of a span, by default the one around the peak.

    With `oom`, the span ends with the failed allocation. With `whole`, CPU weights that are older than the recording
    count too.
    """
    start, end = span or span_around(trace, device, oom.time if oom else trace.totals(device).peak_at)
    end = oom.time if oom else end
    found = blocks_between(trace, device, start, end, to_their_ends=False)
    role = roles.roles_of(trace).judge(found, device, until=settles_at(oom) if oom else NEVER)
    if oom:
        refused = np.array([(0, oom.requested, oom.requested, oom.time, NEVER, NEVER, oom.owner, oom.origin)], BLOCK)
        found, role = np.append(found, refused), np.append(role, roles.roles_of(trace).guesses(refused["owner"]))
    models = _models(trace, device, found, role, oom)
    sizes = {each.bytes * part for each in models.weights for part in (1, each.shards)}
    if oom and role[-1] == roles.GRADIENT and sizes and oom.requested not in sizes:
        role[-1] = roles.TEMPORARY
    blocks, (tensors, tensor) = np.zeros(len(found), PLANNED), tensors_of(trace, found)
    unused, blocks["is_unused"] = unused_blocks(trace, found, models, oom)
    models = models.without(found["address"][blocks["is_unused"]].tolist())
    blocks["time"], blocks["role"], blocks["tensor"] = np.maximum(found["allocated_at"], start), role, tensor + 1
    blocks["end"], blocks["done"] = found["free_requested_at"], found["freed_at"]
    for name in ("requested", "owner", "origin"):
        blocks[name] = found[name]
    numbers, index = np.unique(found["owner"], return_inverse=True)
    blocks["phase"] = np.array([PHASES.index(owners_of(trace)[each].phase) for each in numbers.tolist()], int)[index]
    # Skip a pass that began before the span. A lazy module allocates its weights in its first pass.
    blocks["phase"][(found["allocated_at"] < start) | (role == roles.PARAMETER)] = NO_PHASE
    _describe(trace, blocks, models)
    steps = trace.notes.steps.rows
    ends = steps["time"][(steps["start"] >= start) & (steps["time"] <= end) & (steps["start"] < steps["time"])]
    ends = ends if len(trace.notes.steps) else blocks["time"][coarse.step_ends(blocks["phase"])]
    parts = [select(blocks, blocks["end"] > start), _markers(ends, STEP_ENDS)]
    blocks = np.concatenate([*parts, _markers(_releases(trace, device, start, end), CACHE_EMPTIED)])
    times = np.sort(blocks["time"])
    for name, column in (("start", "time"), ("end", "end"), ("done", "done")):
        blocks[name] = np.where(blocks[column] <= end, np.searchsorted(times, blocks[column]), FOREVER)
    older = _older_weights(trace, models) if whole and device == CPU else blocks[:0]
    older["start"], older["time"] = 0, times[0] if len(times) else 0
    no_call = np.zeros(1, trace.notes.calls.rows.dtype)
    workload = Workload(
        trace, device, blocks, models, [Tensor(), *tensors, Tensor(frameworks.DRAFTED_LOSS)], no_call, {}, unused
    )
    return _with_calls(workload.with_blocks(older, blocks), start, end)
