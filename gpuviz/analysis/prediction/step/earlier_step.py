"""Finishes a step that ran out of memory by continuing it as the step before it went on."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from gpuviz.analysis.attribution import roles
from gpuviz.analysis.attribution.loops import loop_with
from gpuviz.analysis.prediction.changes.checkpointing import saves_activations
from gpuviz.analysis.prediction.changes.optimizers import optimizer_steps
from gpuviz.analysis.prediction.recorded.workload import (
    BACKWARD,
    FOREVER,
    FORWARD,
    PlannedBlocks,
    Workload,
    free_at,
    steps_from,
)
from gpuviz.core import select
from gpuviz.core.array_types import Floats, Indexes, Mask, Numbers

_LEAST_SHARED = 0.8  # Of the blocks before the refusal, for the earlier step to be a guide.
_MOST_PASSES_IN_A_STEP = 3  # A GAN has one for each of its models.


def _start_within(workload: Workload, begins: Mask, first: int, end: int) -> int:
    """Where the step in that span begins. An attempt that was refused, and then started again, is no part of it."""
    found = first + np.flatnonzero(begins[first:end])
    refused = np.array([workload.position(oom.time) for oom in workload.trace.notes.ooms])
    starts = workload.blocks["start"][found]
    return int(found[starts > refused[refused < starts[-1]].max(initial=-1)][0])


def step_starts(workload: Workload) -> Indexes:
    """The index of the first block of each step in the loop that failed. There are none if no step came before."""
    blocks, passes, sites = workload.blocks, workload.passes(), workload.sites().site_of
    for stride in range(1, min(_MOST_PASSES_IN_A_STEP, len(passes) - 1) + 1):
        starts = passes[::-stride][::-1]
        if sites[-1] not in (previous := sites[starts[-2] : passes[-stride]]):
            continue
        # An evaluation can come between two steps, so both are taken to begin at the first line that they share.
        current = slice(starts[-1], None)
        shared = sites[current][np.isin(sites[current], previous) & (blocks["phase"][current] == FORWARD)]
        if len(shared):
            spans = zip(starts[-2:], (starts[-1], len(blocks)), strict=True)
            return np.append(starts[:-2], [_start_within(workload, sites == shared[0], *span) for span in spans])
    first, owners = np.flatnonzero(blocks["phase"] > FORWARD).max(initial=-1) + 1, blocks["owner"]
    found = first + loop_with(workload.trace, owners[first:], owners[-1])
    return found if len(found) > 1 and owners[-1] in owners[found[-2] : found[-1]] else found[:0]


def _is_made_once(blocks: PlannedBlocks) -> Mask:
    """A mask of the blocks that a later step does not make again. From torch 2.15, each product has a new workspace."""
    is_kept_workspace = (blocks["role"] == roles.WORKSPACE) & (blocks["end"] == FOREVER)
    return np.isin(blocks["role"], (roles.PARAMETER, roles.STATE)) | is_kept_workspace


def _paired(sites: Numbers, new: Indexes, old: Indexes) -> dict[int, int]:
    """Match each of the `new` indexes with the `old` one that has the same place among its site's blocks."""
    waiting: dict[int, list[int]] = defaultdict(list)
    for index, site in zip(old[::-1].tolist(), sites[old[::-1]].tolist(), strict=True):
        waiting[site].append(index)
    pairs = zip(new.tolist(), sites[new].tolist(), strict=True)
    return {index: waiting[site].pop() for index, site in pairs if waiting[site]}


def _resized(workload: Workload, rest: PlannedBlocks, pairs: dict[int, int]) -> Floats:
    """The sizes of the earlier step's remaining blocks, changed as those that both steps have reached were changed."""
    new, old = workload.blocks[list(pairs)], workload.blocks[list(pairs.values())]
    grows = old["linear"] > 0
    sure = old["least"] > 0 if old["least"].any() else grows
    ratios, weights = new["requested"][sure] / old["requested"][sure].clip(1), old["requested"][sure]
    order = np.argsort(ratios)
    usual = ratios[order][np.searchsorted(weights[order].cumsum(), weights.sum() / 2)] if len(ratios) else 1
    # The same line in an earlier layer shows a block that grows in another way, as attention scores do.
    owners = workload.trace.notes.owners

    def keys(blocks: PlannedBlocks) -> list[tuple[int, int]]:
        return [(owners[n].stack if n in owners else 0, size) for n, size in blocks[["owner", "requested"]].tolist()]

    seen = dict(zip(keys(old[grows]), new["requested"][grows].tolist(), strict=True))
    sizes = rest["requested"] * (1 + rest["linear"] * (usual - 1))
    known = np.array([seen.get(key, -1) for key in keys(rest)])
    return np.where((known >= 0) & (rest["linear"] > 0), known, np.round(sizes))


