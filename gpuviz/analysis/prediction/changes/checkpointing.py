"""Changes a workload as activation checkpointing would, or as `torch.no_grad()` would."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

import numpy as np

from gpuviz.analysis import frameworks
from gpuviz.analysis.attribution import roles
from gpuviz.analysis.attribution.module_names import unwrapped
from gpuviz.analysis.prediction.recorded.models import Module
from gpuviz.analysis.prediction.recorded.workload import (
    BACKWARD,
    FOREVER,
    FORWARD,
    Insertion,
    PlannedBlocks,
    Workload,
    free_at,
)
from gpuviz.core.array_types import Indexes, Mask, Numbers
from gpuviz.errors import GpuvizError
from gpuviz.units import listed

_LATER_TENSORS = 4  # Without autograd, a tensor is gone once about this many later ones have been made.
_SMALL = 0.01  # A share of a call's largest block. Anything smaller is a statistic or an index.
_WORTH_CHECKPOINTING = 0.02  # The least share of the activations.
# A forward pass keeps blocks with these roles whether or not autograd records it.
KEPT_WITHOUT_AUTOGRAD = (roles.CAST, roles.KV_CACHE, roles.WORKSPACE)


def _is_named(module: Module, patterns: Sequence[str]) -> bool:
    """A `*` stays within one part of a path."""
    wanted = [re.sub(r" \(\w+\)$", "", pattern).split(".") for pattern in patterns]
    paths = [path.split(".") for path in (module.path, unwrapped(module.path)) if path]
    return any(len(path) == len(each) and all(map(fnmatchcase, path, each)) for path in paths for each in wanted)


def in_words(patterns: Sequence[str]) -> str:
    """Name the layers for a message. The layers of an outermost Sequential have only numbers."""
    if tuple(patterns) == ("*",):
        return "each of the model's layers"
    return "layers " * all(each.rstrip("*").isdecimal() for each in patterns) + ", ".join(patterns)


def _units(workload: Workload, patterns: Sequence[str]) -> Numbers:
    """For each block, the number of the outermost chosen module that it was made in, or 0."""
    numbers, index = np.unique(workload.blocks["module"], return_inverse=True)
    chosen = ((each.number for each in workload.models[n].lineage if _is_named(each, patterns)) for n in numbers)
    return np.array([next(each, 0) for each in chosen], int)[index]


def chosen_layers(workload: Workload, patterns: Sequence[str]) -> dict[Module, list[Module]]:
    """The chosen modules of each model that has a backward pass through them, whether or not they have run yet."""
    trained = {
        workload.models[n].lineage[0]
        for n in np.unique(workload.blocks["module"][workload.blocks["phase"] == BACKWARD])
    }
    found = {root: [each for each in root.tree if _is_named(each, patterns)] for root in workload.models.roots}
    return {root: layers for root, layers in found.items() if layers and root in trained}


def _repeated_layers(parent: Module) -> Iterator[list[Module]]:
    """The outermost groups of sibling modules of one class.

    Plain Linears do not count, since each saves only its input.
    """
    groups = defaultdict[str, list[Module]](list)
    for child in parent.children:
        core = next(each for each in child.tree if len(each.children) != 1 or each.weights)  # Inside its wrappers.
        groups[core.kind] += [child] if core.children and child.all_weights else []
    for group in groups.values():
        inner = [layers for member in group for layers in _repeated_layers(member)]
        is_stage = all(member.builtin == "Sequential" for member in group) and inner
        yield from inner if len(group) < 2 or group[0].is_container or is_stage else [group]


def usual_patterns(workload: Workload) -> list[str]:
    """Patterns for the repeated layers that hold the activations."""
    saved, patterns = workload.blocks[workload.blocks["role"] == roles.ACTIVATION], []
    for layers in (layers for root in workload.models.roots if root.trains for layers in _repeated_layers(root)):
        held = saved["requested"][np.isin(saved["module"], [each.number for layer in layers for each in layer.tree])]
        if held.sum() > saved["requested"].sum() * _WORTH_CHECKPOINTING:
            paths = [unwrapped(layer.path) for layer in layers]
            pattern, siblings = f"{os.path.commonprefix(paths)}*", layers[0].lineage[-2].children
            patterns += [pattern] if [each for each in siblings if _is_named(each, [pattern])] == layers else paths
    return list(dict.fromkeys(patterns))


def recomputed(workload: Workload) -> Mask:
    """A mask of the forward blocks that the recorded job already checkpoints."""
    inside = workload.made_by(lambda owner: frameworks.CHECKPOINTS.is_among(owner.stack))
    return inside & (workload.blocks["phase"] == FORWARD)


def _calls(blocks: PlannedBlocks, units: Numbers) -> list[tuple[Indexes, int]]:
    """Each forward call of a chosen module, as its blocks' indexes, with the position where its backward begins."""
    inside = np.flatnonzero((units > 0) & np.isin(blocks["phase"], (FORWARD, BACKWARD)))
    inside = inside[blocks["role"][inside] != roles.WORKSPACE]  # Such a block is neither saved nor recomputed.
    edges = np.flatnonzero((np.diff(units[inside]) != 0) | (np.diff(blocks["phase"][inside]) != 0)) + 1
    found, waiting, in_backward = [], dict[int, list[Indexes]](), False
    for run in np.split(inside, edges) if len(inside) else ():
        unit, is_backward = int(units[run[0]]), bool(blocks["phase"][run[0]] == BACKWARD)
        if in_backward and not is_backward:
            waiting.clear()
        in_backward = is_backward
        if not is_backward:
            waiting.setdefault(unit, []).append(run)
        elif waiting.get(unit):
            found.append((waiting[unit].pop(), int(run[0])))
    return found


