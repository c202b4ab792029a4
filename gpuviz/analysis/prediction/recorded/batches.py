"""What the recording shows of the job's batches: their size, how many make a step, and whether their inputs vary."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuviz.core import select
from gpuviz.core.array_types import Indexes, Mask, Numbers
from gpuviz.session.tables.model_rows import LoaderRow

from . import large_tensors
from .workload import BACKWARD, NO_PHASE, Workload

# The headroom for a later input, as a multiple of the largest so far.
_LEAST_HEADROOM, _MOST_HEADROOM = 1.1, 2.6
_HEADROOM_IF_SUSPECTED = 1.5  # Used where only a custom collate_fn suggests that inputs vary.
_ENOUGH_TO_TELL = 3  # This many calls with equal inputs show that inputs are steady.
# A later input is allowed to lie this many standard deviations above the mean, and more while few have been seen.
_DEVIATIONS, _FOR_FEW = 2, 5
# The most parts into which a batch of unknown size is split: in general, and where its inputs give no clue.
_MOST_PARTS, _PARTS_OF_ANY_BATCH = 32, 8


class Batch(NamedTuple):
    size: int
    source: str


class Variation(NamedTuple):
    headroom: float
    largest: int  # The call that had the largest input.
    largest_before: int | None  # The same among earlier calls. None for the first call.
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
    """The batch size from a loader or trainer.

    Shapes cannot show it, since a job may flatten, join or transpose its samples.
    """
    trainer = workload.trace.notes.info.get("trainer", {})
    if size := trainer.get("batch") if trains else trainer.get("evaluation_batch"):
        return Batch(size, "the trainer's arguments")
    loader = loader_of(workload, call)
    return Batch(loader.batch, "its DataLoader") if loader and loader.batch else None


def possible_parts(workload: Workload, call: int) -> list[int]:
    """Into how many parts a batch of unknown size may be divided, fewest first.

    A short first dimension is probably the batch, so its divisors are used. It only bounds the answer, never the size.
    """
    first = next((each.shape[0] for each in workload.inputs_of(call) if each.shape), _PARTS_OF_ANY_BATCH)
    if first > _MOST_PARTS or (first > 1 and first % 2):  # It may be a length, or an image's three channels.
        return [2**n for n in range(1, (_MOST_PARTS if first > _MOST_PARTS else _PARTS_OF_ANY_BATCH).bit_length())]
    return [parts for parts in range(2, first + 1) if first % parts == 0]


def may_compare_samples(workload: Workload, call: int) -> bool:
    """Whether the loss may compare samples: a matrix product ran outside any layer, or the loss has not run yet."""
    blocks, first = workload.blocks, next((each.shape[0] for each in workload.inputs_of(call) if each.shape), 0)
    if not any(owner.phase == "backward" for owner in map(workload.owner, np.unique(blocks["owner"]))):
        return large_tensors.largest_loss(workload) is None
    outside = [n for n in np.unique(blocks["module"]).tolist() if not workload.models[n].builtin]
    numbers = np.unique(blocks["tensor"][np.isin(blocks["module"], outside) & (blocks["phase"] != BACKWARD)])
    shapes = (workload.tensors[number].shape or () for number in numbers.tolist())
    return any(shape in ((first, first), (2 * first, 2 * first)) for shape in shapes)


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
    """Number the source lines that made the calls which begin at those positions."""
    owners, index = np.unique(workload.blocks["owner"][starts], return_inverse=True)
    return np.array([hash(workload.owner(owner).call_site) for owner in owners.tolist()], np.int64)[index]


def _calls_like(workload: Workload, call: int) -> Indexes:
    """The calls from the same line, of the same model, in the same modes and with as many inputs."""
    calls, lines = workload.blocks["call"][starts := workload.call_starts()], _lines(workload, starts)
    calls, facts = (
        np.unique(calls[np.isin(lines, lines[calls == call])]),
        workload.calls[["module", "grad", "training"]],
    )
    counts = np.array([len(workload.inputs_of(each)) for each in calls], int)
    is_alike = (facts[calls] == facts[call]) & (counts == len(workload.inputs_of(call)))
    return calls[(is_alike | workload.models.is_coarse) & (workload.calls["elements"][calls] > 0)]


def variation(workload: Workload, call: int) -> Variation | None:
    """How inputs vary, or None if they are steady.

    One smaller size does not count, since it is an epoch's last batch or a decoding step.
    """
    sizes, loader = workload.calls["elements"][calls := _calls_like(workload, call)], loader_of(workload, call)
    if len(np.unique(sizes)) <= 2 and (sizes[:1] >= sizes).all():
        is_suspected = len(sizes) < _ENOUGH_TO_TELL and loader and loader.own_collate
        return Variation(_HEADROOM_IF_SUSPECTED, call, None, is_seen=False) if is_suspected else None
    spread = np.log(sizes).std(ddof=1) * (_DEVIATIONS + _FOR_FEW / len(sizes))
    headroom = float(np.clip(np.exp(np.log(sizes / sizes.max()).mean() + spread), _LEAST_HEADROOM, _MOST_HEADROOM))
    before = sizes[calls < call]
    return Variation(headroom, int(calls[sizes.argmax()]), int(calls[before.argmax()]) if len(before) else None)


def in_training(workload: Workload) -> Mask:
    """A mask of the training calls. A call in eval mode counts if a backward pass follows most calls from its line."""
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


def input_headroom(workload: Workload) -> float:
    """The factor by which a later input may exceed this workload's largest. It is 1 if inputs do not vary."""
    found = variation(workload, main_call(workload, workload.peak().position))
    return found.headroom if found else 1
