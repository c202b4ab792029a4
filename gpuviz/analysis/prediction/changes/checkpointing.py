"""Changes a workload as activation checkpointing would, or as `torch.no_grad()` would."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase

import numpy as np

from gpuviz.analysis.attribution import roles
from gpuviz.analysis.attribution.module_names import is_outermost, unwrapped
from gpuviz.analysis.prediction.recorded.parameters import layer_in
from gpuviz.analysis.prediction.recorded.workload import (
    BACKWARD,
    FOREVER,
    FORWARD,
    PlannedBlocks,
    Positions,
    Workload,
    free_at,
)
from gpuviz.core.array_types import Indexes, Mask, Numbers
from gpuviz.errors import GpuvizError
from gpuviz.units import listed

# Without autograd, a tensor is gone once about this many later ones have been made.
_BRIEF = 4
# A forward pass keeps blocks with these roles whether or not autograd records it.
KEPT_WITHOUT_AUTOGRAD = (roles.CAST, roles.KV_CACHE, roles.WORKSPACE)


def _matched_part(path: str, patterns: Sequence[str]) -> str:
    """The outermost module on this path that a pattern names. A `*` stays within one part of a path."""
    for parts in (unwrapped(path).split("."), path.split(".")):
        for wanted in (re.sub(r" \(\w+\)$", "", pattern).split(".") for pattern in patterns):
            if len(parts) >= len(wanted) and all(map(fnmatchcase, parts, wanted)):
                return ".".join(parts[: len(wanted)])
    return ""


def _units(workload: Workload, patterns: Sequence[str]) -> Numbers:
    """For each block, a number for the chosen module that it was made in, or 0."""
    numbers = {"": 0}
    names = [_matched_part(path, patterns) if path and not is_outermost(path) else "" for path in workload.modules]
    return np.array([numbers.setdefault(name, len(numbers)) for name in names])[workload.blocks["module"]]


def usual_patterns(workload: Workload) -> list[str]:
    """Patterns for the repeated layers that hold the activations."""
    blocks, sizes = workload.blocks, Counter[str]()
    saved = blocks["role"] == roles.ACTIVATION
    by_module = np.bincount(blocks["module"][saved], blocks["requested"][saved], len(workload.modules))
    for path, size in zip(workload.modules, by_module.tolist(), strict=True):
        if (layer := layer_in(unwrapped(path))) and layer != unwrapped(path):  # A lone Linear saves only its input.
            sizes[re.sub(r"\d+$", "*", layer)] += size
    return sorted(pattern for pattern, size in sizes.items() if size > sizes.total() / 50)


def saves_activations(blocks: PlannedBlocks, at: float) -> bool:
    """Whether autograd recorded this forward pass. It then keeps a good share of the pass's tensors."""
    made = (blocks["phase"] == FORWARD) & ~np.isin(blocks["role"], KEPT_WITHOUT_AUTOGRAD)
    kept = blocks["requested"][made & (blocks["end"] > at)]
    return len(kept) >= max(4, made.sum() / 4) and kept.sum() >= 2.5 * kept.max()


def recomputes(workload: Workload, chosen: Mask | bool = True) -> bool:
    """Whether the recorded job already checkpoints those blocks' modules."""
    inside = workload.made_by(lambda owner: any(line.file.endswith("/utils/checkpoint.py") for line in owner.stack))
    return bool((inside & chosen & (workload.blocks["phase"] == FORWARD)).any())


def _calls(blocks: PlannedBlocks, units: Numbers) -> list[tuple[Indexes, float]]:
    """Each forward call of a chosen module, as its blocks' indexes, with the position where its backward begins."""
    inside = np.flatnonzero((units > 0) & np.isin(blocks["phase"], (FORWARD, BACKWARD)))
    inside = inside[blocks["role"][inside] != roles.WORKSPACE]  # It is no part of what a call saves or recomputes.
    keys = units[inside] * 4 + blocks["phase"][inside]
    found, waiting, in_backward = [], dict[int, list[Indexes]](), False
    for run in np.split(inside, np.flatnonzero(np.diff(keys)) + 1):
        unit, is_backward = int(units[run[0]]), bool(blocks["phase"][run[0]] == BACKWARD)
        if in_backward and not is_backward:
            waiting.clear()
        in_backward = is_backward
        if not is_backward:
            waiting.setdefault(unit, []).append(run)
        elif waiting.get(unit):
            found.append((waiting[unit].pop(), float(blocks["start"][run[0]])))
    return found


