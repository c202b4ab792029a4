"""Finds the workspaces that cuBLAS and cuBLASLt take from PyTorch's allocator."""

from __future__ import annotations

import numpy as np

from gpuviz.analysis import frameworks
from gpuviz.analysis.arrays import distinct_rows, first_places
from gpuviz.core import NEVER
from gpuviz.core.array_types import Blocks, Indexes, Mask
from gpuviz.session.tables.rows import DEFAULT_ORIGIN
from gpuviz.session.trace import Trace
from gpuviz.units import KIB, MIB

from .shapes import tensor_of

# cuBLAS's default sizes from Hopper on and before Hopper, and cuBLASLt's, for files that do not record them.
_DEFAULT_SIZES = [32 * MIB, 8 * MIB + 128 * KIB, MIB]
_LONGEST_PASS = 20_000  # In allocations. A block that stays for longer belongs to no pass that is still running.


def workspace_sizes(trace: Trace, device: int) -> list[int]:
    """The bytes that each thread takes for each stream, cuBLAS's first."""
    return list(trace.notes.properties(device).get("workspaces") or _DEFAULT_SIZES)


def seen_as_workspaces(trace: Trace, device: int, blocks: Blocks) -> Indexes:
    """The indexes of the workspace-sized blocks that a matmul allocated but did not return.

    From torch 2.15, each matmul allocates its own workspace and frees it again.
    """
    found = np.flatnonzero(np.isin(blocks["requested"], workspace_sizes(trace, device)))
    kinds, index = distinct_rows(**{name: blocks[name][found] for name in ("owner", "origin", "requested")})
    tensors = [tensor_of(trace, *kind) for kind in kinds.tolist()]
    is_scratch = [not each.form and bool(frameworks.MATRIX_PRODUCT.fullmatch(each.operator or "")) for each in tensors]
    return found[np.array(is_scratch, bool)[index]]


def _may_be_a_workspace(trace: Trace, blocks: Blocks, index: int) -> bool:
    """Whether a surviving block outlives the current pass, unlike a gradient that happens to have the same size."""
    block, same_line = blocks[index], blocks["owner"] == blocks["owner"][index]
    ran_again = same_line[index + 1 :].any() or len(blocks) - index > _LONGEST_PASS
    alike = same_line & (blocks["requested"] == block["requested"]) & (blocks["origin"] == block["origin"])
    replaces_another = (blocks["free_requested_at"][alike] < block["allocated_at"]).any()
    is_a_result = tensor_of(trace, *block[["owner", "origin", "requested"]].item()).form
    return ran_again and not replaces_another and not is_a_result


def lasting_workspaces(
    trace: Trace, device: int, blocks: Blocks, *, older: Mask, forward: Mask, backward: Mask
) -> Indexes:
    """For each thread and stream, the first block of a workspace's size that a pass made and that stays."""
    sizes = blocks["requested"]
    found = np.flatnonzero((blocks["free_requested_at"] == NEVER) & np.isin(sizes, workspace_sizes(trace, device)))
    older_sizes = sizes[found[older[found]]]  # Then the workspace is probably one of those.
    found = found[(forward | backward)[found] & ~np.isin(sizes[found], older_sizes)]
    # A snapshot has no threads, but the phase tells the backward thread from the main one.
    origins = [trace.notes.origins.get(number, DEFAULT_ORIGIN) for number in blocks["origin"][found].tolist()]
    lanes = np.array([hash((origin.thread, origin.stream, origin.pool_id)) for origin in origins], np.int64)
    found = found[first_places(distinct_rows(lane=lanes, size=sizes[found], backward=backward[found]).row_of)]
    return found[np.array([_may_be_a_workspace(trace, blocks, index) for index in found.tolist()], bool)]
