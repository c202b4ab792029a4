"""Checks a what-if question as the user asks it, and answers it."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gpuviz.analysis.prediction import predicting
from gpuviz.analysis.prediction.allocator import limits, settings, tuning
from gpuviz.analysis.prediction.allocator.limits import Limit
from gpuviz.analysis.prediction.allocator.settings import Settings
from gpuviz.analysis.prediction.allocator.tuning import Prediction
from gpuviz.analysis.prediction.change import Change
from gpuviz.analysis.prediction.changes import sizes
from gpuviz.analysis.prediction.recorded.workload import Workload
from gpuviz.analysis.prediction.step.baseline import Baseline, Basis, baseline_of, unfinished_step
from gpuviz.analysis.selection import highest_device
from gpuviz.core import NEVER
from gpuviz.errors import GpuvizError
from gpuviz.session.file.mirror import device_name
from gpuviz.session.run import Run
from gpuviz.session.trace import Trace
from gpuviz.units import format_size, listed, parse_size

_LARGEST_FACTOR = 10**7
_ADAMW_COPIES = 4  # Copies of each weight: its gradient, two moments, and a temporary.
_SAME_BATCH_FOR_EACH = (
    "This is each GPU's peak at the same batch for each, so the effective batch grows with the number of GPUs. "
    "NCCL also takes some memory outside PyTorch."
)


@dataclass(frozen=True)
class Question:
    """The arguments of `Session.what_if`."""

    confs: Sequence[str | None] = ()  # None keeps the recorded settings. If there are none, several are tried.
    capacity: Any = None
    rank: int | None = None
    device: Any = None
    batch: Any = None
    batch_scale: Any = None
    checkpoint: Any = None
    optimizer: Any = None
    also: Run | None = None
    sizes: Any = None
    gpus: Any = None

    @property
    def changes_the_job(self) -> bool:
        changes = self.batch, self.batch_scale, self.checkpoint, self.optimizer, self.sizes, self.gpus
        return any(each is not None for each in changes)


def parse_capacity(capacity: Any) -> int | None:
    if capacity is not None and not parse_size(capacity):
        raise GpuvizError("capacity must be more than 0")
    return None if capacity is None else parse_size(capacity)


def _positive(name: str, value: Any, kind: type) -> float:
    if isinstance(value, bool) or not isinstance(value, kind) or not 0 < float(value) <= _LARGEST_FACTOR:  # type: ignore[arg-type]
        wanted = "whole number" if kind is numbers.Integral else "number"
        raise GpuvizError(f"{name} must be a positive {wanted} of at most {_LARGEST_FACTOR:,}, not {value!r}")
    return float(value)  # type: ignore[arg-type]


def _scale(question: Question, baseline: Baseline) -> float:
    if question.batch is None:
        return 1 if question.batch_scale is None else _positive("batch_scale", question.batch_scale, numbers.Real)
    if question.batch_scale is not None:
        raise GpuvizError("give batch or batch_scale, not both")
    size = _positive("batch", question.batch, numbers.Integral)
    if baseline.batch is None:
        forms = [
            each.form for each in baseline.likely.inputs_of(baseline.call)[:1] if not baseline.likely.models.is_coarse
        ]
        reason = (
            "this file does not record it" if baseline.likely.models.is_coarse else "no DataLoader or trainer gave it"
        )
        shown = "".join(f" (the model's input is {form})" for form in forms)
        raise GpuvizError(
            f"batch: the job's own batch size is not known, since {reason}{shown}; give a multiple with batch_scale"
        )
    return size / baseline.batch.size


def _patterns(checkpoint: Any) -> tuple[str, ...]:
    if checkpoint is None:
        return ()
    given = list(checkpoint) if isinstance(checkpoint, list | tuple) else [checkpoint]
    patterns = [part.strip() for each in given if isinstance(each, str) for part in each.split(",")]
    if len(patterns) < len(given) or not patterns or not all(patterns):
        raise GpuvizError(f"checkpoint must name modules, such as 'model.layers.*', not {checkpoint!r}")
    return tuple(patterns)


def _optimizer(name: Any) -> str | None:
    """People type the class's own name, such as AdamW."""
    return None if name is None else str(name).lower()


def _sizes(question: Question) -> tuple[float, float, float]:
    if not isinstance(question.sizes, list | tuple) or len(question.sizes) != 3:
        raise GpuvizError(
            f"sizes must be three numbers: this recording's, that of also, and the one wanted; not {question.sizes!r}"
        )
    this, other, wanted = (_positive("each of sizes", each, numbers.Real) for each in question.sizes)
    if question.also is None or this == other:
        raise GpuvizError("sizes needs also, which is a recording of the same job at another size")
    return this, other, wanted


