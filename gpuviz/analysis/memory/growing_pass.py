"""One recorded pass of a model, replayed through the allocator model as if its input were larger.

A second pass, with an input of another size, shows the power of the size with which each block grows. That holds even
where the part that grows with the square is still small.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuviz.analysis.blocks.lifetimes import blocks_between
from gpuviz.analysis.prediction.allocator import settings, tuning
from gpuviz.analysis.prediction.allocator.limits import Limit
from gpuviz.core import EVENT, NEVER, SPAN, Action, select
from gpuviz.core.array_types import Blocks, Events
from gpuviz.core.simulation import Outcome, Simulation
from gpuviz.session.trace import Trace

HIGHEST_POWER = 2
_LEAST_MATCHED = 0.8  # The share of a pass's bytes whose lines must have run in the other pass too.


def _powers(blocks: Blocks, others: Blocks, ratio: float) -> NDArray[np.float64] | None:
    """Compare each block with its match among `others`.

    If its line allocated another number of blocks, compare the sums.
    """
    owners, index = np.unique(np.append(blocks["owner"], others["owner"]), return_inverse=True)
    own, other = index[: len(blocks)], index[len(blocks) :]
    sums = np.bincount(own, blocks["requested"], len(owners)), np.bincount(other, others["requested"], len(owners))
    if sums[0][sums[1] > 0].sum() < _LEAST_MATCHED * sums[0].sum():
        return None
    grown = np.divide(*sums, out=np.full(len(owners), ratio), where=sums[1] > 0)[own]
    is_alike = np.bincount(own, minlength=len(owners)) == np.bincount(other, minlength=len(owners))
    mine, theirs = (np.argsort(each, kind="stable")[is_alike[np.sort(each)]] for each in (own, other))
    grown[mine] = blocks["requested"][mine] / others["requested"][theirs].clip(1)
    return (np.log(grown.clip(1e-9)) / math.log(ratio)).clip(0, HIGHEST_POWER)


def _as_events(blocks: Blocks, action: Action, time: str) -> Events:
    events = np.zeros(len(blocks), EVENT)
    events["action"], events["time"] = action, blocks[time]
    for name in ("address", "requested", "size", "owner", "origin"):
        events[name] = blocks[name]
    return events


def _state(trace: Trace, device: int, time: int, held: Blocks) -> Events:
    """The segments at that time and the blocks in them, as a checkpoint has them."""
    replay = trace.replay_at(device, time)
    spans = replay.spans() if replay else np.zeros(0, SPAN)
    spans = np.sort(select(spans, (spans["start"] <= time) & (spans["end"] > time)), order="address")
    segments = np.zeros(len(spans), EVENT)
    segments["action"] = np.where(spans["expandable"], Action.SEGMENT_MAP, Action.SEGMENT_ALLOC)
    for name in ("address", "size", "origin"):
        segments[name] = spans[name]
    return np.append(segments, _as_events(np.sort(held, order="address"), Action.ALLOC, "allocated_at"))


class GrowingPass(NamedTuple):
    trace: Trace
    device: int
    state: Events  # The allocator's state when the pass began.
    events: Events
    powers: NDArray[np.float64]  # For each event.

    @property
    def first_owner(self) -> int:
        return int(self.events["owner"][(self.events["action"] == Action.ALLOC).argmax()])

    def without_holes(self) -> GrowingPass:
        """With no segments in the state, the model gives its blocks new addresses."""
        return self._replace(state=select(self.state, self.state["action"] == Action.ALLOC))

    def replayed(self, scale: float, limit: Limit | None) -> Outcome:
        start, events = int(self.events["time"][0]), self.events.copy()
        events["requested"] = events["requested"] * scale**self.powers
        rules = tuning.rules_for(self.trace, self.device, settings.recorded(self.trace, start), limit, start)
        simulation = Simulation(rules, tuning.lanes_of(self.trace))
        simulation.restore(self.state, start)
        simulation.feed(events, self.device, NEVER)
        return simulation.finish()


def growing_pass(trace: Trace, device: int, spans: list[tuple[int, int]], ratio: float) -> GrowingPass | None:
    """`spans` are two passes, and `ratio` is the first input's size over the second's.

    None if the passes differ too much.
    """
    blocks, others = (blocks_between(trace, device, start, end - 1, to_their_ends=False) for start, end in spans)
    (start, end), (other_start, _) = spans
    blocks = select(blocks, blocks["free_requested_at"] >= start)
    new, held = (select(blocks, (blocks["allocated_at"] >= start) == is_new) for is_new in (True, False))
    if not len(new) or (powers := _powers(new, select(others, others["allocated_at"] >= other_start), ratio)) is None:
        return None
    requests = _as_events(new, Action.ALLOC, "allocated_at")
    frees = _as_events(select(blocks, blocks["free_requested_at"] < end), Action.FREE_REQUESTED, "free_requested_at")
    completions = _as_events(select(blocks, blocks["freed_at"] < end), Action.FREE_COMPLETED, "freed_at")
    events = np.concatenate([requests, frees, completions])
    events["device"], order = device, np.argsort(events["time"], kind="stable")
    powers = np.append(powers, np.zeros(len(events) - len(new)))
    return GrowingPass(trace, device, _state(trace, device, start - 1, held), events.take(order), powers[order])
