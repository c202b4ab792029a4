"""Estimates the rest of a step that ran out of memory from the previous step."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from gpuviz.analysis.attribution import roles
from gpuviz.analysis.attribution.loops import loop_with
from gpuviz.analysis.prediction.recorded.workload import (
    BACKWARD,
    FOREVER,
    FORWARD,
    STEP_ENDS,
    PlannedBlocks,
    Workload,
    free_at,
)
from gpuviz.core import select
from gpuviz.core.array_types import Floats, Indexes, Mask, Numbers

_LEAST_SHARED = 0.8  # The share of the failed step's blocks that the previous step must also have.
_MOST_PASSES_IN_A_STEP = 3  # A GAN has one for each of its models.


def _start_within(workload: Workload, begins: Mask, first: int, end: int) -> int:
    """Where the step in that span begins. An attempt that ran out of memory and was retried is left out."""
    found = first + np.flatnonzero(begins[first:end])
    failed = np.array([workload.position(oom.time) for oom in workload.trace.notes.ooms])
    return int(found[found >= failed[failed <= found[-1]].max(initial=0)][0])


def step_starts(workload: Workload) -> Indexes:
    """The first position of each step in the loop that failed. There are none if no step came before."""
    blocks, passes, (_, sites) = workload.blocks, workload.passes(), workload.sites()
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
    requests = first + np.flatnonzero(blocks["role"][first:] >= 0)
    found = requests[loop_with(workload.trace, owners[requests], owners[-1])]
    return found if len(found) > 1 and owners[-1] in owners[found[-2] : found[-1]] else found[:0]


def _is_made_once(blocks: PlannedBlocks) -> Mask:
    """A mask of the blocks that a later step does not allocate again.

    From torch 2.15, each matmul has a new workspace.
    """
    is_kept_workspace = (blocks["role"] == roles.WORKSPACE) & (blocks["end"] == FOREVER)
    return np.isin(blocks["role"], (roles.PARAMETER, roles.STATE)) | is_kept_workspace


def _paired(sites: Numbers, new: Indexes, old: Indexes) -> dict[int, int]:
    """Match each of the `new` indexes with the `old` one that has the same place among its site's blocks."""
    waiting: dict[int, list[int]] = defaultdict(list)
    for index, site in zip(old[::-1].tolist(), sites[old[::-1]].tolist(), strict=True):
        waiting[site].append(index)
    pairs = zip(new.tolist(), sites[new].tolist(), strict=True)
    return {index: waiting[site].pop() for index, site in pairs if waiting[site]}


def _resized(workload: Workload, rest: PlannedBlocks, new: PlannedBlocks, old: PlannedBlocks) -> Floats:
    """Scale the previous step's remaining blocks by how its `old` blocks differ from this step's `new` ones."""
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
    return np.where((known >= 0) & (rest["least"] > 0), known, np.round(sizes))


def _is_a_guide(workload: Workload, so_far: Indexes, earlier: Indexes, pairs: dict[int, int]) -> bool:
    """Whether the previous step predicts this one.

    It does not if it took another path, ran in another grad mode, or saved far less, as with frozen layers.
    """
    if so_far[-1] not in pairs:
        return False
    reached = earlier[earlier <= (twin := pairs[int(so_far[-1])])]
    if np.isin(reached, list(pairs.values())).sum() < _LEAST_SHARED * max(len(so_far), len(reached)):
        return False
    new, old = workload.blocks[list(pairs)], workload.blocks[list(pairs.values())]
    is_held = (new["end"] == FOREVER) & (new["phase"] == FORWARD)
    trained, grad = (workload.blocks["phase"][earlier] == BACKWARD).any(), workload.calls["grad"]
    saves_more = 2 * (old["end"][is_held] <= twin).sum() > is_held.sum()
    stopped_saving = grad[old["call"][-1]] == 1 and grad[new["call"][-1]] == 0 and not workload.models.is_coarse
    return not (trained and (saves_more or stopped_saving))


def continued(workload: Workload, previous: int, current: int) -> Workload | None:
    """The workload up to the end of the failed step. The two steps begin at those positions."""
    original, (_, sites) = workload.blocks, workload.sites()
    blocks, failed, repeats = original.copy(), len(original) - 1, np.flatnonzero(~_is_made_once(original))
    earlier = repeats[(repeats >= previous) & (repeats < current)]
    so_far = np.union1d(repeats[repeats >= current], [failed])
    if not _is_a_guide(workload, so_far, earlier, pairs := _paired(sites, so_far, earlier)):
        return None
    shift = failed - pairs[failed]
    # The OOM left temporaries live, so they look like activations or gradients. Take their roles from the previous
    # step.
    cut_short = [index for index in pairs if blocks["end"][index] == FOREVER]
    for name in ("role", "linear", "least", "most"):
        blocks[name][cut_short] = original[name][[pairs[index] for index in cut_short]]
    # A block that outlived the previous step is freed where its match from the step before that was.
    handed_on, handed_in = (np.flatnonzero(workload.handed_to(position))[::-1] for position in (current, previous))
    twins = _paired(sites, handed_on[handed_on >= previous], handed_in)
    for index, twin in (twins | pairs).items():
        if blocks["end"][index] == FOREVER and original["end"][twin] <= current:
            free_at(blocks, index, max(original["end"][twin] + shift, failed + 1))

    later = earlier[earlier > pairs[failed]]
    rest = original[later]
    rest["requested"] = _resized(workload, rest, original[list(pairs)], original[list(pairs.values())])
    rest["is_unused"] = False
    rest["start"], rest["time"], rest["call"] = rest["start"] + shift, 0, original["call"][-1]
    free_at(rest, slice(None), np.where(rest["end"] <= current, rest["end"] + shift, FOREVER))
    # A graph with no backward pass is freed all at once, when the next output replaces it in its variable.
    if workload.calls["grad"][original["call"][pairs[failed]]]:
        graph = np.setdiff1d(earlier[original["role"][earlier] == roles.ACTIVATION], list(twins))
        returns_at = rest["start"][rest["phase"] == FORWARD].max(initial=failed) + 1
        free_at(blocks, graph, np.minimum(blocks["end"][graph], returns_at))
    # A first step inherits no blocks to match. Free its leftovers as they are replaced, so as not to overestimate.
    backward_at, accumulates = rest["start"][rest["phase"] == BACKWARD][:1], STEP_ENDS not in rest["role"]
    for at in np.flatnonzero((blocks["end"][later] == FOREVER) & ~np.isin(later, list(twins))).tolist():
        if (is_gradient := rest["role"][at] == roles.GRADIENT) and accumulates:
            free_at(rest, at, rest["start"][at] + 1)
        else:
            free_at(blocks, later[at], backward_at.min(initial=rest["start"][at]) if is_gradient else rest["start"][at])
    return workload.with_blocks(blocks, select(rest, rest["end"] > rest["start"]))