def _resized(baseline: Baseline, other: Baseline, this: float, also: float, wanted: float) -> Baseline:
    """Start from the recording that shows more of a step. The other only has to show how blocks grow."""
    if list(Basis).index(other.basis) < list(Basis).index(baseline.basis):
        other = replace(other, is_too_large=baseline.is_too_large, growth=baseline.growth or other.growth)
        baseline, other, this, also = other, baseline, also, this
    each_level = baseline.likely, baseline.lower_bound, baseline.highest
    likely, lower_bound, highest = (sizes.measured(each, other.likely, also / this) for each in each_level)
    scale, how = wanted / this, "each block's growth with that size is measured in two recordings"
    resized = replace(
        baseline, likely=likely.at(scale), lower_bound=lower_bound.at(scale), highest=highest.at_most(scale)
    )
    basis = (
        Basis.LOWER_BOUND if baseline.basis is Basis.LOWER_BOUND else Basis.ESTIMATE
    )  # No step of that size was seen.
    return replace(resized, basis=basis, explanation="; ".join(filter(None, [baseline.explanation, how])))


def _with_each(baseline: Baseline, change: Callable[[Workload], Workload]) -> Baseline:
    levels = baseline.likely, baseline.lower_bound, baseline.highest
    changed = {key: change(each) for key, each in {id(each): each for each in levels}.items()}
    likely, lower_bound, highest = (changed[id(each)] for each in levels)
    return replace(baseline, likely=likely, lower_bound=lower_bound, highest=highest)


def _baseline(trace: Trace, device: int, question: Question) -> Baseline:
    """The recorded step, with what a second recording shows of it."""
    if trace.mode == "counters" or (device >= 0 and not trace.totals(device).events):
        raise GpuvizError(f"{trace.name}: a prediction needs single allocations, and this recording has none")
    baseline, given = baseline_of(trace, device), None if question.sizes is None else _sizes(question)
    if (also := question.also) is None:
        return baseline
    same_rank = trace.rank if any(other.rank == trace.rank for other in also.traces) else None
    other = baseline_of(*highest_device(also, same_rank))
    if given:
        return _resized(baseline, other, *given)
    return replace(_with_each(baseline, lambda each: sizes.measured(each, other.likely).as_the_batch()), is_paired=True)


def _changing_the_job(
    trace: Trace, device: int, question: Question, tried: Sequence[Settings], limit: Limit | None
) -> list[Prediction]:
    baseline = _baseline(trace, device, question)
    gpus = None if question.gpus is None else int(_positive("gpus", question.gpus, numbers.Integral))
    change = Change(
        _scale(question, baseline), _patterns(question.checkpoint), _optimizer(question.optimizer), gpus=gpus
    )
    words = [] if question.sizes is None else [f"a size of {question.sizes[2]:,.10g}"]
    notes = [_SAME_BATCH_FOR_EACH] if gpus else []
    if gpus and change.optimizer == "adamw8bit":
        raise GpuvizError("optimizer: bitsandbytes cannot update weights that FSDP2 has sharded")
    if gpus and baseline.basis is Basis.LOWER_BOUND and not baseline.trains:
        more = _ADAMW_COPIES * sum(each.bytes for each in baseline.likely.models.weights if each.trains) // gpus
        notes.append(f"Training with AdamW would add {format_size(more)} on each GPU, before any activations.")
    found = [predicting.keeping_the_effective_batch(baseline, change, wanted, limit)[1] for wanted in tried]
    return [
        replace(each, trace=trace, device=device, change=_joined(words, each.change), notes=each.notes + notes)
        for each in found
    ]


def _joined(words: list[str], rest: str) -> str:
    return ", ".join([*words, rest]) if " and " in rest else listed([*words, rest] if rest else words)


def _limit(trace: Trace, device: int, capacity: int | None, tried: Sequence[Settings]) -> Limit | None:
    limit = limits.of_run(trace, device)
    if not capacity:
        return limit
    return Limit(capacity, bool(limit and limit.of_process) or any(wanted.collect_above for wanted in tried))


def answer(run: Run, question: Question) -> list[Prediction]:
    """A prediction for each of the question's settings, or for the usual candidates, best first."""
    trace, device = highest_device(run, question.rank, question.device)
    if not trace.has_segments(device) and (any(question.confs) or not question.changes_the_job and device >= 0):
        raise GpuvizError(f"{run.path}: a what-if needs a GPU's single allocations, and {device_name(device)} has none")
    return answer_on(trace, device, question)


def answer_on(trace: Trace, device: int, question: Question) -> list[Prediction]:
    parsed = [None if conf is None else settings.parse(conf) for conf in question.confs]
    capacity, recorded = parse_capacity(question.capacity), settings.recorded(trace, NEVER)
    tried = [wanted or recorded for wanted in parsed]
    limit = _limit(trace, device, capacity, tried)
    tried = tried or ([recorded] if question.changes_the_job or device < 0 else tuning.candidates(recorded, limit))
    step = unfinished_step(trace, device)
    is_measured = "measured" in trace.notes.info
    if question.changes_the_job or device < 0 or is_measured or (step and step.explanation):
        found = _changing_the_job(trace, device, question, tried, limit)
    else:
        found = tuning.predict(trace, device, tried, limit)
    return found if question.confs else tuning.ranked(found)
