"""Tells steady growth in a sampled figure from a warm-up, a cache that fills, and memory that goes up and down."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuviz.analysis.attribution.loops import FEWEST, Loop
from gpuviz.core.array_types import Sizes, Times

_FEWEST_SAMPLES = 4
_WARM_UP = 0.1  # As a share of the loop.
_PARTS = 10  # Each is judged by its lowest level, which no step's own memory raises.
_EVERY_FIFTH, _LAST_FIFTH, _LAST_TENTH = 0.35, 0.55, 0.25  # Their least rises, as shares of the average pace.
_LEVEL = 0.1  # A last tenth that moves by less than this share of the average pace has levelled off.
_LARGEST_JUMP = 0.49  # As a share of the growth. One or two jumps are a job that loads something.
_EVEN = 1.5  # In even growth, the pace between any two samples is within this factor of the average.
_ABOVE_NOISE = 40  # With this many samples, growth must equal the usual drop between two. With fewer, it must be more.


class Growth(NamedTuple):
    per_step: float
    bytes: int
    steps: int


def _pace(steps: np.ndarray, values: Sizes, first: float) -> float | None:
    """The bytes a step from `first` on, if every stretch has its share of the growth."""
    is_inside = steps >= first
    if (count := int(is_inside.sum())) < _FEWEST_SAMPLES or steps[-1] - first < FEWEST - 1:
        return None
    edges = np.linspace(first, steps[-1], _PARTS + 1)
    at_edges = np.interp(edges, steps, values)
    lows, part = np.minimum(at_edges[:-1], at_edges[1:]), np.searchsorted(edges[1:-1], steps[is_inside])
    np.minimum.at(lows, part, inside := values[is_inside])
    rises = np.diff(lows.reshape(-1, 2).min(axis=1))
    fifth, last = rises.mean(), inside[part == _PARTS - 1]
    if fifth <= 0 or rises.min() < _EVERY_FIFTH * fifth or rises[-1] < _LAST_FIFTH * fifth:
        return None
    if lows[-1] - lows[-2] < _LAST_TENTH * fifth / 2 or np.ptp([at_edges[-2], *last]) < _LEVEL * fifth / 2:
        return None
    if rises.sum() * count < _ABOVE_NOISE * np.quantile(-np.diff(values), 0.9):
        return None
    kept = np.minimum.accumulate(inside[::-1])[::-1]  # What is never given back.
    if np.diff(kept).max() > _LARGEST_JUMP * (kept[-1] - kept[0]):
        return None
    return float(fifth / (edges[2] - edges[0]))


def _even_pace(steps: np.ndarray, values: Sizes) -> float | None:
    """The bytes a step, if the figure rose at much the same pace between every two samples."""
    rises, gaps = np.diff(values), np.diff(steps)
    if (gaps > 0).sum() < _FEWEST_SAMPLES - 1 or gaps.sum() < FEWEST - 1:
        return None
    pace, paces = rises.sum() / gaps.sum(), rises[gaps > 0] / gaps[gaps > 0]
    return float(pace) if pace / _EVEN < paces.min() and paces.max() < pace * _EVEN else None


def steady_growth(times: Times, values: Sizes, loop: Loop, *, ran_out: bool) -> Growth | None:
    """The growth over as much of the loop as was sampled, or else its second half, if it still went on at the end."""
    is_inside = (times >= loop.moments[0]) & (times <= loop.moments[-1])
    if is_inside.sum() < _FEWEST_SAMPLES:
        return None
    steps = np.interp(times[is_inside] - loop.moments[0], loop.moments - loop.moments[0], loop.numbers)
    values, span = values[is_inside], steps[-1] - steps[0]
    # A figure that is seldom sampled has no sample to spare for the warm-up, and too few for half of the loop.
    starts, middle = [min(steps[0] + _WARM_UP * span, steps[-_FEWEST_SAMPLES])], steps[0] + span / 2
    for first in starts + [middle] * int((steps >= middle).sum() >= 2 * _FEWEST_SAMPLES):
        if pace := _pace(steps, values, first):
            return Growth(pace, round(pace * (steps[-1] - first)), round(steps[-1] - first))
    # Growth over a long gap between samples may hide a jump. That risk is taken only to explain why memory ran out.
    if ran_out and (pace := _even_pace(steps, values)):
        return Growth(pace, round(pace * span), round(span))
    return None
