"""What the recording shows of the job's batches: their size, how many make a step, and whether their inputs vary."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuviz.analysis.attribution.loops import call_site
from gpuviz.core import select
from gpuviz.core.array_types import Indexes, Mask, Numbers
from gpuviz.session.tables.rows import LoaderRow

from .workload import BACKWARD, NO_PHASE, Workload

# The room that is left for a later input, as a multiple of the largest so far.
_LEAST_ROOM, _MOST_ROOM = 1.1, 2.0
_ROOM_AFTER_ONE = 1.5  # Only the loader's own collate function then suggests that they vary.
# A later input is allowed to lie this many standard deviations above the mean, and more while few have been seen.
_DEVIATIONS, _FOR_FEW = 3, 6


class Batch(NamedTuple):
    size: int
    source: str


class Variation(NamedTuple):
    room: float
    largest: int  # The call that had the largest input.
    largest_before: int | None  # The same among the calls before the one that was asked about. None if it is the first.
    is_seen: bool = True


def loader_of(workload: Workload, call: int) -> LoaderRow | None:
    """The loader that gave the job a batch last, unless an optimizer has stepped since."""
    notes, time = workload.trace.notes, workload.calls["time"][call]
    fetched = select(notes.fetches.rows, notes.fetches.rows["time"] <= time)
    stepped = notes.steps.rows["time"][notes.steps.rows["time"] <= time]
    # A loader that is read one batch ahead has nothing left to fetch in its last step, and a GAN steps twice.
    is_current = len(fetched) and (len(stepped) < 2 or fetched["time"][-1] > stepped[-2])
    return notes.loaders.get(int(fetched["loader"][-1])) if is_current else None


def batch_of(workload: Workload, call: int, *, trains: bool) -> Batch | None:
    """No shape can show it: a job may flatten, join or transpose its samples before the model sees them."""
    trainer = workload.trace.notes.info.get("trainer", {})
    if size := trainer.get("batch") if trains else trainer.get("evaluation_batch"):
        return Batch(size, "the trainer's arguments")
    loader = loader_of(workload, call)
    return Batch(loader.batch, "its DataLoader") if loader and loader.batch else None


def most_parts(workload: Workload, call: int) -> int | None:
    """A bound on how finely a batch of unknown size can be divided, if the call's inputs give one."""
    shapes = [each.shape for each in workload.inputs_of(call) if each.shape]
    return (1 if shapes[0][0] == 1 else max(shapes[0][0], len(shapes))) if shapes else None


def passes_per_step(workload: Workload) -> int | None:
    """How many batches the job accumulates, if its trainer says so or a whole step shows it."""
    if known := workload.trace.notes.info.get("trainer", {}).get("accumulation"):
        return known
    ends, steps = workload.step_ends(), workload.trace.notes.steps.rows
    edges = np.append([0] * (len(steps) <= len(ends)), ends).astype(int)
    if len(edges) < 2:
        return None
    step = workload.blocks[edges[-2] : edges[-1]]
    phased = select(step, step["phase"] != NO_PHASE)
    openers = phased["owner"][np.diff((phased["phase"] == BACKWARD).astype(int), prepend=0) > 0]
    # Backward passes from different lines are parts of one batch's loss, as a GAN's real and fake ones are.
    alike, counted = int((openers == openers[:1]).sum()), int(steps["passes"][-1]) if len(steps) else -1
    return (min(alike, counted) if counted > 0 else alike) or None


def _lines(workload: Workload, starts: Indexes) -> Numbers:
    """A number for the line that made each of the calls which begin there."""
    owners, index = np.unique(workload.blocks["owner"][starts], return_inverse=True)
    return np.array([hash(call_site(workload.owner(owner))) for owner in owners.tolist()], np.int64)[index]


def variation(workload: Workload, call: int) -> Variation | None:
    """None if that call's inputs are like all the others from its line. An epoch's short last batch does not count."""
    calls, lines = workload.blocks["call"][starts := workload.call_starts()], _lines(workload, starts)
    calls = np.unique(calls[np.isin(lines, lines[calls == call])])
    calls = calls[workload.calls["elements"][calls] > 0]
    sizes, loader = workload.calls["elements"][calls], loader_of(workload, call)
    if len(sizes) == 1 and loader and loader.own_collate:
        return Variation(_ROOM_AFTER_ONE, call, None, is_seen=False)
    if len(set(sizes.tolist())) < 2 or (len(set(sizes.tolist())) == 2 and (sizes[:2] == sizes.max()).all()):
        return None
    spread = np.log(sizes).std(ddof=1) * (_DEVIATIONS + _FOR_FEW / len(sizes))
    room = float(np.clip(np.exp(np.log(sizes / sizes.max()).mean() + spread), _LEAST_ROOM, _MOST_ROOM))
    before = sizes[calls < call]
    return Variation(room, int(calls[sizes.argmax()]), int(calls[before.argmax()]) if len(before) else None)


def in_training(workload: Workload) -> Mask:
    """A mask of the calls that are part of training. In eval mode, a backward pass must follow most from their line."""
    blocks, starts, found = workload.blocks, workload.call_starts(), np.zeros(len(workload.calls), bool)
    backward, lines = np.flatnonzero(blocks["phase"] == BACKWARD), _lines(workload, starts)
    passes_before = np.searchsorted(backward, starts)
    for line in np.unique(lines):
        own = passes_before[lines == line]
        is_followed = np.diff(own, append=len(backward)) > 0
        calls = blocks["call"][starts[lines == line]]
        builds_a_graph = (workload.calls["grad"][calls] != 0) & (workload.calls["training"][calls] != 0)
        found[calls] = (own < len(backward)) & (builds_a_graph | (2 * is_followed.sum() > len(own)))
    return found


def main_call(workload: Workload, position: int) -> int:
    """The latest call of a model by that position. A module with no weights, such as a loss, is no model."""
    blocks, starts = workload.blocks, workload.call_starts()
    numbers = blocks["call"][starts]
    has_weights = np.array([bool(workload.models[n].all_weights) for n in workload.calls["module"][numbers]], bool)
    starts = starts[has_weights] if has_weights.any() else starts
    earlier = starts[starts <= position]
    return int(blocks["call"][earlier[-1] if len(earlier) else starts[0]]) if len(starts) else 0


def room_for_inputs(workload: Workload) -> float:
    """By how much a later input may exceed the largest in this workload. It is 1 if they do not vary."""
    found = variation(workload, main_call(workload, workload.peak().position))
    return found.room if found else 1
