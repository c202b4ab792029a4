"""Two changes for what no batch size reaches: gathered predictions, and weights that are too large themselves."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gpuviz.analysis import frameworks
from gpuviz.analysis.attribution import roles
from gpuviz.analysis.prediction.recorded.workload import Workload
from gpuviz.core import select
from gpuviz.core.array_types import Mask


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
