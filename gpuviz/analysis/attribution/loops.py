"""Finds a job's loops and the ends of their steps: from optimizer steps or marks, or else from its allocations."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpuviz.analysis import frameworks
from gpuviz.analysis.arrays import distinct_rows, first_places
from gpuviz.analysis.blocks.lifetimes import blocks_between
from gpuviz.core import select
from gpuviz.core.array_types import Blocks, Indexes, Integers, Mask, Numbers, OwnerNumbers, RoleNumbers, Times
from gpuviz.session.trace import Trace

from . import roles
from .calls import CallBounds, calls_between, turns_of
from .owners import Owner, cells_at, owners_of

FEWEST = 6  # The fewest steps that can tell steady growth from warm-up.
MOST_LOOPS = 12
_CHUNKS_READ = 3
_MOST_VOTERS = 200  # The lines that vote on the step count. The first are enough, and a large model has thousands.
_LEAST_SUPPORT = 0.2  # A step count is considered if it has this share of the leading count's votes.
_BUSY_SHARE = 0.5  # A loop that frees nothing in more of its steps than this is building a model or a data set.
_STEP_SHARE = 0.25  # A line that runs in this share of the optimizer's steps is a part of training.


class Loop(NamedTuple):
    moments: Times  # The times at which its steps end. In a thinned recording, some are left out.
    trains: bool
    numbers: Numbers  # The number of the step that ends at each moment, from 0.
    began_earlier: bool = False  # Whether it may have had steps before the chunks that were read.

    @classmethod
    def of_every_step(cls, moments: Times, trains: bool) -> Loop:
        return cls(moments, trains, np.arange(len(moments)))

    @property
    def last(self) -> int:
        return int(self.numbers[-1])

    def step_at(self, times: Times) -> Numbers:
        """The step that each time falls in. Steps that were left out are taken to be of equal length."""
        after = np.searchsorted(self.moments, times)
        steps = np.append(self.numbers, self.last + 1)[after]
        if self.last >= len(self.moments):
            inside = np.flatnonzero((after > 0) & (after < len(self.moments)))
            at = after[inside]
            share_left = (self.moments[at] - times[inside]) / (self.moments[at] - self.moments[at - 1])
            count = self.numbers[at] - self.numbers[at - 1]
            steps[inside] -= np.minimum((share_left * count).astype(np.int64), count - 1)
        return steps

    def end_of(self, step: int) -> int:
        """When a step ended, assuming that steps which were left out are of equal length."""
        at = int(np.searchsorted(self.numbers, step))
        (earlier, later), (start, end) = (each[[at - 1, at]].tolist() for each in (self.numbers, self.moments))
        return end if later == step else end - (end - start) * (later - step) // (later - earlier)


def _repeated_marks(trace: Trace, start: int, end: int) -> list[Times]:
    """For each mark that is repeated in that span, whatever its numbers, the times at which it ends."""
    ends: dict[str, list[int]] = {}
    for span in trace.notes.ranges.values():
        if span.kind == "mark" and span.end and span.start <= end and span.end >= start:
            ends.setdefault(re.sub(r"\d+", "", str(span.name)), []).append(span.end)
    return [np.sort(np.array(times, np.int64)) for times in ends.values() if len(times) >= FEWEST]


def _between_passes(blocks: Blocks, guesses: RoleNumbers) -> Times:
    """Ends each step just before the first allocation that follows a backward pass and its optimizer."""
    closing = (guesses == roles.GRADIENT) | (guesses == roles.STATE)
    return blocks["allocated_at"][1:][closing[:-1] & ~closing[1:]] - 1


def _stretches(keys: Integers, fewest: int) -> Iterator[tuple[int, int]]:
    """The spans of indexes in which keys recur. Keys whose spans overlap belong to one loop."""
    _, firsts, counts = np.unique(keys, return_index=True, return_counts=True)
    lasts = len(keys) - 1 - first_places(keys[::-1])
    begin, end = 0, -1
    for first, last in sorted(np.column_stack([firsts, lasts])[counts >= fewest].tolist()):
        if first > end >= 0:
            yield begin, end + 1
        begin, end = first if first > end else begin, max(end, last)
    if end >= 0:
        yield begin, end + 1


def _starts_of_steps(
    trace: Trace, calls: CallBounds, owners: OwnerNumbers, keys: Integers, at: int, fewest: int
) -> Indexes:
    """The indexes at which steps begin, from a line that allocates once an iteration. `at` is the offset in `calls`."""
    turns = turns_of(keys)
    distinct, firsts, counts = np.unique(keys[turns], return_index=True, return_counts=True)
    order = [index for index in np.argsort(firsts).tolist() if counts[index] >= fewest]
    described = [owners_of(trace)[int(owners[turns[firsts[index]]])] for index in order]
    outside, candidates, calls_seen = any(owner.call_site is None for owner in described), list[int](), set()
    for index, owner in zip(order, described, strict=True):
        is_first = owner.call_site not in calls_seen
        calls_seen.add(owner.call_site)
        if len(candidates) == _MOST_VOTERS or calls.repeats_in_a_call(at + turns[firsts[index]], counts[index]):
            continue
        if calls.marks_a_call(owner, is_first_of_its_call=is_first, has_lines_outside=outside):
            candidates.append(index)
    votes = Counter(counts[candidates].tolist())
    count = min((count for count, voters in votes.items() if voters >= _LEAST_SUPPORT * max(votes.values())), default=0)
    # Where the chunks that were read begin or end inside a step, some of its lines have run once more than others.
    agreeing = votes[count] + (votes[count + 1] if count >= FEWEST else 0)
    # A line that runs only now and then does not define the step, so the loop's first line is preferred.
    if count and counts[candidates[0]] >= 2 * count and votes[counts[candidates[0]]] >= agreeing:
        count = counts[candidates[0]]
    anchor = next((index for index in candidates if counts[index] == count), None)
    return turns[:0] if anchor is None else turns[keys[turns] == distinct[anchor]]


def loop_with(trace: Trace, owners: OwnerNumbers, wanted: int) -> Indexes:
    """The indexes at which steps begin, in the loop where the last of these owners recurs. Two steps are enough."""
    usable = np.flatnonzero(~np.isin(roles.roles_of(trace).guesses(owners), (roles.PARAMETER, roles.STATE)))
    first, end = [(0, 0), *_stretches(owners[usable], 2)][-1]
    inside = usable[first:end]
    if end < len(usable) or not wanted or len(set(owners[inside].tolist())) < 2:
        return usable[:0]
    return inside[_starts_of_steps(trace, CallBounds(trace, owners[inside]), owners[inside], owners[inside], 0, 2)]


def _copies_many_tensors(owner: Owner) -> bool:
    """Whether the owner is inside one call that copies a whole container, such as a deepcopy of a state dict."""
    return frameworks.COPIES_A_CONTAINER.is_among(owner.stack)


def _recurs_within_passes(blocks: Blocks, ends: Times) -> OwnerNumbers:
    """The owners that run many times between one backward pass and the next, as layers and time steps do."""
    turns = blocks[turns_of(blocks["owner"])]
    pairs, pair_of = distinct_rows(owner=turns["owner"], step=np.searchsorted(ends, turns["allocated_at"]))
    return pairs["owner"][np.bincount(pair_of) >= FEWEST]


def _may_be_layers(trace: Trace, blocks: Blocks, steps: int, parameters: int) -> bool:
    """A snapshot does not name modules, so a container's layers look like calls, unless they outnumber the weights."""
    unnamed = owners_of(trace).mask(blocks["owner"], lambda owner: owner.call_site is not None and not owner.module)
    return steps <= parameters and bool(unnamed.all())


