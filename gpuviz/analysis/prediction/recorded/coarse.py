"""Infers models and calls for snapshots and old recordings, which record neither.

It works from modules' paths and blocks' lifetimes, so that no other code has to guess.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter

import numpy as np

from gpuviz.analysis import frameworks
from gpuviz.analysis.attribution import roles
from gpuviz.analysis.attribution.module_names import ModuleNames
from gpuviz.analysis.attribution.owners import owners_of
from gpuviz.analysis.attribution.shapes import size_of
from gpuviz.core.array_types import Blocks, Indexes, Mask, RoleNumbers
from gpuviz.session.tables.series import Samples
from gpuviz.session.tables.step_rows import Call
from gpuviz.session.trace import Trace
from gpuviz.terminal import as_unicode

from .models import Models, Module, Weight
from .workload import BACKWARD, FORWARD, NO_PHASE, OPTIMIZER, Workload

NOTE = "This file does not record the job's models, calls or batches, so they are roughly inferred."
# A call is taken to build a graph if this many of its blocks outlive it, and they are this share of them all.
_FEWEST_SAVED, _LEAST_SHARE_SAVED = 4, 1 / 4
_PROBABLE_KERNEL = (3, 3)


def _tree(trace: Trace) -> dict[str, Module]:
    """Every path is taken to be in one model, since such a file does not tell two apart."""
    notes, modules = trace.notes, {"": Module(1)}
    listed = [(path, kind) for model in notes.models.values() for path, kind in model.modules]
    inner_numbers = itertools.filterfalse(ModuleNames(notes).is_outermost, sorted(notes.modules))
    named = [(notes.modules[number].name, notes.module_classes[number].name) for number in inner_numbers]
    kinds = {as_unicode(path): as_unicode(kind) for path, kind in [*listed, *named] if path}
    for path in kinds:
        for end in range(len(parts := path.split("."))):
            if (inner := ".".join(parts[: end + 1])) not in modules:
                parent, kind = modules[".".join(parts[:end])], kinds.get(inner, "ModuleList")
                modules[inner] = Module(len(modules) + 1, inner, "" if kind == inner else kind, kind, parent=parent)
                parent.children.append(modules[inner])
    return modules


def _give_classes(trace: Trace, blocks: Blocks, modules: dict[str, Module]) -> None:
    """Infer each module's class from its stack, since the oldest files name none.

    The last module is taken to be a head.
    """
    owners = [owners_of(trace)[number] for number in np.unique(blocks["owner"]).tolist()]
    codes = frameworks.MODULE_CODE.items()
    ran = {each.module: name for each in owners for name, code in codes if code.is_among(each.stack[-2:])}
    by_weights = {
        modules[path].own_bytes: name for path, name in ran.items() if path in modules and modules[path].weights
    }
    unknown = [each for each in modules.values() if not each.kind and not each.children]
    for module in unknown:
        module.builtin = ran.get(module.path, "Linear" if module is unknown[-1] else by_weights.get(module.own_bytes))


def _give_shapes(modules: list[Module]) -> None:
    """Infer weights' shapes.

    An embedding's width is the commonest vector length, and a Linear with no matrix is tied to it.
    """
    vectors = Counter(min(each.weights).bytes for each in modules if each.weights and not each.children)
    row = min((size for size, count in vectors.items() if count > max(vectors.values()) / 2), default=1)
    tables = [each for each in modules if each.builtin == "Embedding" and each.weights]
    for module in (each for each in modules if each.weights and max(each.weights).shape is None):
        at = module.weights.index(weight := max(module.weights))
        kernel = _PROBABLE_KERNEL if module.builtin in frameworks.CONVOLUTIONS else ()
        side = max(math.isqrt(weight.elements // math.prod(kernel)), 1)
        sides = (max(weight.bytes // row, 1), max(row // 4, 1)) if tables and not kernel else (side, side)
        if kernel or module.builtin in ("Linear", "Embedding"):
            module.weights[at] = weight._replace(shape=(*sides, *kernel))
    for module in (each for each in modules if each.builtin == "Linear" and tables):
        if all(len(each.shape or ()) < 2 for each in module.weights):
            module.weights.append(max(weight for table in tables for weight in table.weights))


def models(trace: Trace, blocks: Blocks, role: RoleNumbers) -> Models:
    """The weights are those that were live when the last of these blocks was allocated."""
    modules, labelled = _tree(trace), roles.roles_of(trace).labelled(blocks)
    live = blocks["free_requested_at"] > blocks["allocated_at"][role != roles.OTHER].max(initial=0)
    has_adapters = any(frameworks.LORA_MODULE in path for path in modules)
    for index in np.flatnonzero(live & (role == roles.PARAMETER)).tolist():
        size, address = blocks[["requested", "address"]][index].tolist()
        if index in labelled:
            label, path = trace.notes.tensors[address], as_unicode(labelled[index][1])
            shape = None if label.shape is None else tuple(map(int, label.shape))
            itemsize = max(size_of(label.dtype, ()), 1) if label.dtype else 4
            trains = (not has_adapters or frameworks.LORA_MODULE in path) if label.trains is None else label.trains
            modules.get(path, modules[""]).weights.append(Weight(size, address, shape, itemsize, trains))
        elif not labelled:
            modules[""].weights.append(Weight(size, address))
    _give_classes(trace, blocks, modules)
    _give_shapes(list(modules.values()))
    return Models(modules.values(), is_coarse=True)


def step_ends(phases: Indexes) -> Indexes:
    """The last block of each optimizer step that has finished."""
    return np.flatnonzero((phases[:-1] == OPTIMIZER) & (phases[1:] != OPTIMIZER))


def _call_starts(workload: Workload, in_a_call: Mask) -> Indexes:
    """A call begins after a backward pass, at a new line, or where an earlier call's first allocation recurs."""
    blocks, inside = workload.blocks, np.flatnonzero(in_a_call)
    numbers, index = np.unique(owners := blocks["owner"][inside], return_inverse=True)
    lines = np.array([hash(workload.owner(number).call_site) for number in numbers.tolist()])[index]
    later_phases = np.cumsum(blocks["phase"] > FORWARD)[inside]
    begins = np.append(True, (np.diff(lines) != 0) | (np.diff(later_phases) > 0))
    openers = dict(zip(lines[begins].tolist(), owners[begins].tolist(), strict=True))
    return inside[begins | (np.isin(owners, list(openers.values())) & (np.diff(owners, prepend=0) != 0))]


