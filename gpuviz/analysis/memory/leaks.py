"""Finds leaks: memory that grows from step to step."""

from __future__ import annotations

import itertools
from bisect import bisect_right
from collections import Counter
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpuviz.analysis.attribution import roles
from gpuviz.analysis.attribution.loops import Loop, loops
from gpuviz.analysis.attribution.owners import Author, Line, Owner, cells_at, owners_of
from gpuviz.analysis.blocks.lifetimes import allocated_after, blocks_between, live_at
from gpuviz.analysis.blocks.trimmed import known_live_at, sampled_owners
from gpuviz.analysis.finding import Details, Finding, at_place
from gpuviz.analysis.prediction.allocator import limits
from gpuviz.core import NEVER, select
from gpuviz.core.array_types import Blocks, Mask, Numbers
from gpuviz.session.trace import Trace
from gpuviz.units import KIB, MIB, counted, format_size

from . import reference_cycles

MOST_LEAKS = 3
_WARM_UP, _FEWEST_GROWING, _WATCHED = 1, 4, 8  # In steps.
# A leak is reported if it reaches either of these. A list of scalar losses reaches neither.
_SMALLEST_RATE, _SMALLEST_TOTAL = 4 * KIB, 16 * MIB
_SCALAR = 512  # The allocator's smallest block.
_RECENT = 64  # Steps. Frees are looked for this far back, which bounds the cost.
_TURNOVER = 1 / 3  # An owner that gives back this share of what it gains is a pool, or a list that is emptied.
_MOSTLY = 0.5  # Memory counts as freed once no more than this share of it is left.
_EVERY_STEP = 0.9  # In a thinned recording, this many blocks a step means that every step made one.
_LONGEST_EPOCH = 0.4  # As a share of the loop. A loop that was run twice starts anew at about a half.
_SAME_BATCH = 1.02  # A step that asks for no more than this many times an earlier one's bytes has the same batch.
_GRAPH_BLOCKS = 2.5  # A step. An autograd graph keeps more forward blocks than a result or two that are stored.
_STEPS_TO_WIND_DOWN = 2  # What is allocated within this many steps' time after a loop still belongs to it.
_GRAPH, _MODEL = "autograd graph", "model"
_ADVICE = {
    _GRAPH: "Store loss.item() or a detached tensor, and evaluate under torch.no_grad().",
    _MODEL: "Drop each model when you are done with it, or move it to the CPU.",
}


class Growth(NamedTuple):
    owner: int
    bytes: int
    per_step: float
    blocks_per_step: float
    steps: int
    period: int = 1  # It grows once in this many steps.


