"""Finds a KV cache by its behaviour: each model call leaves a block, and the next replaces it with a larger one."""

from __future__ import annotations

import numpy as np

from gpuviz.analysis import frameworks
from gpuviz.analysis.arrays import distinct_rows
from gpuviz.core import NEVER, select
from gpuviz.core.array_types import Blocks, Indexes, Mask
from gpuviz.session.trace import Trace

from .calls import OUTSIDE, call_numbers, call_sites
from .shapes import tensor_of

_FEWEST_TOKENS = 3  # Inputs of varying length can rise once or twice by chance.


def _inputs_are_steady(blocks: Blocks) -> bool:
    """Whether most lines allocate the same sizes throughout. With ever longer inputs, every result grows."""
    _, sizes = np.unique(
        distinct_rows(owner=blocks["owner"], size=blocks["requested"]).rows["owner"], return_counts=True
    )
    return bool(np.median(sizes) <= _FEWEST_TOKENS)


def grown_caches(trace: Trace, blocks: Blocks, may_be_kept: Mask) -> Indexes:
    """The indexes of the cache's blocks, among the forward blocks that `may_be_kept`. `blocks` are oldest first."""
    kept = np.flatnonzero(may_be_kept)
    kept = kept[np.lexsort([blocks["origin"][kept], blocks["owner"][kept]])]
    owner, origin, size = (blocks[name][kept] for name in ("owner", "origin", "requested"))
    is_same_line = (owner[1:] == owner[:-1]) & (origin[1:] == origin[:-1])
    line = np.append(0, np.cumsum(~is_same_line))[: len(kept)]
    changes = np.flatnonzero(is_same_line & (size[1:] != size[:-1]))
    old, new = kept[changes], kept[changes + 1]
    freed = blocks["free_requested_at"][old]
    grows = (size[changes + 1] > size[changes]) & (freed > blocks["allocated_at"][new]) & (freed != NEVER)
    if np.bincount(line[changes], grows).max(initial=0) < _FEWEST_TOKENS:
        return kept[:0]
    sites = call_sites(trace, blocks["owner"])
    calls = call_numbers(trace, blocks, sites)
    grows &= (sites[old] != OUTSIDE) & (calls[new] > calls[old])
    rises, all_changes = np.bincount(line[changes], grows), np.bincount(line[changes])
    found, steady = [], dict[int, bool]()
    # A new sequence starts small again, but new sequences are much rarer than new tokens.
    for each in np.flatnonzero((rises >= _FEWEST_TOKENS) & (all_changes - rises <= rises / _FEWEST_TOKENS)).tolist():
        last = new[grows & (line[changes] == each)][-1]
        operator = tensor_of(trace, *blocks[last][["owner", "origin", "requested"]].item()).operator
        if operator is None and (site := int(sites[last])) not in steady:
            steady[site] = _inputs_are_steady(select(blocks, sites == site))
        if operator == frameworks.CONCATENATION or (operator is None and steady[int(sites[last])]):
            found.append(each)
    return kept[np.isin(line, found)]