def _outputs(made: PlannedBlocks, survives: Mask, backward_at: int) -> Mask:
    """A mask of the blocks that outlive a call even without autograd: its last large tensor, and whatever is kept
    elsewhere.
    """
    tensors = survives & (made["role"] != roles.CAST)
    large = tensors & (made["requested"] >= made["requested"][tensors].max(initial=0) * _SMALL)
    is_for_others = (made["end"] == FOREVER) | (made["end"] <= backward_at)
    return (np.arange(len(made)) == np.flatnonzero(large).max(initial=-1)) | (tensors & is_for_others)


def _soon_after(made: PlannedBlocks) -> Indexes:
    """Estimate where each of these forward blocks would be freed if autograd did not save it."""
    large = made["start"][made["requested"] >= made["requested"].max(initial=0) * _SMALL]
    later = np.append(large, np.full(_LATER_TENSORS, FOREVER))
    return np.minimum(made["end"], later[np.searchsorted(large, made["start"], "right") + _LATER_TENSORS - 1] + 1)


def checkpointed(workload: Workload, patterns: Sequence[str]) -> Workload:
    """Each chosen call keeps only its result, and runs again just before its backward pass."""
    units, blocks = _units(workload, patterns), workload.blocks.copy()
    if not units.any():
        known = usual_patterns(workload)
        hint = f"try {listed(known)}" if known else "this recording names no repeated layers"
        raise GpuvizError(f"checkpoint: {','.join(patterns)!r} matches no module that ran; {hint}")
    if (recomputed(workload) & (units > 0)).any():
        raise GpuvizError(f"checkpoint: the recorded job already checkpoints {','.join(patterns)!r}")
    if not (calls := _calls(blocks, units)):
        raise GpuvizError("checkpoint: those modules have no backward pass in this recording, so nothing would change")
    backward, again = np.flatnonzero(blocks["phase"] == BACKWARD), []
    for run, backward_at in calls:
        made, returns_at = blocks[run], int(run[-1]) + 1
        survives = made["end"] > returns_at
        outputs, saved = (
            _outputs(made, survives, backward_at),
            survives & (made["end"] > backward_at) & (made["end"] != FOREVER),
        )
        is_needed = saved | (made["start"] < run[-1])
        again.append(Insertion(backward_at, made[is_needed], ~saved[is_needed]))
        again[-1].blocks["phase"] = BACKWARD
        free_at(blocks, run[survives & ~outputs], np.minimum(_soon_after(made), returns_at)[survives & ~outputs])
        # Autocast keeps its copies of the weights until the whole forward pass ends.
        free_at(blocks, run[survives & (made["role"] == roles.CAST)], backward[np.searchsorted(backward, returns_at)])
        kept_until = backward_at if units[returns_at] else np.minimum(made["end"], backward_at)
        free_at(blocks, run[outputs], np.where(made["end"] == FOREVER, FOREVER, kept_until)[outputs])
    return workload.with_inserted(blocks, again)


def unused_graphs(workload: Workload) -> Mask:
    """A mask of the blocks of the calls that autograd recorded in eval mode, and that no backward pass follows."""
    blocks, calls = workload.blocks, workload.calls
    has_backward = np.bincount(blocks["call"], blocks["phase"] == BACKWARD, len(calls)) > 0
    trains = np.array([workload.models[number].trains for number in calls["module"]], bool)
    unused = (calls["grad"] == 1) & (calls["training"] == 0) & ~has_backward & trains
    return unused[blocks["call"]]


def without_graphs(workload: Workload, chosen: Mask) -> Workload:
    """The blocks in that mask, which a forward pass made, are no longer saved for a backward pass."""
    blocks = workload.blocks.copy()
    index = np.flatnonzero(chosen & ~np.isin(blocks["role"], KEPT_WITHOUT_AUTOGRAD))
    free_at(blocks, index, _soon_after(blocks[index]))
    return workload.with_blocks(blocks)
