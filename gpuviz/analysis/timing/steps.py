"""Works out where each step's time went. The table, the report, the hints and the Steps view all use these figures."""

from __future__ import annotations

import functools
from bisect import bisect_right
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from gpuviz.analysis.blocks.lifetimes import blocks_between
from gpuviz.analysis.intervals import Intervals, overlap
from gpuviz.analysis.ranks.calls.clocks import offsets
from gpuviz.analysis.ranks.calls.matching import matched_calls
from gpuviz.analysis.ranks.stragglers.lateness import lateness_of
from gpuviz.analysis.selection import main_device
from gpuviz.core import NEVER, record_type, select
from gpuviz.core.array_types import Blocks, Durations, Mask, Record, Sizes, Times
from gpuviz.session.cache import Lag
from gpuviz.session.file.collectives import Calls, Flag, has, spans_a_graph
from gpuviz.session.run import Run
from gpuviz.session.tables.series import UNKNOWN, Samples
from gpuviz.session.tables.step_rows import Fetch
from gpuviz.session.tables.versions import EVERYTHING, Table
from gpuviz.session.trace import Trace

from .device_times import add_device_times
from .phases import BACKWARD, FORWARD, held_up, passes, phases_of
from .served_calls import served_calls

PARTS = ("between", "forward", "backward", "optimizer")  # These add up to the step.
OVERLAPPING = ("communication", "waiting", "exposed", "gc", "loading")  # `loading` is a part of `between`.
SPILLING_MARK = "gpuviz: a trial used host memory"
COLUMNS = ("step", "started_at", "ended_at", "peak_allocated", *PARTS, *OVERLAPPING)


# One step, on the rank's own clock. `started_at` and `ended_at` are the GPU's where it timed the step.
StepRecord = Record[Literal["step"]]
Steps = NDArray[StepRecord]
STEP: np.dtype[StepRecord] = record_type(
    **dict.fromkeys((*COLUMNS, "host_started_at", "host_ended_at", "passes"), "<i8"),
    first_pass_at="<i8",  # On the host.
    optimizer_at="<i8",  # When the host began the optimizer's step.
    follows_a_step="?",  # False for the first of a run or a cell.
    calls_block="?",  # Whether each of its collectives holds up the stream that computes.
)


def has_spilled(run: Run) -> bool:
    """Whether `measure` put some tensors in host memory. One slow rank holds up all, so no time is then the job's."""
    return any(fact["spilled"] for trace in run.traces if (fact := trace.notes.info.get("measured")))


def were_slowed(run: Run, trace: Trace, steps: Steps) -> Mask:
    """A mask of the steps that spilled. A notebook's own recording goes on during a trial, and has a mark there."""
    found = np.full(len(steps), has_spilled(run))
    for span in trace.notes.ranges.values():
        if span.name == SPILLING_MARK:
            found |= (steps["host_ended_at"] > span.start) & (steps["host_started_at"] < (span.end or NEVER))
    return found


def _bare_steps(trace: Trace) -> Steps:
    """A row for each optimizer step, with only its number and times. A cell's first step starts with the cell."""
    notes = trace.notes
    ends, steps = notes.steps.rows["time"], np.full(len(notes.steps), UNKNOWN, STEP)
    cells = np.sort([trace.start, *(span.start for span in notes.ranges.values() if span.kind == "cell")])
    began = cells[np.maximum(np.searchsorted(cells, ends) - 1, 0)]
    steps["step"], steps["ended_at"], steps["optimizer_at"] = notes.step_numbers(), ends, notes.steps.rows["start"]
    steps["passes"][notes.steps.rows["passes"] > 0] = 1
    steps["started_at"] = np.minimum(np.maximum(np.append(0, ends[:-1]), began), ends)
    steps["follows_a_step"], steps["calls_block"] = steps["started_at"] == np.append(0, ends[:-1]), False
    # Where steps were thinned out, the rows that are left no longer follow each other.
    return steps[ends > notes.thinned_until("steps")]