def _is_first_forward_pass(trace: Trace, blocks: Blocks) -> bool:
    """Whether a job that is set up to train ran out before its first step, such as in a loop over a cell."""
    calls = calls_between(trace, *blocks["allocated_at"][[0, -1]].tolist())
    trains: Mask = (calls["grad"] == 1) & (calls["training"] == 1)
    ran_out = any(oom.time > blocks["allocated_at"][0] for oom in trace.notes.ooms)
    return bool(ran_out and len(calls) and trains.all() and trace.notes.optimizers and not len(trace.notes.steps))


def _without_training(trace: Trace, blocks: Blocks, parameters: int) -> Iterator[Loop]:
    guesses = roles.roles_of(trace).guesses(blocks["owner"])
    is_usable = (guesses != roles.PARAMETER) & (guesses != roles.STATE)
    if (guesses == roles.GRADIENT).any():
        yield Loop.of_every_step(ends := _between_passes(blocks, guesses), True)
        last = np.flatnonzero(guesses == roles.GRADIENT)[-1] + 1
        is_usable[:last] = False
        is_usable &= ~np.isin(blocks["owner"], _recurs_within_passes(blocks[:last], ends))
    usable = select(blocks, is_usable & ~owners_of(trace).mask(blocks["owner"], _copies_many_tensors))
    if not len(usable):
        return
    keys, calls = (
        usable["owner"] if usable["owner"].any() else usable["requested"],
        CallBounds(trace, usable["owner"], usable),
    )
    for first, end in list(_stretches(keys, FEWEST))[-MOST_LOOPS:]:
        inside = usable[first:end]
        marks = _repeated_marks(trace, *inside["allocated_at"][[0, -1]].tolist())
        if marks := [ends for ends in marks if calls.are_apart(np.searchsorted(usable["allocated_at"], ends) - 1)]:
            yield Loop.of_every_step(max(marks, key=len), False)
            continue
        starts = _starts_of_steps(trace, calls, inside["owner"], keys[first:end], first, FEWEST)
        moments = inside["allocated_at"][starts] - 1
        busy = np.unique(np.searchsorted(moments, blocks["free_requested_at"]))
        is_one_pass = _may_be_layers(trace, inside, len(moments), parameters) or _is_first_forward_pass(trace, inside)
        if len(busy) > _BUSY_SHARE * len(moments) and not is_one_pass:
            yield Loop.of_every_step(moments, False)


