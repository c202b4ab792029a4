"""Finds uneven work: ranks wait for the one with the largest inputs, or for the one that receives the most data."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from gpuviz.analysis.finding import Details, Finding, at_place
from gpuviz.analysis.intervals import covered_by, merged
from gpuviz.analysis.ranks.calls.matching import MatchedCalls
from gpuviz.core.array_types import Floats, Indexes, Mask, Numbers
from gpuviz.session.tables.series import UNKNOWN
from gpuviz.session.trace import Trace
from gpuviz.units import MILLISECOND, format_durations, format_ranks, format_size

from .lateness import Arrivals, lateness_of

SMALLEST_SHARE = 0.1  # Of the time.
FEWEST_ROUNDS, MOST_STEPS = 5, 200
FAR_MORE = 2  # A rank receives this many times what the others do on average.
_SHORTEST_LOSS = 5 * MILLISECOND  # In a step.
_LEAST_CORRELATION, _LEAST_T = 0.6, 4  # Between a rank's work and how little it waits. T is Student's.
_SMALLEST_EXCESS = 0.25  # The extra input, as a share of the largest, must reach this part of the share of time lost.
_USUALLY = 0.75  # A rank is named if it has the most work this often.
_RARE = 90  # Longer times than this percentile, such as a checkpoint's, are cut down to it.
_MOST_GROUPS = 8
_INPUT_ADVICE = (
    "Give every rank about the same number of tokens in each step: batch by token count, pack sequences to one "
    "length, or sort samples by length and deal neighbouring batches to the ranks."
)
_RECEIVED_ADVICE = (
    "Spread the data evenly over the ranks. For a mixture of experts, add a load-balancing loss or a capacity limit, "
    "or move busy experts to different ranks."
)


class _Rounds(NamedTuple):
    """Tables with a row for each rank of a group, and a column for each step or call."""

    work: Floats
    waits: Floats

    def waits_follow_work(self) -> bool:
        """Whether, within a round, the ranks with more work wait less."""
        work, waits = (table - table.mean(axis=0) for table in (self.work, _without_rare(self.waits)))
        if not (scale := math.sqrt((work**2).sum() * (waits**2).sum())):
            return False
        correlation, freedom = -(work * waits).sum() / scale, work.shape[1] * (len(work) - 1) - 1
        by_chance = correlation**2 * freedom < _LEAST_T**2 * (1 - correlation**2)
        return bool(correlation >= _LEAST_CORRELATION and not by_chance)

    @property
    def most(self) -> Floats:
        return np.asarray(self.work.max(axis=0))

    @property
    def rest(self) -> Floats:
        """The mean work of all ranks but the busiest."""
        return np.asarray((self.work.sum(axis=0) - self.most) / (len(self.work) - 1))

    def usually_busiest(self, ranks: list[int]) -> list[int]:
        uneven = self.work[:, np.ptp(self.work, axis=0) > 0]
        is_busy = uneven > (uneven.max(axis=0) + uneven.mean(axis=0)) / 2
        return [rank for rank, share in zip(ranks, is_busy.mean(axis=1), strict=True) if share >= _USUALLY]


def _without_rare(times: Floats) -> Floats:
    return np.asarray(np.minimum(times, np.percentile(np.atleast_2d(times).max(axis=0), _RARE, method="higher")))


def _step_of(trace: Trace, times: Numbers) -> Numbers:
    """The number of the step that each time is in. It is -1 after the last step, and where rows were thinned out."""
    notes = trace.notes
    numbers = np.append(notes.step_numbers(), -1)[np.searchsorted(notes.steps.rows["time"], times)]
    return np.where(times > notes.thinned_until("steps"), numbers, -1)


def elements_by_step(trace: Trace, steps: Numbers) -> Floats:
    """How many elements a rank's models were given in each of these steps. Unknown is NaN."""
    calls, found = trace.notes.calls.rows, np.full(len(steps), np.nan)
    calls = calls[(calls["elements"] != UNKNOWN) & (calls["time"] > trace.notes.thinned_until("calls"))]
    step = _step_of(trace, calls["time"])
    wanted = np.isin(step, steps)
    places = np.searchsorted(steps, step[wanted])
    found[places] = np.bincount(places, calls["elements"][wanted], len(steps))[places]
    return found