def _all_steps(trace: Trace) -> Steps:
    if not (served := served_calls(trace)):
        lag = Lag(Table.RANGES)  # A cell is noted before its steps are.
        return trace.cache.get(_bare_steps, lambda: _bare_steps(trace), reads=Table.STEPS | Table.THINNED, lag=lag)
    steps = np.full(len(served.numbers), UNKNOWN, STEP)
    steps["step"], steps["started_at"], steps["ended_at"] = served
    steps["optimizer_at"], steps["passes"], steps["calls_block"] = served.ends, 1, False
    steps["follows_a_step"] = served.starts == np.append(0, served.ends[:-1])
    return steps


def step_ends(trace: Trace) -> Times:
    """When the host ended each step that `steps_between` has."""
    return _all_steps(trace)["ended_at"]


def step_count(trace: Trace) -> int:
    """How many steps the job has taken, including those that were thinned out."""
    if served := served_calls(trace):
        return int(served.numbers.max(initial=-1)) + 1
    return len(trace.notes.steps) + trace.notes.removed("steps")


def own_fetches(trace: Trace) -> Samples[Fetch]:
    """The waits for a DataLoader that held up the thread which takes the steps."""
    return select(trace.notes.fetches.rows, trace.notes.fetches.rows["in_background"] != 1)


def _timed_calls(trace: Trace, start: int, end: int) -> Calls:
    calls = trace.collectives.between(start, end)
    return select(calls, (calls["started_at"] > 0) & (calls["ended_at"] > 0) & ~has(calls, Flag.UNTIMED))


def _peaks(blocks: Blocks, steps: Steps) -> Sizes:
    times = np.append(blocks["allocated_at"], blocks["free_requested_at"])
    order = np.argsort(times, kind="stable")
    levels = np.concatenate([[0], np.append(blocks["size"], -blocks["size"])[order].cumsum(), [0]])
    first, last = (np.searchsorted(times[order], steps[name], "right") for name in ("started_at", "ended_at"))
    return np.maximum.reduceat(levels, np.column_stack([first, last + 1]).ravel())[::2]


def _all_block_compute(trace: Trace, blocks: Blocks, calls: Calls) -> bool:
    """A blocking call on the stream that computes hides behind nothing. Of any other call, that cannot be told."""
    origins = np.unique(blocks["origin"][phases_of(trace, blocks["owner"]) == FORWARD]).tolist()
    streams = {trace.notes.origins[number].stream for number in origins if number in trace.notes.origins}
    is_plain = len(streams) == 1 and (calls["stream"] == min(streams)).all() and not has(calls, Flag.ASYNC).any()
    return is_plain or not len(calls)


def _from_allocations(trace: Trace, device: int, steps: Steps) -> Steps:
    """Fill in what the allocations of these steps show."""
    steps, start, end = steps.copy(), int(steps["started_at"][0]), int(steps["ended_at"][-1])
    if any(trace.replay_at(device, time) is None for time in (start, end)):
        return steps
    held = blocks_between(trace, device, start, end, to_their_ends=False)
    made, calls = select(held, held["allocated_at"] > start), _timed_calls(trace, start, end)
    optimizer_starts, fetches = steps["optimizer_at"], own_fetches(trace)["start"]
    found = passes(trace, made, calls, np.sort(np.concatenate([optimizer_starts, steps["ended_at"], fetches])))

    # What comes before the first pass of a run or a cell is set-up, and no part of a step.
    first_pass = np.append(found.starts, NEVER)[np.searchsorted(found.starts, steps["started_at"])]
    has_set_up = ~steps["follows_a_step"] & (first_pass < steps["ended_at"])
    steps["started_at"][has_set_up] = first_pass[has_set_up]
    spans = Intervals(steps["started_at"], steps["ended_at"])
    seen = np.searchsorted(found.starts, spans.ends) - np.searchsorted(found.starts, spans.starts)
    # A CUDA graph's passes allocate nothing. Nor need those of a profiler trace, which may show only scalars.
    steps["passes"] = np.maximum(seen, steps["passes"]) if trace.mode != "profiler" else UNKNOWN
    steps["first_pass_at"] = np.where(seen > 0, first_pass, UNKNOWN)
    steps["peak_allocated"] = _peaks(held, steps)
    if device >= 0:  # A GPU runs behind the host, so the host's times say nothing of its parts.
        steps["calls_block"] = _all_block_compute(trace, made, calls)
        return steps
    if trace.mode == "profiler":
        return steps
    steps["exposed"] = overlap(spans, *held_up(held, calls))
    steps["forward"], steps["backward"] = (overlap(spans, *found.of(phase)) for phase in (FORWARD, BACKWARD))
    # An optimizer that is given a closure runs the passes itself, and does its own work after them.
    last_pass = np.append(0, found.ends)[np.searchsorted(found.starts, spans.ends)]
    steps["optimizer"] = spans.ends - np.maximum.reduce([optimizer_starts, last_pass, spans.starts])
    steps["between"] = spans.ends - spans.starts - sum(steps[name] for name in PARTS[1:])
    return steps