class _Loop:
    def __init__(self, trace: Trace, device: int, loop: Loop) -> None:
        self.trace, self.device, self.moments, self.trains = trace, device, loop.moments, loop.trains
        self.last, self.step_at, self.end_of = loop.last, loop.step_at, loop.end_of
        self.began_earlier = loop.began_earlier
        self.longest_step = int((np.diff(loop.moments) // np.diff(loop.numbers)).max())
        self._held: dict[int, dict[int, int]] = {}

    def held(self, step: int, owner: int) -> int:
        if step not in self._held:
            blocks = known_live_at(self.trace, self.device, self.end_of(step)) if step >= 0 else None
            self._held[step] = {} if blocks is None else _bytes_by_owner(blocks)
        return self._held[step].get(owner, 0)

    def held_around(self, step: int, owner: int) -> int:
        """Where events were trimmed, `held` misses the blocks that have since been freed. The overview has those."""
        sampled = sampled_owners(self.trace, self.device, self.end_of(step)) if step >= 0 else None
        return self.held(step, owner) if sampled is None else sampled.get(owner, 0)

    @cached_property
    def late_frees(self) -> Counter[int]:
        """For each owner, how many of its blocks were recently freed after living for more than one step."""
        starts, end = self.trace.chunks(self.device).starts, int(self.moments[-1])
        start = max(starts[max(bisect_right(starts, end) - 2, 0)], self.end_of(max(self.last - _RECENT + 1, 0)))
        blocks = blocks_between(self.trace, self.device, start, end, to_their_ends=False)
        born, freed = (self.step_at(blocks[name]) for name in ("allocated_at", "free_requested_at"))
        return Counter(blocks["owner"][(freed - born > 1) & (freed <= self.last)].tolist())

    def last_step(self) -> Blocks:
        start, end = self.end_of(self.last - 1), self.end_of(self.last)
        blocks = blocks_between(self.trace, self.device, start, end, to_their_ends=False)
        return select(blocks, blocks["allocated_at"] > start)

    def calls_a_model(self) -> bool:
        return any(owners_of(self.trace)[number].phase for number in set(self.last_step()["owner"].tolist()))

    def volume(self, step: int, without: int) -> int:
        """The bytes that other owners asked for in that step."""
        start, end = self.end_of(step - 1), self.end_of(step)
        blocks = blocks_between(self.trace, self.device, start, end, to_their_ends=False)
        return int(blocks["requested"][(blocks["allocated_at"] > start) & (blocks["owner"] != without)].sum())


def _bytes_by_owner(blocks: Blocks) -> dict[int, int]:
    owners, index = np.unique(blocks["owner"], return_inverse=True)
    return dict(zip(owners.tolist(), np.bincount(index, blocks["requested"]).astype(np.int64).tolist(), strict=True))


def _times_grown(steps: Numbers, is_exact: Mask, span: int) -> int:
    """In how many steps an owner's blocks were made, if thinning left some of their `steps` only as estimates."""
    exact = steps[is_exact]
    exact = exact[exact > exact.min(initial=NEVER)]  # The first of those steps may be there only in part.
    if len(exact):
        return min(max(round(len(steps) * len(np.unique(exact)) / len(exact)), 2), span)
    # Estimates put blocks of neighbouring steps together, so blocks that outnumber the steps mean every step.
    return span if len(steps) >= _EVERY_STEP * span else len(np.unique(steps))


def _piling_up(loop: _Loop, live: Blocks) -> list[Growth]:
    """The owners that still hold blocks from many different steps."""
    step_of, every_owner = loop.step_at(live["allocated_at"]), live["owner"]
    live, step_of = select(live, step_of >= _WARM_UP), step_of[step_of >= _WARM_UP]
    is_exact = live["allocated_at"] > loop.trace.notes.thinned_until("steps")
    pairs = np.unique(live["owner"].astype(np.int64) << 32 | step_of)
    owners, firsts, counts = np.unique(pairs >> 32, return_index=True, return_counts=True)
    found = []
    for owner, at, count in np.column_stack([owners, firsts, counts])[counts >= _FEWEST_GROWING].tolist():
        first, latest = (int(pairs[index]) & 0xFFFFFFFF for index in (at, at + count - 1))
        mine = live["owner"] == owner
        if not is_exact[mine].all():
            count = _times_grown(step_of[mine], is_exact[mine], latest - first + 1)
        period, now = -(-(latest - first) // (count - 1)), loop.held(loop.last, owner)
        if now <= loop.held(max(loop.last - 2 * period, first), owner):  # It stopped growing, as a full queue does.
            continue
        before = max(loop.held_around(first - back, owner) for back in (1, 2))
        was_emptied = first > _WARM_UP and before - loop.held(first, owner) > _TURNOVER * now
        # A list that is emptied each epoch is no leak. But a loop that was run twice starts anew only once.
        if was_emptied and (loop.trains or latest - first < _LONGEST_EPOCH * loop.last):
            continue
        if not was_emptied and loop.late_frees[owner] > _TURNOVER * min(count, _RECENT):
            continue
        interval, whole = (latest - first) / (count - 1), np.flatnonzero(mine)
        if is_exact[mine].all():
            # The first step may be seen in part, and the last still holds what the next would have freed.
            whole, count = np.flatnonzero(mine & (step_of > first) & (step_of < latest)), count - 2
        size, blocks = (total / (count * interval) for total in (int(live["size"][whole].sum()), len(whole)))
        # What is held includes the blocks of the warm-up, so the steps do too.
        steps = round((every_owner == owner).sum() / blocks)
        steps = steps if loop.began_earlier else min(steps, max(loop.last + 1, round(latest - first + interval)))
        found.append(Growth(owner, now, size, blocks, steps, round(interval)))
    return found


def _swelling(loop: _Loop, live: Blocks) -> list[Growth]:
    """The owners that replace a block with a larger one in each step, as torch.cat does, at a constant batch size."""
    first, found = max(loop.last - _WATCHED, _WARM_UP), []
    for owner in _bytes_by_owner(select(live, live["allocated_at"] > loop.end_of(loop.last - 1))):
        if not owner or owners_of(loop.trace)[owner].call_site is not None:  # In a model, it is a KV cache.
            continue
        if not all(loop.held(step, owner) > loop.held(step - 1, owner) for step in range(loop.last, first, -1)):
            continue
        if loop.volume(loop.last, owner) <= loop.volume(first + 1, owner) * _SAME_BATCH:
            # The first block may be another line's, so that this one's first gain is that of two steps.
            levels = [loop.held(step, owner) for step in range(first, loop.last + 1)]
            now, rate = levels[-1], float(np.diff(levels if levels[0] else levels[1:]).mean())
            steps = round(now / rate) if loop.began_earlier else min(round(now / rate), loop.last + 1)
            before = max(loop.held_around(loop.last - steps - back, owner) for back in range(3))
            if not (loop.trains and before > _MOSTLY * now):  # Otherwise it starts anew with each epoch.
                found.append(Growth(owner, now, rate, 0, steps))
    return found


def _is_read_by_later_calls(loop: _Loop, owner: int) -> bool:
    """Whether a model keeps the blocks as a cache: each call reads them all, and so asks for more than the last."""
    volumes = [loop.volume(step, owner) for step in range(loop.last - _FEWEST_GROWING + 1, loop.last + 1)]
    return owners_of(loop.trace)[owner].call_site is not None and bool((np.diff(volumes) > 0).all())


def _was_released(loop: _Loop, growth: Growth, *, is_last: bool) -> bool:
    """Whether the memory was freed while the program still ran. Memory that is freed only at exit does not count."""
    trace, device, last = loop.trace, loop.device, int(loop.moments[-1])
    remaining = live_at(trace, device, NEVER - 1)
    if remaining is None or (loop.trains and is_last):
        return False
    # If the cell has been run again, its owners may hold new blocks.
    over = last + _STEPS_TO_WIND_DOWN * loop.longest_step
    left = _bytes_by_owner(select(remaining, remaining["allocated_at"] <= over)).get(growth.owner, 0)
    if left > _MOSTLY * growth.bytes:
        return False
    if not is_last or _is_read_by_later_calls(loop, growth.owner):
        return True
    then = live_at(trace, device, last)
    older = then["address"][then["allocated_at"] <= loop.moments[0]] if then is not None else remaining["address"]
    ending = len(older) and np.isin(older, remaining["address"]).mean() < _MOSTLY
    return not ending or allocated_after(trace, device, over)


def _was_freed_in_a_later_cell(loop: _Loop, group: list[Growth]) -> bool:
    """The user has deleted what piled up. What a kernel frees as it exits does not count."""
    trace, last = loop.trace, int(loop.moments[-1])
    ends = [span.end for span in trace.notes.ranges.values() if span.kind == "cell" and span.end and span.start > last]
    if not ends or (remaining := live_at(trace, loop.device, max(ends))) is None:
        return False
    left = _bytes_by_owner(select(remaining, remaining["allocated_at"] <= last))
    return sum(left.get(growth.owner, 0) for growth in group) < _MOSTLY * sum(growth.bytes for growth in group)


def _model_caller(owner: Owner) -> Owner:
    """The same owner, placed at the user's line that called the model, or its constructor."""
    outside = owner.call_site or itertools.takewhile(lambda line: line.function != "__init__", owner.stack)
    own = [line for line in outside if line.author is Author.USER]
    return replace(owner, site=own[-1], inner=own[-1]) if own else owner


def _called_back(owner: Owner) -> bool:
    """Whether its line is in a function of the user's that a framework called, such as `training_step`."""
    authors = [line.author for line in owner.stack]
    return Author.LIBRARY in authors and Author.USER in authors[authors.index(Author.LIBRARY) :]


def _nearest_own_line(loop: _Loop, owner: Owner, growing: list[int]) -> Line | None:
    """For a block that a framework made, the user's line that keeps something with it, or else that runs next."""
    if _called_back(owner) or owner.site == owner.inner or owner.call_site is not None:
        return None
    others = (owners_of(loop.trace)[number] for number in [*growing, *loop.last_step()["owner"].tolist()])
    return next((other.site for other in others if _called_back(other) and other.stack[0] == owner.stack[0]), None)


def _finding(loop: _Loop, group: list[Growth], growing: list[int], whole: str | None) -> Finding:
    """`whole` says whether these leaks are parts of one autograd graph or of one model."""
    trace, owners, graph = loop.trace, owners_of(loop.trace), whole == _GRAPH
    group = sorted(group, key=lambda growth: -growth.per_step)
    rate, held = max(round(sum(growth.per_step for growth in group)), 1), sum(growth.bytes for growth in group)
    owner = _model_caller(owners[group[0].owner]) if whole else owners[group[0].owner]
    period = group[0].period if len({growth.period for growth in group}) == 1 else 1
    each = "a step" if period == 1 else f"every {period:,} steps"
    added = format_size(period * sum(growth.per_step for growth in group))
    pace = f"{added} {each}, {format_size(held)} after {counted(group[0].steps, 'step')}"
    if whole:
        message, advice = f"The {whole} built{at_place(owner)} is kept, and leaks {pace}.", _ADVICE[whole]
    else:
        message = f"Memory allocated{at_place(owner) or ' by an unknown line'} is never freed, and leaks {pace}."
        if near := _nearest_own_line(loop, owner, growing):
            message += f" The framework allocated it, so look for what keeps it in {near.function}, near {near.place}."
            owner = replace(owner, site=near)
        advice = "Keep only what you need, and keep it on the CPU." if loop.device >= 0 else "Keep only what you need."
    if is_over := _was_freed_in_a_later_cell(loop, group):
        advice = f"That memory has been freed since, but will leak again if the loop is rerun. {advice}"
    limit = limits.of_run(trace, loop.device) if loop.device >= 0 else None
    left = limit and max(limit.bytes - trace.totals(loop.device).peak_allocated, 0) // rate
    if any(oom.device == loop.device and oom.time > loop.end_of(loop.last - 1) for oom in trace.notes.ooms):
        left, message = 0, f"{message} It ran out of memory."
    elif is_over:
        left = None
    elif left is not None:
        message += f" Memory runs out in about {counted(left, 'more step')}."
    notes = [f"{format_size(g.per_step)} a step from {owners[g.owner].place}" for g in group[:3] if len(group) > 1]
    holders = owners.held_by(group[0].owner, int(loop.moments[-1]))
    is_view = not graph and "(a view of " in (holders or "")
    if holders and not is_over:
        advice = f"It is held by {holders}. {'Keep a .clone() of the part that you need.' if is_view else advice}"
    if loop.device >= 0 and not limit:
        notes.append("The file does not record the GPU's size, so the steps left are unknown.")
    details = Details(bytes_per_step=rate, held=held, steps=group[0].steps, steps_left=left)
    cause, time = "autograd_graph" if graph else "view" if is_view else None, int(loop.moments[-1])
    message, culprit = f"{message} {advice}", group[0].owner
    facts = time, cause, rate, owner, loop.device, details, notes, culprit
    return Finding("leak", message, [trace.rank], *facts, is_over=is_over)


def _matters(group: list[Growth]) -> bool:
    scalars = all(growth.per_step <= _SCALAR * growth.blocks_per_step for growth in group)
    fast = sum(growth.per_step for growth in group) >= _SMALLEST_RATE
    return (fast and not scalars) or sum(growth.bytes for growth in group) >= _SMALLEST_TOTAL


def _in_loop(loop: _Loop, until: int, *, is_last: bool) -> list[Finding]:
    trace, owners = loop.trace, owners_of(loop.trace)
    if (live := known_live_at(trace, loop.device, int(loop.moments[-1]))) is None:
        return []
    guesses = roles.roles_of(trace).guesses(live["owner"])
    for index, (role, _) in roles.roles_of(trace).labelled(live).items():
        guesses[index] = role
    # Optimizer state also grows when parameters are unfrozen, and parameters while a model is built.
    of_models = set(live["owner"][guesses == roles.PARAMETER].tolist())
    live = select(live, (guesses != roles.STATE) & (loop.trains | (guesses != roles.PARAMETER)))
    if not (is_last or loop.trains or loop.calls_a_model()):  # It prepared data for what came after it.
        return []
    growing = {growth.owner: growth for growth in _swelling(loop, live) + _piling_up(loop, live)}
    collected = reference_cycles.owners_collected(trace, loop.device, int(loop.moments[-1])) if growing else set()
    kept = [growth for growth in growing.values() if growth.owner not in collected]
    kept = [g for g in kept if (until < NEVER - 1 and is_last) or not _was_released(loop, g, is_last=is_last)]
    forward = [growth for growth in kept if owners[growth.owner].phase == "forward"]
    # Outside a module, a block is in the forward phase only if autograd recorded it.
    is_recorded = not loop.trains and any(owners[growth.owner].call_site is None for growth in forward)
    graph = len(forward) > 1 and (is_recorded or sum(growth.blocks_per_step for growth in forward) > _GRAPH_BLOCKS)
    groups: dict[tuple[str | None, str], list[Growth]] = {}
    for growth in kept:  # A kept graph also holds its inputs, so they go in the same finding.
        whole = _GRAPH if graph else _MODEL if growth.owner in of_models else None
        groups.setdefault((whole, "" if whole else owners[growth.owner].place), []).append(growth)
    return [_finding(loop, group, list(growing), whole) for (whole, _), group in groups.items() if _matters(group)]


def _is_last_to_train(trace: Trace, loop: Loop, every: list[Loop]) -> bool:
    """An evaluation after training mends nothing, unless it is in a later cell."""
    later = [other for other in every if other.moments[-1] > loop.moments[-1]]
    cells = cells_at(trace.notes, np.array([loop.moments[-1], every[-1].moments[-1]]))
    return loop.trains and not any(other.trains for other in later) and cells[0] == cells[1]


def leaks(trace: Trace, device: int, until: int = NEVER - 1) -> list[Finding]:
    """The largest leaks before `until`. Pass the time of a fatal OOM, since everything is freed after one."""
    found: dict[str, Finding] = {}
    for loop in (every := loops(trace, device, until)):
        is_last = loop is every[-1] or _is_last_to_train(trace, loop, every)
        for finding in _in_loop(_Loop(trace, device, loop), until, is_last=is_last):
            found[at_place(finding.owner)] = finding
    return sorted(found.values(), key=lambda finding: -(finding.bytes or 0))[:MOST_LEAKS]