def _largest_shape(trace: Trace, step: int) -> str | None:
    calls = trace.notes.calls.rows
    calls = calls[_step_of(trace, calls["time"]) == step]
    row = trace.notes.inputs.get(int(calls["inputs"][calls["elements"].argmax()]))
    return str(max((list(shape) for _, shape in row.tensors), key=math.prod)) if row and row.tensors else None


def _example(matched: MatchedCalls, ranks: list[int], step: int, work: Floats) -> str:
    """One step's largest and smallest input, by shape if that shows the difference."""
    rows = int(work.argmax()), int(work.argmin())
    shapes = [_largest_shape(matched.members[ranks[row]].trace, step) for row in rows]
    by_shape = None not in shapes and len(set(shapes)) > 1
    most, least = (
        f"rank {ranks[row]} got {int(work[row]):,} elements" + (f" (shape {shape})" if by_shape else "")
        for row, shape in zip(rows, shapes, strict=True)
    )
    return f"In step {step:,}, {most}, and {least}."


def _waits_until(arrivals: Arrivals, stopping: Mask, edges: Numbers) -> Floats:
    """Each rank's waiting between these times, in the calls that ranks stop for."""
    spans = (merged(*arrivals.waits(row, stopping)) for row in range(len(arrivals.times)))
    return np.array([np.diff(covered_by(edges, *own)) for own in spans], float)


def _hint(arrivals: Arrivals, message: str, ranks: list[int], lost: float, notes: list[str]) -> Finding:
    details = Details(rank=(ranks or arrivals.group.ranks)[0], cost_ns=int(lost))
    return Finding("slow_step", message, ranks, int(arrivals.last[-1]), "imbalance", details=details, notes=notes)