def _by_chunk(trace: Trace, device: int, steps: Steps, wanted: slice, most_chunks: int | None) -> Steps:
    """Each chunk's steps are worked out together, and kept."""
    starts, found = trace.chunks(device).starts, steps[wanted].copy()
    chunk_of = np.searchsorted(starts, steps["ended_at"], "right")
    for chunk in np.unique(chunk_of[wanted])[-(most_chunks or len(steps)) :].tolist():
        first, last = np.searchsorted(chunk_of, [chunk, chunk + 1]).tolist()
        # A step's calls and events can reach the file after the step itself, but not a whole chunk later.
        reads = Table.EVENTS | Table.COLLECTIVES if chunk >= len(starts) - 1 else Table.NONE
        work_out = functools.partial(_from_allocations, trace, device, steps[first:last])
        known = trace.cache.get(
            (_by_chunk, device, chunk), work_out, reads=reads, given=(first, last), lag=Lag(EVERYTHING)
        )
        begin, end = max(first, wanted.start), min(last, wanted.stop)
        found[begin - wanted.start : end - wanted.start] = known[begin - first : end - first]
    return found


def _one_for_each_iteration(steps: Steps) -> Steps:
    """Join each step that has no pass to the one just before it, as when a loop has two optimizers."""
    ends, lengths = steps["ended_at"], steps["ended_at"] - steps["started_at"]
    leader = np.maximum.accumulate(np.where(steps["passes"] != 0, np.arange(len(steps)), 0))
    follows = (steps["passes"] == 0) & (steps["passes"][leader] > 0)
    firsts = np.flatnonzero(~(follows & (ends - ends[leader] < lengths[leader])))
    joined = steps[firsts]
    for name in ("ended_at", "host_ended_at", "peak_allocated"):
        joined[name] = np.maximum.reduceat(steps[name], firsts)
    for name in (*PARTS, "exposed", "loading"):
        is_unknown = np.logical_or.reduceat(steps[name] == UNKNOWN, firsts)
        joined[name] = np.where(is_unknown, UNKNOWN, np.add.reduceat(steps[name], firsts))
    return joined


def _waiting(run: Run, trace: Trace, spans: Intervals) -> Durations | int:
    matched, ahead = matched_calls(run), offsets(run)[trace.rank]
    if any(len(group.ranks) < len(group.members) and group.calls for group in matched.groups_of(trace.rank)):
        return UNKNOWN
    waited = overlap(Intervals(spans.starts - ahead, spans.ends - ahead), *lateness_of(matched).all_waits(trace.rank))
    known_since = 0 if matched.complete else matched.members[trace.rank].calls["issued_at"][0]
    return np.where(spans.starts < known_since, UNKNOWN, waited)


def _add_host_loading(trace: Trace, steps: Steps) -> None:
    """A job on the CPU does nothing else while it waits for a batch."""
    fetches, notes = own_fetches(trace), trace.notes
    if trace.mode != "native" or "operator_callbacks" in trace.left_out or not len(notes.calls) + len(notes.fetches):
        return
    loading = overlap(Intervals(steps["started_at"], steps["ended_at"]), fetches["start"], fetches["time"])
    loading = np.where(steps["between"] == UNKNOWN, loading, np.minimum(loading, steps["between"]))
    steps["loading"] = np.where(steps["started_at"] < notes.thinned_until("fetches"), UNKNOWN, loading)


