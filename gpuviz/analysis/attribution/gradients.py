"""Pairs the blocks that a backward pass leaves with parameters, each of which has at most one gradient at a time."""

from __future__ import annotations

import numpy as np

from gpuviz.core import BLOCK, CPU, NEVER, select
from gpuviz.core.array_types import Blocks, Integers, Mask, Sizes
from gpuviz.session.trace import Trace

from .shapes import size_of


def unseen_parameters(trace: Trace, device: int, blocks: Blocks) -> Blocks:
    """Stand-ins for trainable CPU parameters that are older than the recording. They have labels, but no blocks."""
    labels = trace.notes.tensors if device == CPU else {}
    addresses = np.setdiff1d(np.fromiter(labels, np.int64, len(labels)), blocks["address"])
    unseen = [labels[address] for address in addresses.tolist()]
    sizes = [size_of(str(each.dtype), each.shape) for each in unseen if each.trains and each.shape is not None]
    found = np.zeros(len(sizes), BLOCK)
    found["requested"], found["free_requested_at"] = sizes, NEVER
    return found


def _levels(blocks: Blocks, amounts: Integers, groups: Integers | None = None) -> Sizes:
    """For each block, the sum of `amounts` over the blocks of its group that are live once it is allocated."""
    times = np.append(blocks["allocated_at"], blocks["free_requested_at"])
    order = np.lexsort([times] if groups is None else [times, np.tile(groups, 2)])
    levels = np.empty(len(times), np.int64)
    levels[order] = np.append(amounts, -amounts)[order].cumsum()  # Each group sums to 0, so the next starts from 0.
    return levels[: len(blocks)]


def _most_bytes(blocks: Blocks) -> int:
    return int(_levels(blocks, blocks["requested"]).max(initial=0))


def have_parameters(candidates: Blocks, parameters: Blocks, may_be_joint: Mask) -> Mask:
    """A mask of the candidates that are gradients.

    A gradient has the size of a live parameter that has none yet. But one block can hold the gradients of several, as
    under FSDP, or a sparse one. Those that `may_be_joint` share the bytes of the parameters that are left over.
    """
    both = np.concatenate([parameters, candidates])
    claims = np.repeat([-1, 1], [len(parameters), len(candidates)])
    found = _levels(both, claims, both["requested"])[len(parameters) :] <= 0
    left_over = _most_bytes(parameters) - _most_bytes(select(candidates, found))
    others = np.flatnonzero(may_be_joint & ~found & (candidates["requested"] <= left_over))
    found[others] = _levels(candidates[others], candidates["requested"][others]) <= left_over
    return found
