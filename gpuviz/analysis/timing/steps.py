"""Finds the ends of a job's steps: from optimizer steps or marks where there are any, else from its allocations."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import Counter

import numpy as np

from gpuviz.analysis import roles
from gpuviz.analysis.blocks import blocks_between
from gpuviz.analysis.owners import Line, Owner, owners_of
from gpuviz.core import Rows, select
from gpuviz.session.trace import Trace

FEWEST = 6
_CHUNKS_READ = 3


def call_site(owner: Owner) -> tuple[Line, ...] | None:
    """The stack that leads to the outermost module call, if there is one."""
    entered = (i for i, line in enumerate(owner.stack) if line.function in ("_wrapped_call_impl", "_call_impl"))
    return None if (index := next(entered, None)) is None else owner.stack[:index]


def _repeated_marks(trace: Trace, until: int) -> Rows:
    ends: dict[str, list[int]] = {}
    for span in trace.notes.ranges.values():
        if span.kind == "mark" and span.end and span.end <= until:
            ends.setdefault(re.sub(r"\d+", "", str(span.name)), []).append(span.end)
    steps = [times for name, times in ends.items() if re.search(r"step|iter|batch|epoch", name, re.IGNORECASE)]
    return np.sort(np.array(max(steps, key=len, default=[]), np.int64))


def _between_passes(blocks: Rows, guesses: Rows) -> Rows:
    """Ends each step just before the first allocation that follows a backward pass and its optimizer."""
    closing = (guesses == roles.GRADIENT) | (guesses == roles.STATE)
    return blocks["allocated_at"][1:][closing[:-1] & ~closing[1:]] - 1


def _by_a_recurring_line(trace: Trace, blocks: Rows, guesses: Rows) -> Rows:
    """Finds a line that allocates once in each iteration, and ends each step just before it."""
    usable = select(blocks, (guesses != roles.PARAMETER) & (guesses != roles.STATE))
    keys = usable["owner"] if usable["owner"].any() else usable["requested"]
    distinct, firsts, counts = np.unique(keys, return_index=True, return_counts=True)
    candidates, calls_seen = [], set()
    for index in np.argsort(firsts).tolist():
        owner = owners_of(trace)[int(usable["owner"][firsts[index]])]
        call = call_site(owner)
        # Without module paths, a line in a model repeats for each layer. Only the model's first line runs once a step.
        if (call is None or owner.module or call not in calls_seen) and counts[index] >= FEWEST:
            candidates.append(index)
        calls_seen.add(call)
    votes = Counter(counts[candidates].tolist())
    count = min((count for count, voters in votes.items() if voters * 5 >= max(votes.values())), default=0)
    if not count:
        return np.zeros(0, np.int64)
    anchor = next(index for index in candidates if counts[index] == count)
    moments = usable["allocated_at"][keys == distinct[anchor]] - 1
    # A loop that frees nothing is building something, such as a model or a data set.
    busy = np.unique(np.searchsorted(moments, blocks["free_requested_at"]))
    return moments if len(busy) > len(moments) / 2 else moments[:0]


def loops(trace: Trace, device: int, until: int) -> list[tuple[Rows, bool]]:
    """The last loops before `until`. Each is given as the times of its steps, and whether it is a training loop."""
    marked = trace.notes.steps.rows["time"]
    marked = marked[marked <= until]
    found, starts = [(marked, True)], trace.chunks(device)[0]
    mid_step = len(marked) > 1 and trace.end - marked[-1] < 2 * np.median(np.diff(marked[-9:]))
    if mid_step and not trace.finished:
        return [loop for loop in found if len(loop[0]) >= FEWEST]
    begin = max([starts[max(bisect_right(starts, until) - _CHUNKS_READ, 0)], *marked[-1:].tolist()])
    blocks = blocks_between(trace, device, begin, until, to_their_ends=False)
    blocks = select(blocks, blocks["allocated_at"] > begin)
    guesses = roles.roles_of(trace).guesses(blocks["owner"])
    if (guesses == roles.GRADIENT).any():
        found.append((_between_passes(blocks, guesses), True))
    elif len((marks := _repeated_marks(trace, until))[marks > begin]) >= FEWEST:
        found.append((marks, False))
    else:
        found.append((_by_a_recurring_line(trace, blocks, guesses), False))
    return [loop for loop in found if len(loop[0]) >= FEWEST]
