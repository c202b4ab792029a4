"""The choices in the What if menu, and what each predicts."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from gpuviz.analysis.prediction import limits, settings, what_if
from gpuviz.analysis.prediction.settings import Settings
from gpuviz.core import NEVER, Rows
from gpuviz.errors import GpuvizError
from gpuviz.session.trace import Trace


class Forecast(NamedTuple):
    change: str  # In words, to follow "reserved under".
    levels: Rows  # The predicted memory over time, as core.LEVEL.
    peak_reserved: int
    verdict: str | None
    command: str | None
    notes: list[str]


def _under_settings(trace: Trace, device: int, wanted: Settings) -> Forecast:
    (prediction,) = what_if.predict(trace, device, [wanted], limits.of_run(trace, device))
    return Forecast(
        change=str(wanted) or "default settings",
        levels=prediction.outcome.levels,
        peak_reserved=prediction.outcome.peak_reserved,
        verdict=what_if.verdict(prediction) if prediction.limit else None,
        command=None if prediction.outcome.ooms else settings.line_to_paste(trace, wanted),
        notes=prediction.notes,
    )


def choices(trace: Trace, device: int | None) -> dict[str, Callable[[], Forecast]]:
    """Each entry of the menu by its name, with the function that works it out."""
    if device is None or not trace.has_segments(device):
        return {}
    others = what_if.candidates(settings.recorded(trace, NEVER), None)[1:]
    return {str(each) or "default": functools.partial(_under_settings, trace, device, each) for each in others}


def forecast(trace: Trace, device: int | None, name: str | None) -> Forecast | str | None:
    """None if the menu has no such entry. A string says why it cannot be worked out."""
    try:
        return predict() if name and (predict := choices(trace, device).get(name)) else None
    except GpuvizError as error:
        return str(error)