def _end_after_reductions(trace: Trace, steps: Steps) -> None:
    """The host may run a whole step ahead. But a GPU ends no step before the collectives of its backward pass."""
    is_untimed = (steps["between"] == UNKNOWN) & (steps["ended_at"] == steps["host_ended_at"])
    if not is_untimed.any() or not trace.collectives.count:
        return
    calls = _timed_calls(trace, int(steps["started_at"][0]), int(steps["ended_at"][-1]))
    calls = select(calls, (calls["device"] >= 0) & (phases_of(trace, calls["owner"]) == BACKWARD))
    done = np.maximum.accumulate(np.append(0, calls["ended_at"]))
    for name in ("started_at", "ended_at"):
        on_gpu = np.maximum(steps[name], done[np.searchsorted(calls["issued_at"], steps[name])])
        steps[name] = np.where(is_untimed, on_gpu, steps[name])


def _add_overlapping(run: Run, trace: Trace, steps: Steps) -> None:
    _end_after_reductions(trace, steps)
    spans, pauses = Intervals(steps["started_at"], steps["ended_at"]), trace.notes.pauses.rows
    if trace.mode == "native" and "gc_callback" not in trace.left_out:
        steps["gc"] = overlap(
            Intervals(steps["host_started_at"], steps["host_ended_at"]), pauses["start"], pauses["time"]
        )
    if (trace.mode == "native" and not trace.misses_collectives) or trace.collectives.count:
        calls = _timed_calls(trace, int(spans.starts[0]), int(spans.ends[-1]))
        steps["communication"] = overlap(spans, calls["started_at"], calls["ended_at"])
        steps["waiting"] = np.minimum(_waiting(run, trace, spans), steps["communication"]) if len(calls) else 0
        graphs = select(calls, spans_a_graph(calls))  # How much of a graph's time went to its collectives is unknown.
        has_graph = overlap(spans, graphs["started_at"], graphs["ended_at"]) > 0
        steps[["communication", "waiting"]][has_graph] = UNKNOWN, UNKNOWN
    steps["gc"][steps["host_started_at"] < trace.notes.thinned_until("pauses")] = UNKNOWN
    steps[["communication", "waiting"]][spans.starts < trace.calls_trimmed_until] = UNKNOWN, UNKNOWN
    whole = steps["communication"]
    steps["exposed"] = np.where(steps["calls_block"], whole, np.minimum(steps["exposed"], whole))


def steps_between(
    run: Run, trace: Trace, start: int, end: int, *, most_chunks: int | None = None, with_collectives: bool = True
) -> Steps:
    """The rank's steps that overlap the span, as STEP. Unknown is -1.

    With `most_chunks`, only the steps in that many of the last chunks get what needs a replay, such as a peak.
    """
    steps, device = _all_steps(trace), main_device(trace)
    first = int(np.searchsorted(steps["ended_at"], start))
    wanted = slice(first, max(bisect_right(steps["started_at"], end), first))
    if wanted.start == wanted.stop:
        return steps[:0]
    with trace.decoding():
        found = steps[wanted].copy()
        if device is not None and trace.mode != "counters":
            found = _by_chunk(trace, device, steps, wanted, most_chunks)
        found["host_started_at"], found["host_ended_at"] = found["started_at"], found["ended_at"]
        add_device_times(trace, found)
        found = _one_for_each_iteration(found)
        if device is not None and device >= 0:  # A pass that allocates nothing is not seen.
            found[[*PARTS, "loading"]][found["forward"] == 0] = (UNKNOWN,) * (len(PARTS) + 1)
        elif device is not None:
            _add_host_loading(trace, found)
        if with_collectives:
            _add_overlapping(run, trace, found)
    found[list(PARTS + OVERLAPPING)][were_slowed(run, trace, found)] = (UNKNOWN,) * len(PARTS + OVERLAPPING)
    return found


def last_step_time(trace: Trace) -> int | None:
    """The time between the ends of the last two steps, which needs no replay."""
    served = served_calls(trace)
    ends = (served.starts if served else trace.notes.steps.rows["time"])[-2:].tolist()
    if len(ends) < 2 or ((fact := trace.notes.info.get("measured")) and fact["spilled"]):
        return None
    left_out = sum(row.removed for row in trace.notes.thinned if row.table == "steps" and row.time == ends[1])
    return (ends[1] - ends[0]) // (1 + left_out)
