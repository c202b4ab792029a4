"""Finds the logits and the attention scores among a workload's blocks, by their operators and shapes."""

from __future__ import annotations

import numpy as np

from gpuviz.analysis import frameworks
from gpuviz.analysis.attribution import roles
from gpuviz.analysis.attribution.owners import owners_of
from gpuviz.core import select
from gpuviz.core.array_types import Indexes, Mask

from .workload import Workload

CHUNKS_OF_LOGITS = 8
_A_TOKEN_LONGER = 0.05  # A language model drops the last token's logits before the loss.
_NEAR_THE_LOSS = 16  # In allocations. The head, casts and slices lie this close to the loss, and the layers do not.
_NEAR_THE_SOFTMAX = 16  # In allocations. Only scaling, masks, casts and dropout separate it from the matmuls.
_WIDTHS = (0.25, 0.5, 1, 2)  # The same scores in other dtypes, down to dropout's mask, against the softmax's size.


def made_by_a_log_softmax(job: Workload) -> Mask:
    """Judged by the recorded operator, or without one by torch's own function on the stack."""
    operators = [each.operator for each in job.tensors]
    is_loss = np.array([bool(frameworks.LOSS_OVER_CLASSES.fullmatch(name or "")) for name in operators])
    is_unknown = np.array([name is None for name in operators])
    called = owners_of(job.trace).mask(
        job.blocks["owner"], lambda each: frameworks.LOG_SOFTMAX.is_among(each.stack[-2:])
    )
    return is_loss[job.blocks["tensor"]] | (is_unknown[job.blocks["tensor"]] & called)


def _like_the_logits(job: Workload, largest: int) -> Mask:
    """A mask of the blocks with the logits' shape, or their size if a shape is unknown. They may be in 16 bits."""
    sizes, logits = job.blocks["requested"], job.tensors[job.blocks["tensor"][largest]]
    alike = np.isclose(sizes, sizes[largest], _A_TOKEN_LONGER) | np.isclose(sizes, sizes[largest] / 2, _A_TOKEN_LONGER)
    alike |= job.blocks["tensor"] == len(job.tensors) - 1  # These stand for the part of a loss that has not run.
    if logits.shape:
        has_its_classes = [not each.shape or each.shape[-1] == logits.shape[-1] for each in job.tensors]
        alike &= np.array(has_its_classes)[job.blocks["tensor"]]
    return alike & np.isin(job.blocks["role"], (roles.ACTIVATION, roles.TEMPORARY, roles.OTHER))


def largest_loss(job: Workload) -> int | None:
    """The position of the largest block that a log-softmax made."""
    of_loss = made_by_a_log_softmax(job)
    if (seen := of_loss & (job.blocks["owner"] > 0)).any():  # An estimated block's size is only a guess.
        of_loss = seen
    return int((job.blocks["requested"] * of_loss).argmax()) if of_loss.any() else None


def logits(job: Workload) -> Mask:
    """A mask of the logits: a log-softmax's input, and the tensors of that shape which the loss allocates."""
    if (largest := largest_loss(job)) is None:
        return np.zeros(len(job.blocks), bool)
    alike, places = _like_the_logits(job, largest), np.arange(len(job.blocks))
    losses = np.flatnonzero(made_by_a_log_softmax(job) & alike)
    next_loss = np.append(losses, len(places) + _NEAR_THE_LOSS)[np.searchsorted(losses, places - _NEAR_THE_LOSS)]
    return alike & (next_loss <= places + _NEAR_THE_LOSS)


def in_chunks(job: Workload) -> Workload:
    """The workload with a loss that holds only one chunk of the logits at a time."""
    blocks = job.blocks.copy()
    blocks["requested"][logits(job)] //= CHUNKS_OF_LOGITS
    return job.with_blocks(blocks)


def _made_by(job: Workload, operators: tuple[str, ...]) -> Indexes:
    return np.flatnonzero(np.array([each.operator in operators for each in job.tensors])[job.blocks["tensor"]])


def _attentions(job: Workload) -> list[range]:
    """The blocks from a batched product, through a softmax of its result, to the next such product."""
    products, softmaxes = _made_by(job, frameworks.BATCHED_PRODUCTS), _made_by(job, frameworks.SOFTMAXES)
    edges, sizes = np.concatenate([[-len(job.blocks)], products, [len(job.blocks) - 1]]), job.blocks["requested"]
    found = []
    for softmax, at in zip(softmaxes.tolist(), np.searchsorted(products, softmaxes).tolist(), strict=True):
        before, after = edges[at : at + 2].tolist()  # An OOM may have come before the second product.
        is_near = before >= max(softmax - _NEAR_THE_SOFTMAX, 0) and after <= softmax + _NEAR_THE_SOFTMAX
        line = job.owner(job.blocks["owner"][softmax]).inner
        # SDPA's own fallback makes scores too, and no call of it can remove those.
        is_sdpa = line and frameworks.SDPA in (line.text or "")
        if is_near and not is_sdpa and round(sizes[before] / sizes[softmax], 2) in _WIDTHS:
            found.append(range(before, after + 1))
    return found


def attention_scores(job: Workload) -> Mask:
    """The scores, and all of their shape that the same lines make in the forward and the backward pass."""
    blocks, spans = job.blocks, _attentions(job)
    if not spans:
        return np.zeros(len(blocks), bool)
    inside = blocks.take(np.concatenate(spans))
    lines = {job.owner(number).stack for number in np.unique(inside["owner"]).tolist()}
    first = blocks.take([span.start for span in spans])
    products = (job.tensors[number] for number in np.unique(first["tensor"]).tolist())
    forms = {(each.elements, each.shape[-1]) for each in products if each.shape}
    is_unknown = np.array([each.shape is None for each in job.tensors])[blocks["tensor"]]
    has_form = np.array([bool(each.shape and (each.elements, each.shape[-1]) in forms) for each in job.tensors])
    has_size = np.isin(blocks["requested"], np.outer(np.unique(first["requested"]), _WIDTHS))
    alike = has_form[blocks["tensor"]] | (is_unknown & has_size)
    is_passing = np.isin(blocks["role"], (roles.ACTIVATION, roles.TEMPORARY, roles.OTHER))
    return alike & is_passing & job.made_by(lambda owner: owner.stack in lines)


def with_fused_attention(job: Workload) -> Workload:
    """A fused kernel keeps the queries, keys, values and result, as the two products did, and never the scores."""
    return job.with_blocks(select(job.blocks, ~attention_scores(job)))