def _uneven_inputs(matched: MatchedCalls, arrivals: Arrivals) -> Finding | None:
    group = arrivals.group
    traces = [matched.members[rank].trace for rank in group.ranks]
    if not all(len(trace.notes.calls) and len(trace.notes.steps) for trace in traces):
        return None
    # A GPU runs behind its host, so a step's collectives are those that were issued in it, whenever they ran.
    step = _step_of(traces[0], arrivals.issued(group.ranks[0]))
    lasts = np.flatnonzero((step >= 0) & (np.diff(step, append=-1) != 0))[-MOST_STEPS - 1 :]
    edges, steps = np.maximum.accumulate(arrivals.last)[lasts], step[lasts][1:]  # The first step warms up.
    work = np.array([elements_by_step(trace, steps) for trace in traces])
    known = ~np.isnan(work).any(axis=0)
    if known.sum() < FEWEST_ROUNDS or not np.ptp(work[:, known], axis=0).any():
        return None
    waits = _waits_until(arrivals, ~lateness_of(matched).overlapped(arrivals), edges)
    rounds, steps = _Rounds(work[:, known], waits[:, known]), steps[known]
    lost, length = _without_rare(rounds.waits).mean(), _without_rare(np.diff(edges)[known].astype(float)).mean()
    excess = 1 - rounds.work.mean() / rounds.most.mean()
    if lost < max(SMALLEST_SHARE * length, _SHORTEST_LOSS) or excess < _SMALLEST_EXCESS * lost / length:
        return None
    if not rounds.waits_follow_work():
        return None
    busiest = rounds.usually_busiest(group.ranks)
    who = f"{format_ranks(busiest)} usually {'get' if len(busiest) > 1 else 'gets'} the largest inputs"
    waited, whole = format_durations(lost, length)
    message = (
        f"The ranks' work is uneven: {who if busiest else 'the ranks get the largest inputs in turn'}, and the others "
        f"wait. On average a rank waits {waited} of a {whole} step ({min(lost / length, 1):.0%}). {_INPUT_ADVICE}"
    )
    spread = np.ptp(rounds.work, axis=0)
    uneven = np.flatnonzero(spread)
    typical = uneven[np.argsort(spread[uneven], kind="stable")[len(uneven) // 2]]
    example = _example(matched, group.ranks, int(steps[typical]), rounds.work[:, typical])
    return _hint(arrivals, message, busiest, lost * len(steps), [example])


def _received(arrivals: Arrivals, columns: Indexes) -> Floats:
    group = arrivals.group
    values = np.concatenate([group.calls[rank]["output_bytes"] for rank in group.ranks])
    return group.table(values)[:, np.flatnonzero(arrivals.whole)[columns]].astype(float)


def _uneven_receiving(matched: MatchedCalls, arrivals: Arrivals) -> Finding | None:
    group = arrivals.group
    member, calls = matched.members[group.ranks[0]], group.calls[group.ranks[0]]
    exchanges = calls["sequence"][member.labelled(calls, "operation", ["all_to_all"])]
    columns = np.flatnonzero(np.isin(arrivals.sequences[:-1], exchanges))
    if len(columns) < FEWEST_ROUNDS:
        return None
    start, received = arrivals.last[columns[0]], _received(arrivals, columns)
    # A rank that has received more is late to the next call.
    every = _Rounds(received, (arrivals.last[columns + 1] - arrivals.times[:, columns + 1]).astype(float))
    uneven = (every.most >= FAR_MORE * every.rest) & (every.most > 0)
    if uneven.sum() < FEWEST_ROUNDS:
        return None
    rounds, columns = _Rounds(every.work[:, uneven], every.waits[:, uneven]), columns[uneven]
    lengths = (group.column("ended_at") - group.column("started_at"))[:, np.flatnonzero(arrivals.whole)[columns]]
    # The last rank to start waited for nobody, so its call is all transfer. An even exchange would take a part of it.
    transfers = lengths[arrivals.times[:, columns].argmax(axis=0), np.arange(len(columns))].clip(0)
    lost = (_without_rare(transfers.astype(float)) * (1 - rounds.work.mean(axis=0) / rounds.most)).sum()
    lost += _without_rare(rounds.waits).mean(axis=0).sum() * rounds.waits_follow_work()
    length = max(arrivals.last[-1] - start, 1)
    if lost < max(SMALLEST_SHARE * length, FEWEST_ROUNDS * _SHORTEST_LOSS):
        return None
    busiest, typical = rounds.usually_busiest(group.ranks), int(np.argsort(rounds.most)[len(columns) // 2])
    call = group.call(group.ranks[0], arrivals.sequences[columns[typical]])
    assert call is not None
    who = format_ranks(busiest) if busiest else "one rank after another"
    message = (
        f"The ranks' work is uneven: {who} {'receive' if len(busiest) > 1 else 'receives'} about "
        f"{format_size(rounds.most[typical])} in all_to_all{at_place(member.owner(call))}, and the other ranks "
        f"{format_size(rounds.rest[typical])} each. That costs {min(lost / length, 1):.0%} of the time. "
        f"{_RECEIVED_ADVICE}"
    )
    note = f"{len(columns):,} of {len(uneven):,} all_to_all calls in {group.title} are that uneven."
    hint = _hint(arrivals, message, busiest, lost, [note])
    hint.owner = member.owner(call)
    hint.details |= Details(operation="all_to_all")
    return hint


def imbalances(matched: MatchedCalls) -> list[Finding]:
    """At most one hint on inputs and one on received data, each from the group where it costs most."""
    met = [each for each in lateness_of(matched).arrivals.values() if len(each.last) > FEWEST_ROUNDS]
    met = sorted(met, key=lambda arrivals: -int(arrivals.longest_wait[1:].sum()))[:_MOST_GROUPS]
    found = ([hint for each in met if (hint := find(matched, each))] for find in (_uneven_inputs, _uneven_receiving))
    return [max(hints, key=lambda hint: hint.details["cost_ns"]) for hints in found if hints]
