"""The changes that drop or shrink one kind of block: what is unused, predictions, weights, logits and gradients."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gpuviz.analysis import frameworks
from gpuviz.analysis.attribution import roles
from gpuviz.analysis.prediction.recorded import large_tensors
from gpuviz.analysis.prediction.recorded.workload import BACKWARD, NO_PHASE, OPTIMIZER, Workload, new_blocks
from gpuviz.core import select
from gpuviz.core.array_types import Mask
from gpuviz.errors import GpuvizError

LORA_RANK = 16
_WHILE_THE_LOSS_RUNS = 8  # In allocations.


def gathered_predictions(workload: Workload) -> Mask:
    """A mask of the blocks in which the Hugging Face Trainer joins an evaluation's predictions."""
    return workload.made_by(lambda owner: frameworks.GATHERS_PREDICTIONS.is_among(owner.stack[-1:]))


def with_predictions_offloaded(workload: Workload) -> Workload:
    return workload.with_blocks(select(workload.blocks, ~gathered_predictions(workload)))


def in_bfloat16(workload: Workload) -> Workload:
    """Only the weights are halved, since a model keeps some of its other tensors in 32 bits."""
    blocks, sizes = workload.blocks.copy(), [each.bytes for each in workload.models.weights if each.itemsize == 4]
    blocks["requested"][(blocks["role"] == roles.PARAMETER) & np.isin(blocks["requested"], sizes)] //= 2
    return replace(workload, blocks=blocks)


def without_unused(workload: Workload) -> Workload:
    return workload.with_blocks(select(workload.blocks, ~workload.blocks["is_unused"]))


def chunkable_logits(workload: Workload) -> Mask:
    """A mask of the logits, if a Linear makes them and plain cross entropy was seen to be their loss."""
    found, blocks = large_tensors.logits(workload), workload.blocks
    is_plain = workload.made_by(lambda owner: frameworks.CROSS_ENTROPY.is_among(owner.stack))
    is_of_a_linear = any(workload.models[number].builtin == "Linear" for number in np.unique(blocks["module"][found]))
    losses = (
        found & large_tensors.made_by_a_log_softmax(workload) & (blocks["phase"] != BACKWARD) & (blocks["owner"] > 0)
    )
    return found & (is_of_a_linear and bool(losses.any() and is_plain[losses].all()))


def with_loss_in_chunks(workload: Workload) -> Workload:
    """Each chunk's gradient for the head is made beside the sum of the earlier ones."""
    blocks, is_logits = workload.blocks, large_tensors.logits(workload)
    heads = [workload.models[number] for number in np.unique(blocks["module"][is_logits])]
    size = max((each.own_bytes for each in heads if each.builtin == "Linear" and each.trains), default=0)
    in_backward = np.flatnonzero(is_logits & (blocks["phase"] == BACKWARD))
    extra = blocks[in_backward[np.diff(blocks["call"][in_backward], prepend=-1) != 0]]
    extra["requested"], extra["linear"], extra["least"], extra["most"] = size, 0, 0, 0
    extra["end"] = extra["done"] = extra["start"] + _WHILE_THE_LOSS_RUNS
    return workload.with_blocks(large_tensors.in_chunks(workload).blocks, select(extra, extra["requested"] > 0))


def with_lora(workload: Workload) -> Workload:
    """Every Linear gets an adapter, which saves the same input.

    So only the gradients and the optimizer state shrink.
    """
    modules = [module for root in workload.models.roots for module in root.tree if module.builtin == "Linear"]
    matrices = [each for module in modules for each in module.weights if each.trains and len(each.shape or ()) == 2]
    adapters = sum(LORA_RANK * sum(each.shape or ()) * each.itemsize for each in matrices)
    if not adapters:
        raise GpuvizError("this recording shows no Linear that could take an adapter")
    blocks, whole = workload.blocks.copy(), sum(each.bytes for each in workload.models.weights if each.trains)
    follows_weights = np.isin(blocks["role"], (roles.GRADIENT, roles.STATE)) | (blocks["phase"] == OPTIMIZER)
    follows_weights |= (blocks["phase"] == BACKWARD) & (blocks["role"] == roles.TEMPORARY) & (blocks["linear"] == 0)
    blocks["requested"][follows_weights] = np.ceil(blocks["requested"][follows_weights] * adapters / whole)
    added = new_blocks([adapters], roles.PARAMETER, NO_PHASE, origin=int(blocks["origin"][0]), time=blocks["time"][0])
    return workload.with_blocks(added, blocks)
