"""Warns that a somewhat larger input will not fit, in a job whose inputs vary in size.

Two recorded passes with different inputs show the power of the size with which each block grows. That gives the peak
at any size, even where the part that grows with the square is still small.
"""

from __future__ import annotations

import itertools
import math
from bisect import bisect_left
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuviz.analysis.attribution.input_sizes import TOKENS, InputSizes, calls_like, input_sizes
from gpuviz.analysis.attribution.loops import call_site
from gpuviz.analysis.attribution.owners import Author, Owner, owners_of
from gpuviz.analysis.blocks.lifetimes import blocks_between
from gpuviz.analysis.finding import Details, Finding
from gpuviz.analysis.prediction.allocator import limits, settings
from gpuviz.core import NEVER, select
from gpuviz.core.array_types import Blocks, Indexes, Integers, Times
from gpuviz.session.tables.rows import Call
from gpuviz.session.tables.series import Samples
from gpuviz.session.trace import Trace
from gpuviz.units import format_size

# A job has room if it could take this many times its largest input. It needs the most while its inputs grow quickly.
_LEAST_ROOM, _MOST_ROOM = 1.2, 1.5
_HIGHEST_POWER = 2
_RECENT_CALLS = 64
_FEWEST_SIZES = 3
_CAPPED_AFTER = 3  # If the largest size has come this often, something cuts the inputs there.
_SAME_SIZE, _NEARLY_THE_LARGEST = 0.98, 0.9
_LEAST_RATIO, _CLEAR_RATIO = 1.05, 1.25  # Between the two inputs. Padding and offsets blur a smaller difference.
_LEAST_MATCHED = 0.8  # The share of a pass's bytes whose lines must have run in the other pass too.
_HOLES = 0.1  # What the allocator cannot use between blocks, as a share of those that grow.
_STEPS_TRIED = 512


class _Growth(NamedTuple):
    """One pass, with the positions at which each of its blocks is allocated and freed."""

    sizes: Integers
    powers: NDArray[np.float64]
    ends: Indexes
    owner: Owner

    def peak(self, scale: float, holes: float) -> float:
        sizes = self.sizes * scale**self.powers * (1 + holes * (self.powers > 0))
        return np.cumsum(sizes - np.bincount(self.ends, sizes, len(sizes) + 1)[:-1]).max()