def _no_longer_saves(new: PlannedBlocks, old: PlannedBlocks) -> bool:
    """Whether this pass has freed most of what the earlier one saved, as an evaluation after a training step does."""
    was_saved = old["role"] == roles.ACTIVATION
    return bool((new["phase"] <= FORWARD).all() and 2 * (new["end"][was_saved] != FOREVER).sum() > was_saved.sum())


def _saves_more(new: PlannedBlocks, old: PlannedBlocks, old_refusal: float) -> bool:
    """Whether the earlier step had freed most of what this one holds, as it has while most layers are frozen."""
    is_held = (new["end"] == FOREVER) & (new["phase"] == FORWARD)
    return bool(2 * (old["end"][is_held] < old_refusal).sum() > is_held.sum())


def _took_another_path(new: Indexes, old: Indexes, pairs: dict[int, int]) -> bool:
    """Whether the two steps made different blocks up to the refusal. At a batch of one, many copies are not needed."""
    reached = old[old <= pairs[int(new[-1])]]
    shared = np.isin(reached, list(pairs.values())).sum()
    return bool(shared < _LEAST_SHARED * max(len(new), len(reached)))


def continued(workload: Workload, previous: int, current: int) -> Workload | None:
    """The workload up to the end of the failed step. The two steps begin at those indexes."""
    blocks, failed = workload.blocks.copy(), len(workload.blocks) - 1
    sites = workload.sites().site_of
    repeats = np.flatnonzero(~_is_made_once(blocks))
    earlier = repeats[(repeats >= previous) & (repeats < current)]
    so_far = np.union1d(repeats[repeats >= current], [failed])
    pairs = _paired(sites, so_far, earlier)
    if failed not in pairs or _took_another_path(so_far, earlier, pairs):
        return None
    trained = (blocks["phase"][earlier] == BACKWARD).any()
    new, old = blocks[list(pairs)], blocks[list(pairs.values())]
    if trained and (_no_longer_saves(new, old) or _saves_more(new, old, blocks["start"][pairs[failed]])):
        return None
    began, turned, now = blocks["start"][[previous, current, failed]]
    shift = now - blocks["start"][pairs[failed]]
    original = workload.blocks
    # The refusal left passing blocks live, so they look like activations or gradients. Their twins show what they are.
    cut_short = [index for index in pairs if blocks["end"][index] == FOREVER]
    blocks["role"][cut_short] = original["role"][[pairs[index] for index in cut_short]]

    def ends_like(twin: int) -> float:
        return max(original["end"][twin] + shift, now + 0.5) if original["end"][twin] < turned else FOREVER

    # A block that the earlier step handed on ends as the one did that it had been handed.
    handed_on, handed_in = (np.flatnonzero(workload.live_at(position - 0.01))[::-1] for position in (turned, began))
    twins = _paired(sites, handed_on[handed_on >= previous], handed_in)
    for index, twin in (twins | pairs).items():
        if blocks["end"][index] == FOREVER:
            free_at(blocks, index, ends_like(twin))

    later = earlier[earlier > pairs[failed]]
    rest = original[later]
    rest["requested"] = _resized(workload, rest, pairs)
    rest["start"] += shift
    free_at(rest, slice(None), np.where(rest["end"] < turned, rest["end"] + shift, FOREVER))
    steps = optimizer_steps(workload)
    steps = steps[(steps["start"] > original["start"][pairs[failed]]) & (steps["end"] < turned)]
    # A graph that had no backward pass is freed whole, and no sooner than the next result takes its variable.
    if saves_activations(original[earlier], now):
        graph = np.setdiff1d(earlier[original["role"][earlier] == roles.ACTIVATION], list(twins))
        returns_at = rest["start"][rest["phase"] == FORWARD].max(initial=now) + 0.2
        free_at(blocks, graph, np.minimum(blocks["end"][graph], returns_at))
    # The first step was handed nothing. So that the result is never too high, its successors replace those blocks.
    for index, copy in zip(later.tolist(), rest, strict=True):
        if blocks["end"][index] != FOREVER or index in twins:
            continue
        if copy["role"] == roles.GRADIENT and not len(steps):  # Gradients are being accumulated.
            copy["end"] = copy["done"] = copy["start"] + 0.1
        else:
            first = rest["start"][rest["phase"] == BACKWARD][0] if copy["role"] == roles.GRADIENT else copy["start"]
            free_at(blocks, index, first - 0.1)
    rest = select(rest, rest["end"] > rest["start"])
    return workload.with_blocks(
        blocks,
        rest,
        steps=np.concatenate([optimizer_steps(workload), steps_from(steps["start"] + shift, steps["end"] + shift)]),
    )