def _outputs(made: PlannedBlocks, survives: Mask) -> Mask:
    """A mask of what a call leaves behind in any case: its last large tensor, and whatever is kept for good."""
    tensors = survives & (made["role"] != roles.CAST)
    large = tensors & (made["requested"] >= made["requested"][tensors].max(initial=0) / 100)
    return (np.arange(len(made)) == np.flatnonzero(large).max(initial=-1)) | (tensors & (made["end"] == FOREVER))


def _soon_after(made: PlannedBlocks) -> Positions:
    """For each of these forward blocks, about where it would be freed if nothing saved it."""
    large = made["start"][made["requested"] >= made["requested"].max(initial=0) / 100]
    later = np.append(large, np.full(_BRIEF, FOREVER))[np.searchsorted(large, made["start"], "right") + _BRIEF - 1]
    return np.minimum(made["end"], later + 0.25)


def checkpointed(workload: Workload, patterns: Sequence[str]) -> Workload:
    """Each chosen call keeps only its result, and runs again just before its backward pass."""
    units, blocks = _units(workload, patterns), workload.blocks.copy()
    if not units.any():
        known = usual_patterns(workload)
        hint = f"try {listed(known)}" if known else "this recording names no repeated layers"
        raise GpuvizError(f"checkpoint: {','.join(patterns)!r} matches no module that ran; {hint}")
    if recomputes(workload, units > 0):
        raise GpuvizError(f"checkpoint: the recorded job already checkpoints {','.join(patterns)!r}")
    if not (calls := _calls(blocks, units)):
        raise GpuvizError("checkpoint: those modules have no backward pass in this recording, so nothing would change")
    backward_starts, again = blocks["start"][blocks["phase"] == BACKWARD], []
    for run, backward_at in calls:
        made = blocks[run]
        first, last = made["start"][[0, -1]]
        returns_at = blocks["start"][run[-1] + 1] - 0.25
        survives = made["end"] > returns_at
        outputs, copy = _outputs(made, survives), made.copy()
        # The recomputation fits into the gap before the first backward block.
        for name in ("start", "end", "done"):
            copy[name] = backward_at - 0.4 + 0.2 * (np.minimum(made[name], returns_at) - first) / (returns_at - first)
        saved = survives & (made["end"] > backward_at - 0.5) & (made["end"] != FOREVER)
        free_at(copy, saved, np.maximum(made["end"][saved], backward_at))
        copy["phase"] = BACKWARD
        again.append(copy[(copy["end"] > copy["start"]) & (saved | (made["start"] < last))])
        free_at(blocks, run[survives & ~outputs], np.minimum(_soon_after(made), returns_at)[survives & ~outputs])
        # Autocast keeps its copies of the weights until the whole forward pass ends.
        pass_ends = backward_starts[np.searchsorted(backward_starts, last)] - 0.5
        free_at(blocks, run[survives & (made["role"] == roles.CAST)], pass_ends)
        is_next_input = units[run[-1] + 1] > 0
        kept_until = backward_at - 0.45 if is_next_input else np.minimum(made["end"], backward_at - 0.45)
        free_at(blocks, run[outputs], np.where(made["end"] == FOREVER, FOREVER, kept_until)[outputs])
    return workload.with_blocks(blocks, *again)


def without_graphs(workload: Workload, chosen: Mask) -> Workload:
    """The forward blocks in that mask are no longer saved for a backward pass."""
    blocks = workload.blocks.copy()
    index = np.flatnonzero(chosen & (blocks["phase"] == FORWARD) & ~np.isin(blocks["role"], KEPT_WITHOUT_AUTOGRAD))
    free_at(blocks, index, _soon_after(blocks[index]))
    return workload.with_blocks(blocks)
