"""Estimates the rest of a first step after its forward pass: the backward pass, the update, and the next step."""

from __future__ import annotations

import itertools
from collections import Counter

import numpy as np

from gpuviz.analysis import frameworks
from gpuviz.analysis.attribution import roles
from gpuviz.analysis.prediction.changes import optimizers
from gpuviz.analysis.prediction.changes.checkpointing import recomputed
from gpuviz.analysis.prediction.recorded.models import Module, Weight, distinct
from gpuviz.analysis.prediction.recorded.workload import (
    BACKWARD,
    FOREVER,
    FORWARD,
    NO_PHASE,
    OPTIMIZER,
    STEP_ENDS,
    free_at,
    new_blocks,
)
from gpuviz.core import select
from gpuviz.core.array_types import Indexes
from gpuviz.session.tables.model_rows import OptimizerRow

from .draft import Draft, Level

# Each constant has three figures: for the lower bound, the likely step, and the upper bound.
_LIVE_GRADIENTS = (0, 2, 3)  # The activation gradients that are live at once.
_SAVED_WHEN_RECOMPUTED = (0, 0.5, 1)  # The share of a checkpointed layer's blocks that its second run keeps.
_FOR_A_SOFTMAX = 3  # Its backward holds the incoming gradient, a product and the result.
_WORKSPACE_PER_PRODUCT = (2, 15)  # From this torch on, each matmul frees its workspace again.


def _add_workspaces(draft: Draft) -> Indexes:
    """Add cuBLAS's workspaces for the forward and the backward thread. Returns those that the caller must free."""
    workload, blocks = draft.workload, draft.blocks
    size = roles.workspace_sizes(workload.trace, workload.device)[0]
    is_one = (blocks["requested"] == size) & np.isin(blocks["role"], (roles.WORKSPACE, roles.OLDER)) & draft.live
    are_brief = (workload.trace.notes.version_of("torch") or (0, 0)) >= _WORKSPACE_PER_PRODUCT
    if are_brief:
        draft.free(is_one & (blocks["role"] == roles.WORKSPACE))
    is_needed = draft.level > Level.LOWER_BOUND and workload.device >= 0 and workload.models.has(["Linear"])
    count = (1 if are_brief else 2 - int(is_one.sum())) * is_needed
    return draft.add([size] * count, roles.WORKSPACE, BACKWARD, grows=False)[: count * are_brief]


def _missing_gradients(draft: Draft, trained: list[Module]) -> dict[int, list[int]]:
    """The sizes of the gradients that do not exist yet, by module."""
    existing = Counter(draft.blocks["requested"][draft.live & (draft.blocks["role"] == roles.GRADIENT)].tolist())
    owner = {weight.address or id(weight): each for model in trained for each in model.tree for weight in each.weights}
    missing: dict[int, list[int]] = {}
    for weight in distinct(weight for model in trained for weight in model.all_weights if weight.trains)[::-1]:
        existing[weight.bytes] -= 1
        if existing[weight.bytes] < 0:
            missing.setdefault(owner[weight.address or id(weight)].number, []).append(weight.bytes)
    return missing


def _recomputed_bytes(draft: Draft, forward: Indexes) -> dict[int, float]:
    """What each checkpointed layer's second run keeps, by the position of its last block."""
    blocks, models = draft.blocks, draft.workload.models
    inside = forward[recomputed(draft.finished())[forward]].tolist()

    def layer(position: int) -> Module | None:
        lineage = models[blocks["module"][position]].lineage
        twins = (each for each in lineage[1:] if sum(s.form == each.form for s in each.lineage[-2].children) > 1)
        return next(twins, lineage[-1])

    runs = [list(run) for _, run in itertools.groupby(inside, layer)]
    return {run[-1]: blocks["requested"][run].sum() * draft.level.pick(*_SAVED_WHEN_RECOMPUTED) for run in runs}


