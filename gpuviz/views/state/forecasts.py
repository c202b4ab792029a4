"""The choices in the What if menu, and what each predicts."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from gpuviz.analysis.prediction import questions
from gpuviz.analysis.prediction.allocator import settings, tuning
from gpuviz.analysis.prediction.changes import checkpointing
from gpuviz.analysis.prediction.questions import Question
from gpuviz.analysis.prediction.step.baseline import baseline_of
from gpuviz.core import NEVER
from gpuviz.core.array_types import Levels
from gpuviz.errors import GpuvizError
from gpuviz.session.trace import Trace

_CHECKPOINTING = "checkpoint the layers"
_BATCHES = {"a quarter of the batch": 1 / 4, "half the batch": 1 / 2, "twice the batch": 2, "four times the batch": 4}
_GPUS = (2, 4, 8)
_ANOTHER_SIZE = "another length or size"
_NEEDS_TWO = (
    "That takes a second recording. For 4,096 tokens, from this one at 1,024 and another at 2,048: "
    'session.what_if(also="other.gpuviz", sizes=(1024, 2048, 4096))'
)
_OPTIMIZERS = {"fused optimizer": "fused", "8-bit AdamW": "adamw8bit", "Adafactor": "adafactor", "SGD": "sgd"}


class Forecast(NamedTuple):
    change: str  # In words.
    levels: Levels  # The predicted memory over time.
    span: tuple[int, int]  # The times that the prediction covers.
    peak_reserved: int
    peak_allocated: tuple[int, int] | None  # The peak's range, if the job itself is changed.
    verdict: str | None
    command: str | None
    notes: list[str]


def choices(trace: Trace, device: int | None) -> dict[str, Question]:
    """Each entry of the menu, by its name. This is called for every frame, so it reads no events."""
    if device is None or trace.mode == "counters":
        return {}
    found = {name: Question(batch_scale=scale) for name, scale in _BATCHES.items()}
    found[_ANOTHER_SIZE] = Question()
    if trace.notes.modules:
        found[_CHECKPOINTING] = Question()
    if trace.notes.optimizers or len(trace.notes.steps):
        found |= {name: Question(optimizer=optimizer) for name, optimizer in _OPTIMIZERS.items()}
    if trace.notes.modules and device >= 0:
        found |= {f"shard over {gpus} GPUs": Question(gpus=gpus) for gpus in _GPUS}
    if trace.has_segments(device):
        others = tuning.candidates(settings.recorded(trace, NEVER), None)[1:]
        found |= {str(each) or "default": Question(confs=[str(each)]) for each in others}
    return found


def _repeated_layers(trace: Trace, device: int) -> list[str]:
    if patterns := checkpointing.usual_patterns(baseline_of(trace, device).likely):
        return patterns
    raise GpuvizError("No repeated layers save activations here. Name the modules with what_if(checkpoint=...).")


def _predicted(trace: Trace, device: int, question: Question) -> Forecast:
    (prediction,) = questions.answer_on(trace, device, question)
    outcome, is_setting = prediction.outcome, not question.changes_the_job
    command = settings.line_to_paste(trace, prediction.settings) if is_setting and not outcome.ooms else None
    if question.gpus:
        command = f"gpuviz what-if PATH --gpus {question.gpus}  # prints the lines to paste"
    return Forecast(
        change=prediction.change or str(prediction.settings) or "default settings",
        levels=outcome.levels,
        span=prediction.covers,
        peak_reserved=outcome.peak_reserved,
        peak_allocated=None if is_setting else prediction.span,
        verdict=tuning.verdict(prediction) if prediction.limit else None,
        command=command,
        notes=[prediction.basis, *prediction.notes],
    )


def forecast(trace: Trace, device: int | None, name: str | None) -> Forecast | str | None:
    """None if the menu has no such entry. A string says why it cannot be worked out."""
    if device is None or name is None or (question := choices(trace, device).get(name)) is None:
        return None
    if name == _ANOTHER_SIZE:
        return _NEEDS_TWO
    try:
        if name == _CHECKPOINTING:
            question = replace(question, checkpoint=_repeated_layers(trace, device))
        return _predicted(trace, device, question)
    except GpuvizError as error:
        return str(error)
