"""The changes that this job and its libraries allow, other than a smaller batch, and how much harm each does."""

from __future__ import annotations

import math

from gpuviz.analysis import frameworks
from gpuviz.analysis.attribution import roles
from gpuviz.analysis.attribution.input_sizes import TOKENS, calls_like, input_sizes
from gpuviz.analysis.prediction.change import Change
from gpuviz.analysis.prediction.changes import checkpointing, optimizers, smaller
from gpuviz.analysis.prediction.recorded import large_tensors
from gpuviz.analysis.prediction.recorded.workload import OPTIMIZER
from gpuviz.analysis.prediction.step.baseline import Baseline, Basis
from gpuviz.core.array_types import Mask

from . import stack

# Only the order of these figures and of their sums matters. Those below HARMLESS change nothing but memory.
HARM = {
    "setting": 0.05,  # It comes before a `del`, since a later cell may still want the variable.
    "free": 0.1,
    "no_grad": 0.1,
    "train_mode": 0.2,
    "eval_accumulation": 0.4,
    "attention": 0.5,
    "fused": 0.6,
    "length": 6,
    "checkpoint": 6.5,
    "loss": 8,
    "8 bits": 8.5,
    "precision": 12,
    "lora": 30,
    "shard": 35,
}
HARMLESS, LAST_RESORT = 1, 12
_ANY_SMALLER_BATCH, _EACH_HALVING, _NEARLY_THE_SAME_BATCH, _NOT_MADE_UP_FOR = 3, 2, 2, 8
_WORTH_A_CHANGE = 0.02  # A share of the peak.
_OUTLIER, _FEWEST_USUAL = 3, 8  # An outlier is this many times as long as each of at least that many earlier inputs.


def harm_of_batch(change: Change, *, trains: bool) -> float:
    if change.scale == 1:
        return 0
    harm = _ANY_SMALLER_BATCH - _EACH_HALVING * math.log2(change.scale)
    if trains and not change.keeps_the_effective_batch:
        return harm + (_NEARLY_THE_SAME_BATCH if change.accumulate else _NOT_MADE_UP_FOR)
    return harm


def _longest_that_ran(baseline: Baseline) -> int | None:
    """The longest earlier input in tokens, if the input that failed is far longer."""
    notes, call = baseline.likely.trace.notes, baseline.likely.calls[baseline.call]
    calls = calls_like(notes.calls.rows, *call[["module", "grad", "training"]].tolist())
    found = input_sizes(notes, calls[calls["time"] <= call["time"]])
    if baseline.basis is not Basis.EARLIER_STEP or not found or found.unit != TOKENS:
        return None
    *usual, last = found.sizes.tolist()
    return max(usual) if len(usual) >= _FEWEST_USUAL and last >= _OUTLIER * max(usual) else None


def _for_training(baseline: Baseline) -> dict[str, Change | None]:
    workload, blocks, notes = baseline.likely, baseline.likely.blocks, baseline.likely.trace.notes
    layers = () if checkpointing.recomputed(workload).any() else tuple(checkpointing.usual_patterns(workload))
    switched_on = (facts for facts in workload.facts_of(baseline.call) if facts.checkpoints)
    is_idle = any(not facts.training for facts in switched_on)
    copies = blocks["requested"][(blocks["phase"] == OPTIMIZER) & (blocks["role"] != roles.STATE)].sum()
    makes_copies = 2 * copies > sum(each.bytes for each in workload.models.weights if each.trains)
    is_adam = all(row.name in ("Adam", "AdamW") for row in optimizers.recorded(workload))
    can_be_fused = makes_copies and is_adam and not stack.refuses_fused(notes)
    can_be_8_bit = optimizers.has_8_bit_twin(workload) and not stack.refuses_8_bit(notes)
    weights = workload.models[workload.calls["module"][baseline.call]].all_weights
    trains_most = 2 * sum(each.bytes for each in weights if each.trains) > sum(each.bytes for each in weights)
    return {
        "train_mode" if is_idle else "checkpoint": Change(checkpoint=layers, train_mode=is_idle) if layers else None,
        "fused": Change(optimizer="fused") if can_be_fused else None,
        "8 bits": Change(optimizer="adamw8bit") if can_be_8_bit else None,
        "lora": Change(lora=True) if trains_most and frameworks.has_run(notes, frameworks.HUB_MODEL) else None,
    }


def options(baseline: Baseline) -> dict[str, Change]:
    """The applicable changes by their keys in HARM, least harmful first. The search adds sharding itself."""
    workload, peak = baseline.likely, baseline.likely.peak(baseline.first)
    blocks, at_peak = workload.blocks, workload.live_at(peak.position)

    def if_large(mask: Mask, change: Change) -> Change | None:
        largest = max(blocks["requested"][mask & at_peak].sum(), blocks["requested"][mask].max(initial=0))
        return change if largest > peak.bytes * _WORTH_A_CHANGE else None

    is_sdpa_possible = not any(
        each.attention == "eager" and not each.supports_sdpa for each in workload.facts_of(baseline.call)
    )
    found = {
        "free": Change(free=True) if baseline.left_over else if_large(blocks["is_unused"], Change(free=True)),
        "length": Change(length=length) if (length := _longest_that_ran(baseline)) else None,
        "attention": if_large(large_tensors.attention_scores(workload) & is_sdpa_possible, Change(attention=True)),
    }
    if baseline.trains:
        found |= _for_training(baseline) | {"loss": if_large(smaller.chunkable_logits(workload), Change(chunks=True))}
    else:
        is_in_32_bits = not workload.trace.notes.optimizers and any(
            each.itemsize == 4 for each in workload.models.weights
        )
        found["no_grad"] = Change(no_grad=True) if baseline.keeps_graph else None
        found["eval_accumulation"] = if_large(smaller.gathered_predictions(workload), Change(offload=True))
        found["precision"] = Change(bfloat16=True) if is_in_32_bits else None
    return {kind: change for kind in HARM if (change := found.get(kind))}