def add_backward(draft: Draft, trained: list[Module]) -> None:
    """Saved blocks are freed from last to first, and each module's gradients are made as it is reached."""
    workload, refused = draft.workload, draft.workload.blocks[-1]
    draft.free(passing := draft.live & draft.in_step(BACKWARD) & (draft.blocks["linear"] > 0))
    draft.blocks["role"][passing] = roles.TEMPORARY
    brief_workspaces, missing = _add_workspaces(draft), _missing_gradients(draft, trained)
    draft.assumptions += ["the gradients"] if missing else []
    blocks, live = draft.blocks, draft.live
    forward = np.flatnonzero(draft.in_step(FORWARD) & (blocks["role"] != roles.WORKSPACE))
    again, lives = _recomputed_bytes(draft, forward), draft.level.pick(*_LIVE_GRADIENTS)
    if again:  # No graph holds the layers' cast weights, so they end with the forward pass.
        draft.free(blocks["role"] == roles.CAST)
    reached = forward[blocks["module"][forward] == refused["module"]] if refused["phase"] == BACKWARD else []
    last = max(reached, default=draft.now)
    added: list[tuple[float, ...]] = []  # The size, role, module, life, owner and tensor of each new block.
    for position in forward[::-1].tolist():
        size, module, grows, owner, tensor = blocks[["requested", "module", "linear", "owner", "tensor"]][
            position
        ].item()
        added += [(each, roles.GRADIENT, module, FOREVER, 0, 0) for each in missing.pop(module, ())]
        if position <= last and lives:
            added += [(again[position], roles.TEMPORARY, module, 2 * lives, 0, 0)] if position in again else []
            # Estimated temporaries, which have no owner, already cover the backward pass.
            copies = _FOR_A_SOFTMAX if workload.tensors[tensor].operator in frameworks.SOFTMAXES else 1
            added += [(size, roles.TEMPORARY, module, lives + copies - 1, owner, tensor)] * (
                copies if grows and (owner or live[position]) else 0
            )
        free_at(blocks, position, min(blocks["end"][position], draft.now + len(added)))
    added += [(size, roles.GRADIENT, module, FOREVER, 0, 0) for module, sizes in missing.items() for size in sizes]
    new = new_blocks([size for size, *_ in added], roles.GRADIENT, BACKWARD, origin=draft.origin)
    _, new["role"], new["module"], life, new["owner"], new["tensor"] = np.array(added, np.int64).reshape(-1, 6).T
    free_at(new, slice(None), new["start"] + life)
    new["linear"] = new["least"] = new["most"] = new["role"] == roles.TEMPORARY
    draft.append(new)
    draft.free(brief_workspaces)
    # What the job computed from the model's outputs is freed with the graph, at the latest.
    draft.free(draft.in_step(NO_PHASE) & (draft.blocks["linear"] > 0))


def _needs(draft: Draft, weights: list[Weight], *, has_stepped: bool) -> optimizers.Needs:
    """An optimizer that gpuviz has no model of is assumed to be AdamW, except in the lower bound."""
    workload, state, temporaries = draft.workload, list[int](), list[list[int]]()
    rows = optimizers.recorded(workload)
    is_unrecorded = not rows and workload.models.is_coarse and not workload.trace.notes.models
    for row in [OptimizerRow("", "", {})] if is_unrecorded else rows:
        own, on_gpu = optimizers.updated_by(row, weights), workload.device >= 0
        if (needs := optimizers.first_needs(row, own, on_gpu=on_gpu)) is None:
            is_assumed = draft.level > Level.LOWER_BOUND and not has_stepped
            usual = "fused" if frameworks.trainer_of(workload.trace.notes) == "transformers" else "adamw"
            needs = optimizers.needs_of(usual if is_assumed else "sgd", own, on_gpu=on_gpu)
        state, temporaries = state + needs.state, temporaries + needs.temporaries
        draft.assumptions += (
            [f"{row.name or 'an unknown optimizer'}'s state"] if needs.state and not has_stepped else []
        )
    older = draft.blocks[: draft.first]
    existing = older["requested"][(older["role"] == roles.STATE) & (older["end"] == FOREVER)].tolist()
    # After a step, more state comes only if layers were unfrozen. If no state is seen, it is not on this device.
    is_complete = has_stepped and (draft.level is Level.LOWER_BOUND or not existing or sum(existing) >= sum(state))
    return optimizers.Needs([] if is_complete else list((Counter(state) - Counter(existing)).elements()), temporaries)


def add_update_and_next_step(draft: Draft, trained: list[Module]) -> None:
    """The second step is the first one that has the optimizer's state beside its activations."""
    weights = distinct(weight for model in trained for weight in model.all_weights)
    in_update, has_state = draft.in_step(OPTIMIZER), roles.STATE in draft.blocks["role"][: draft.first]
    gradients = np.flatnonzero((draft.blocks["role"] == roles.GRADIENT) & draft.live)
    if in_update.any() and draft.workload.models.is_coarse and not draft.workload.trace.notes.optimizers:
        weights = list(map(Weight, draft.blocks["requested"][gradients].tolist()))
    needs = _needs(draft, weights, has_stepped=has_state or len(draft.workload.step_ends()) > 0)
    draft.free(in_update)  # The update that failed is estimated again, with its state.
    draft.blocks["role"][in_update] = roles.TEMPORARY
    passes = draft.blocks[draft.first :][~in_update[draft.first :]]
    update = optimizers.step_blocks(needs, 0, draft.origin)
    marker = new_blocks([0], STEP_ENDS, NO_PHASE)
    draft.append(update.blocks)
    draft.append(marker)
    # A first step cannot show whether the loop keeps its gradients through the next forward pass. Many do.
    if draft.level < Level.HIGHEST or frameworks.trainer_of(draft.workload.trace.notes) == "transformers":
        draft.free(gradients)
    again = select(passes, (passes["end"] < FOREVER) | (passes["role"] == roles.GRADIENT))
    next_step = draft.append(again)
    in_backward = next_step[again["phase"] == BACKWARD]
    free_at(draft.blocks, gradients, np.minimum(draft.blocks["end"][gradients], in_backward.min(initial=draft.now)))
    draft.append(select(update.blocks, update.is_brief))
    draft.append(marker)