def numbered_steps(trace: Trace, until: int) -> Loop:
    """All the steps that were noted by `until`, as one loop."""
    count = np.searchsorted(ends := trace.notes.steps.rows["time"], until, "right")
    return Loop(ends[:count], True, trace.notes.step_numbers()[:count])


def _training_loops(trace: Trace, ends: Times, blocks: Blocks) -> Iterator[Loop]:
    """Split the optimizer steps where the cell changes, or where the job moves on to other lines for good."""
    cuts = set((np.flatnonzero(np.diff(cells_at(trace.notes, ends))) + 1).tolist())
    backward = select(blocks, roles.roles_of(trace).guesses(blocks["owner"]) == roles.GRADIENT)
    step_of = np.searchsorted(ends, backward["allocated_at"])
    cuts.update(int(step_of[first]) for first, _ in list(_stretches(backward["owner"], 2))[1:])
    steps, numbers = trace.notes.steps.rows, trace.notes.step_numbers()
    for own in np.split(np.arange(len(ends)), sorted(cuts)):
        if len(own):
            yield Loop(ends[own], bool((steps["start"][own] < ends[own]).any()), numbers[own] - numbers[own[0]])


def loops(trace: Trace, device: int, until: int) -> list[Loop]:
    """The last loops before `until`, in order. Each cell has its own."""
    ends, starts = trace.notes.steps.rows["time"], trace.chunks(device).starts
    ends, begin = (
        ends[: np.searchsorted(ends, until, "right")],
        starts[max(bisect_right(starts, until) - _CHUNKS_READ, 0)],
    )
    untrimmed_since, _ = trace.untrimmed_around(device, until)
    begin = min(max(begin, untrimmed_since), until)
    blocks = blocks_between(trace, device, begin, until, to_their_ends=False)
    parameters = int(np.isin(roles.roles_of(trace).guesses(blocks["owner"]), (roles.PARAMETER, roles.OLDER)).sum())
    blocks = select(blocks, blocks["allocated_at"] > begin)
    found = list(_training_loops(trace, ends, blocks))
    # Other loops lie between two optimizer steps, and use lines that the steps do not.
    gap_of = np.searchsorted(ends, blocks["allocated_at"])
    owners, gaps = np.unique(distinct_rows(owner=blocks["owner"], gap=gap_of).rows["owner"], return_counts=True)
    is_other = ~np.isin(blocks["owner"], owners[gaps >= max(2, _STEP_SHARE * len(np.unique(gap_of)))])
    is_other &= (gap_of == len(ends)) | ~np.isin(roles.roles_of(trace).guesses(blocks["owner"]), (roles.GRADIENT,))
    others, gap_of = select(blocks, is_other), gap_of[is_other]
    pieces = np.flatnonzero((np.diff(gap_of) != 0) | (np.diff(cells_at(trace.notes, others["allocated_at"])) != 0)) + 1
    for piece in [piece for piece in np.split(others, pieces) if len(piece) >= FEWEST][-MOST_LOOPS:]:
        untrained = _without_training(trace, piece, parameters)
        found += [loop._replace(began_earlier=begin > starts[0]) for loop in untrained]
    found = [loop for loop in found if len(loop.moments) > 1 and loop.last + 1 >= FEWEST]
    return sorted(found, key=lambda loop: loop.moments[-1])[-MOST_LOOPS:]
