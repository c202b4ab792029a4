"""The answer to a what-if question, for a terminal."""

from __future__ import annotations

from collections.abc import Sequence

from gpuviz.analysis.prediction.advice.layer_lines import lines_to_shard
from gpuviz.analysis.prediction.allocator import settings, tuning
from gpuviz.analysis.prediction.allocator.tuning import Prediction
from gpuviz.analysis.prediction.questions import Question
from gpuviz.analysis.prediction.step.baseline import baseline_of
from gpuviz.session.file.mirror import device_name
from gpuviz.terminal import printable, table
from gpuviz.units import format_size, format_sizes


def _lines_to_shard(prediction: Prediction, question: Question) -> list[str]:
    workload = question.gpus and baseline_of(prediction.trace, prediction.device).likely
    return lines_to_shard(workload, int(question.gpus)) if workload else []


def _advice(predictions: Sequence[Prediction], best: Prediction) -> list[str]:
    recorded = best.trace.totals(best.device)
    if best.change:
        low, high = format_sizes(*best.span or (0, 0))
        return [printable(f"With {best.change}, the peak will be between {low} and {high} allocated."), best.basis]
    if best.outcome.ooms:
        return ["None of these fits: the tensors themselves have to shrink."]
    if best.is_current:
        return ["Keep the settings that you have."]
    if best.outcome.peak_reserved >= recorded.peak_reserved and not best.trace.notes.ooms and len(predictions) == 1:
        return ["That reserves no less than the recording did."]
    heading = "In a cell:" if settings.in_a_kernel(best.trace.notes) else "Before starting Python:"
    return [heading, *(f"  {printable(line)}" for line in settings.lines_to_paste(best.trace, best.settings))]


def render(predictions: Sequence[Prediction], question: Question) -> str:
    best, (first, *_) = tuning.ranked(predictions)[0], predictions
    totals, limit = first.trace.totals(first.device), first.limit
    rows = [
        (
            (str(each.settings) or "default") + (" (current)" if each.is_current else ""),
            format_size(each.outcome.peak_reserved),
            format_size(each.outcome.peak_allocated),
            tuning.verdict(each) if each.limit else "",
        )
        for each in predictions
    ]
    held, in_use, capacity = format_sizes(totals.peak_reserved, totals.peak_allocated, limit.bytes if limit else 0)
    reserved = f"{held} reserved, " if first.device >= 0 else ""
    lines = [
        f"Rank {first.trace.rank}, {device_name(first.device)}: recorded peak {reserved}"
        f"{in_use} allocated" + (f"; capacity {capacity}" if limit else ""),
        "",
        *table([("settings", "predicted reserved", "predicted allocated", ""), *rows], "<>><"),
        "",
    ]
    pasted = [f"  {printable(line)}" for line in _lines_to_shard(best, question)]
    return "\n".join([*lines, *_advice(predictions, best), *pasted, *(f"Note: {note}" for note in best.notes)])