def _is_steady(sizes: Integers) -> bool:
    """Whether the inputs reached their largest early on, and keep coming back to it."""
    if len(np.unique(sizes)) < _FEWEST_SIZES:
        return True
    largest = sizes.max()
    comes_back = (sizes == largest).sum() >= _CAPPED_AFTER or np.median(sizes) >= _NEARLY_THE_LARGEST * largest
    return comes_back and sizes[: len(sizes) // 2].max() >= _SAME_SIZE * largest


def _room_wanted(sizes: Integers) -> float:
    """The largest input may grow again as it did in the last quarter of the calls."""
    return min(max(sizes.max() / sizes[: len(sizes) * 3 // 4].max(), _LEAST_ROOM), _MOST_ROOM)


def _following(times: Times, starts: Times) -> Times:
    return np.append(times, NEVER)[np.searchsorted(times, starts, "right")]


def _pass_ends(trace: Trace, inputs: InputSizes) -> Times:
    """A pass lasts until its model's next call, or until the step ends. It is NEVER for one that may still run."""
    calls, starts = trace.notes.calls.rows, inputs.calls["time"]
    next_calls = _following(calls["time"][calls["module"] == inputs.calls["module"][0]], starts)
    return np.minimum(next_calls, _following(trace.notes.steps.rows["time"], starts))


def _passes_to_compare(trace: Trace, inputs: InputSizes, whole: Indexes) -> tuple[int, int] | None:
    """A recent large pass and the latest one of a clearly different size.

    The job's first step has no optimizer state yet, and where it accumulates, a step's first pass has no gradients.
    """
    steps = np.searchsorted(trace.notes.steps.rows["time"], inputs.calls["time"])
    has_state, has_gradients = steps > 0, np.diff(steps, prepend=-1) == 0
    recent = whole[-_RECENT_CALLS:]
    main = int(recent[np.lexsort((inputs.sizes[recent], has_gradients[recent], has_state[recent]))[-1]])
    apart = np.minimum(np.abs(np.log(inputs.sizes[whole] / inputs.sizes[main])), math.log(_CLEAR_RATIO))
    return (main, int(whole[apart == apart.max()][-1])) if apart.max() >= math.log(_LEAST_RATIO) else None


def _powers(blocks: Blocks, others: Blocks, ratio: float) -> NDArray[np.float64] | None:
    """Each block is compared with its like among `others`. If its line made fewer or more there, their sums are."""
    owners, index = np.unique(np.append(blocks["owner"], others["owner"]), return_inverse=True)
    own, other = index[: len(blocks)], index[len(blocks) :]
    sums = np.bincount(own, blocks["requested"], len(owners)), np.bincount(other, others["requested"], len(owners))
    if sums[0][sums[1] > 0].sum() < _LEAST_MATCHED * sums[0].sum():
        return None
    grown = np.divide(*sums, out=np.full(len(owners), ratio), where=sums[1] > 0)[own]
    is_alike = np.bincount(own, minlength=len(owners)) == np.bincount(other, minlength=len(owners))
    mine, theirs = (np.argsort(each, kind="stable")[is_alike[np.sort(each)]] for each in (own, other))
    grown[mine] = blocks["requested"][mine] / others["requested"][theirs].clip(1)
    return (np.log(grown.clip(1e-9)) / math.log(ratio)).clip(0, _HIGHEST_POWER)


def _calling_line(owner: Owner) -> Owner:
    own = [line for line in call_site(owner) or () if line.author is Author.USER]
    return Owner(site=own[-1], inner=own[-1], stack=tuple(own)) if own else Owner()


def _growth(trace: Trace, device: int, spans: list[tuple[int, int]], ratio: float) -> _Growth | None:
    """`spans` are two passes, and `ratio` is the first's input against the second's."""
    blocks, others = (blocks_between(trace, device, start, end - 1, to_their_ends=False) for start, end in spans)
    (start, _), (other_start, _) = spans
    blocks = select(blocks, blocks["free_requested_at"] > start)
    new = select(blocks, blocks["allocated_at"] >= start)
    if not len(new) or (powers := _powers(new, select(others, others["allocated_at"] >= other_start), ratio)) is None:
        return None
    ends = np.searchsorted(blocks["allocated_at"], blocks["free_requested_at"])
    caller = _calling_line(owners_of(trace)[int(new["owner"][0])])
    return _Growth(blocks["size"], np.append(np.zeros(len(blocks) - len(new)), powers), ends, caller)


def _rounded(size: int) -> int:
    """Down, to three figures."""
    unit = 10 ** max(len(str(size)) - 3, 0)
    return size // unit * unit


def _warning(trace: Trace, device: int, inputs: InputSizes, capacity: int) -> Finding | None:
    starts, ends = inputs.calls["time"], _pass_ends(trace, inputs)
    refusals = np.array(sorted(oom.time for oom in trace.notes.ooms if oom.device == device), np.int64)
    has_fitted = _following(refusals, starts - 1) >= ends
    whole = np.flatnonzero(has_fitted & (ends < NEVER))[1:]  # The first call also makes the workspaces.
    if len(whole) < 2 or _is_steady(sizes := inputs.sizes[has_fitted]):
        return None
    if not (pair := _passes_to_compare(trace, inputs, whole)):
        return None
    spans, (size, other) = [(int(starts[n]), int(ends[n])) for n in pair], inputs.sizes[list(pair)].tolist()
    growth = _growth(trace, device, spans, size / other)
    largest, holes = int(sizes.max()), 0 if settings.recorded(trace, NEVER).expandable else _HOLES
    wanted = largest * _room_wanted(sizes)
    if not growth or growth.peak(wanted / size, holes) <= max(capacity, growth.peak(largest / size, holes)):
        return None
    tried = np.linspace(largest, wanted, _STEPS_TRIED)
    too_large = bisect_left(range(_STEPS_TRIED), True, key=lambda n: growth.peak(tried[n] / size, holes) > capacity)
    most = max(_rounded(int(tried[max(too_large - 1, 0)])), largest)
    at, peak = int((inputs.sizes * has_fitted).argmax()), int(growth.peak(largest / size, 0))
    word = "longest" if inputs.unit == TOKENS else "largest"
    message = f"Inputs over about {most:,} {inputs.unit} will not fit; the {word} so far had {largest:,}."
    notes = [
        f"That one, {inputs.tensor(trace.notes, at).form}, needs about {format_size(peak)} of {format_size(capacity)}.",
        "Cut or skip larger inputs, or put fewer of them in a batch.",
    ]
    details = Details(limit=capacity, largest_input=largest, input_limit=most, unit=inputs.unit)
    finding = Finding("near_limit", message, [trace.rank], int(starts[at]), None, peak, growth.owner, device, details)
    finding.notes, finding.is_over = notes, trace.finished
    return finding


def _current_calls(trace: Trace, since: int) -> Samples[Call]:
    """Those of the models that have run lately. An earlier cell may have run them with another batch."""
    calls, cells = trace.notes.calls.rows, (span.start for span in trace.notes.ranges.values() if span.kind == "cell")
    start = max([since, *(start for start in cells if start <= calls["time"][-1])])
    calls = calls[np.searchsorted(calls["time"], start) :]
    return select(calls, np.isin(calls["module"], calls["module"][-_RECENT_CALLS:]))


def near_limit(trace: Trace, device: int, since: int = 0) -> list[Finding]:
    """The warning for the model and mode that have the least room, if any has too little."""
    if not len(trace.notes.calls) or "measured" in trace.notes.info or not (limit := limits.of_run(trace, device)):
        return []
    if trace.totals(device).peak_allocated * _MOST_ROOM**_HIGHEST_POWER * (1 + _HOLES) < limit.bytes:
        return []
    calls = _current_calls(trace, since)
    kinds = itertools.product(*(np.unique(calls[field]).tolist() for field in ("module", "grad", "training")))
    varying = filter(None, (input_sizes(trace.notes, calls_like(calls, *kind)) for kind in kinds))
    found = filter(None, (_warning(trace, device, inputs, limit.bytes) for inputs in varying))
    return sorted(found, key=lambda each: each.details["input_limit"] / each.details["largest_input"])[:1]