def calls(workload: Workload) -> Samples[Call]:
    """A call's `inputs` are its first block's tensor, and its `elements` that block's bytes."""
    blocks, notes = workload.blocks, workload.trace.notes
    in_a_call = workload.made_by(lambda owner: owner.call_site is not None) & (blocks["phase"] == FORWARD)
    if not in_a_call.any():
        return workload.calls[:0]
    starts = _call_starts(workload, in_a_call)
    lasts = np.maximum.reduceat(np.where(in_a_call, blocks["start"], 0), starts)
    made = in_a_call & ~np.isin(blocks["role"], (roles.CAST, roles.KV_CACHE, roles.WORKSPACE))
    kept = made & (blocks["end"] > lasts[np.searchsorted(starts, blocks["start"], "right") - 1])
    recomputed = workload.made_by(lambda owner: frameworks.CHECKPOINTS.is_among(owner.stack))
    has_backward, recomputes, made_count, kept_count = (
        np.add.reduceat(mask, starts) for mask in (blocks["phase"] == BACKWARD, recomputed, made, kept)
    )
    found = np.zeros(len(starts), workload.calls.dtype)
    found["time"], found["module"], found["inputs"] = blocks["time"][starts], 1, blocks["tensor"][starts]
    found["elements"], found["autocast"] = blocks["requested"][starts], 16 * (roles.CAST in blocks["role"])
    saves = kept_count >= np.maximum(_FEWEST_SAVED, made_count * _LEAST_SHARE_SAVED)
    found["grad"] = saves | (has_backward + recomputes > 0)
    # Where the mode was not noted, a call is a training one until the job has trained.
    has_trained = (
        np.cumsum(has_backward) + np.isin(blocks["phase"][: starts[0]], (NO_PHASE, FORWARD), invert=True).sum()
    )
    in_training = any(model.training for model in notes.models.values()) if notes.models else has_trained == 0
    found["training"] = (has_backward > 0) | in_training
    return found
