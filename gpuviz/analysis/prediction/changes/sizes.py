"""Reads from two recordings how each block grows with whatever size differs between them, such as a batch or a length.

No dimension has to be recognised. A block is a fixed part, and a part that follows a whole power of the size.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpuviz.analysis.arrays import distinct_rows
from gpuviz.analysis.attribution import roles
from gpuviz.analysis.prediction.recorded.workload import Workload
from gpuviz.core.array_types import Floats, Indexes, Mask
from gpuviz.errors import GpuvizError

_HIGHEST_POWER = 4  # Attention's scores over an image's patches follow this power of its side.
_WHOLE, _NEARLY_WHOLE = 0.02, 0.1  # How close a block's growth must be to a power, as with one token fewer.
_LEAST_CHANGED = 0.001  # The share of a job's bytes that must differ for two recordings to count as different sizes.
# A line loops over the size if its number of blocks differs by this factor, and this share of them keep their sizes.
_MORE_TURNS, _MOSTLY = 1.1, 0.8
_LARGEST_REQUEST = 2**50


class Scaling(NamedTuple):
    """For each block, the share of it that grows, and the power of the size that this share follows."""

    workload: Workload
    shares: Floats
    powers: Floats
    is_measured: Mask

    def at(self, scale: float) -> Workload:
        """The workload at `scale` times its size."""
        blocks = self.workload.blocks.copy()
        sizes = blocks["requested"] * (1 + self.shares * (scale**self.powers - 1))
        blocks["requested"] = np.ceil(sizes.clip(blocks["requested"] > 0, _LARGEST_REQUEST).round(6))
        return replace(self.workload, blocks=blocks)

    def at_most(self, scale: float) -> Workload:
        """Like `at`, but unmeasured blocks grow as fast as any measured one, and shrink as slowly."""
        fastest = self.powers.max(initial=1) if scale > 1 else 1
        return self._replace(powers=np.where(self.is_measured, self.powers, fastest)).at(scale)

    def as_the_batch(self) -> Workload:
        """The workload, with the measured growth replacing the guessed growth with the batch."""
        blocks, known, is_linear = self.workload.blocks.copy(), self.is_measured, self.powers == 1
        for name in ("linear", "least", "most"):
            blocks[name][known] = (self.shares.clip(0, 1) * is_linear)[known]
        blocks["square"][known] = (self.shares.clip(0, 1) * ~is_linear)[known]
        return replace(self.workload, blocks=blocks)


def guessed(workload: Workload) -> Scaling:
    """With no second recording, what grows with the batch is taken to be in proportion to the size."""
    count = len(workload.blocks)
    return Scaling(workload, workload.blocks["linear"].copy(), np.ones(count), np.zeros(count, bool))


def _blocks_by_site(workload: Workload) -> dict[object, Indexes]:
    """The indexes of each site's blocks, in order. Workspaces are left out, since only one run may have made them."""
    (sites, index), blocks = workload.sites(), workload.blocks
    order = np.argsort(index, kind="stable")
    order = order[((blocks["role"] != roles.WORKSPACE) & (blocks["owner"] > 0) & (blocks["requested"] > 0))[order]]
    return dict(zip(sites, np.split(order, np.searchsorted(index[order], np.arange(1, len(sites)))), strict=False))


def _is_mostly_in(workload: Workload, chosen: list[Indexes]) -> bool:
    growing = workload.blocks["requested"] * workload.blocks["linear"] * (workload.blocks["owner"] > 0)
    return bool(sum(growing[each].sum() for each in chosen) >= growing.sum() / 2)


def _pairs(workload: Workload, also: Workload) -> tuple[Indexes, Floats, Mask]:
    """The blocks that match one in the other recording, the ratios of their sizes, and whether both runs made as many
    there.
    """
    mine, theirs = _blocks_by_site(workload), _blocks_by_site(also)
    shared = [(own, theirs[site]) for site, own in mine.items() if len(own) and len(theirs.get(site, ()))]
    # One of the two may have run out of memory early on.
    if not shared or not any(map(_is_mostly_in, (workload, also), map(list, zip(*shared, strict=True)))):
        raise GpuvizError(f"{also.trace.name} does not look like the same job: few of its lines are the same")
    steps, pairs = _commonest(np.array([len(other) / len(own) for own, other in shared])), []
    for own, other in shared:
        sizes, twins = workload.blocks["requested"][own], also.blocks["requested"][other]
        count, more, is_same = min(len(own), len(other)), len(other) / len(own) / steps, np.isin(sizes, twins)
        if max(more, 1 / more) > _MORE_TURNS and is_same.mean() > _MOSTLY:
            # A loop over the size saves more blocks, not larger ones. They are modelled as larger ones.
            grew = np.where(workload.blocks["role"][own] == roles.ACTIVATION, more, 1)
            pairs.append((own[is_same], grew[is_same], np.zeros(is_same.sum(), bool)))
        else:
            pairs.append((own[:count], twins[:count] / sizes[:count], np.full(count, len(own) == len(other))))
    index, grew, same_count = map(np.concatenate, zip(*pairs, strict=True))
    return index, grew, same_count


def _commonest(values: Floats, sizes: Indexes | None = None) -> float:
    """The value that most of the blocks have, or most of their bytes if their sizes are given."""
    distinct, index = np.unique(values.round(4), return_inverse=True)
    return float(values[index == np.bincount(index, sizes).argmax()][0]) if len(distinct) else 1


def measured(workload: Workload, also: Workload, ratio: float | None = None) -> Scaling:
    """`also` is the same job at `ratio` times the size. With no ratio, it is the one that most of the bytes show."""
    blocks, (index, grew, same_count) = workload.blocks, _pairs(workload, also)
    sizes = blocks["requested"][index]
    if sizes[grew != 1].sum() < sizes.sum() * _LEAST_CHANGED:
        raise GpuvizError(
            f"{also.trace.name} has the same sizes as this recording; record the job at another batch size or length"
        )
    ratio = ratio or _commonest(grew[grew != 1], sizes[grew != 1])
    power = np.round(np.log(grew) / np.log(ratio)).clip(1, _HIGHEST_POWER)
    # Where the counts differ, a library may have chosen another kernel, so only a clear match is trusted.
    is_whole = (abs(grew / ratio**power - 1) < np.where(same_count, _NEARLY_WHOLE, _WHOLE)) & (grew != 1)
    power[~is_whole] = usual = _commonest(power[is_whole])
    share = (grew - 1) / (ratio**power - 1)
    if sizes[share < 0].sum() > sizes[share > 0].sum():
        raise GpuvizError(
            f"sizes: the blocks of {also.trace.name} change in the opposite direction; give this recording's size first"
        )
    is_true = (grew == 1) | ((share > 0) & (is_whole | (same_count & (share < 1))))
    found, index = guessed(workload), index[is_true]
    found.shares[index], found.powers[index], found.is_measured[index] = share[is_true], power[is_true], True
    # The other recording may have run fewer steps, so a measurement also applies to similar unmatched blocks.
    for like in (blocks["owner"], blocks["linear"] > 0):
        kind = distinct_rows(like=like, size=blocks["requested"]).row_of
        source = np.full(kind.max() + 1, -1)
        source[kind[index]] = index
        borrows = ~found.is_measured & (source[kind] >= 0)
        for column in found[1:]:
            column[borrows] = column[source[kind][borrows]]
    found.powers[~found.is_measured] = usual
    return found
