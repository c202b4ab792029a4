"""Warns that a somewhat larger input will not fit, in a job whose inputs vary in size."""

from __future__ import annotations

import itertools
import math

import numpy as np

from gpuviz.analysis.attribution.input_sizes import TOKENS, InputSizes, calls_like, input_sizes
from gpuviz.analysis.attribution.owners import Author, Owner, owners_of
from gpuviz.analysis.finding import Details, Finding
from gpuviz.analysis.prediction.allocator import limits
from gpuviz.analysis.prediction.allocator.limits import Limit
from gpuviz.core import NEVER, select
from gpuviz.core.array_types import Indexes, Integers, Times
from gpuviz.session.tables.series import Samples
from gpuviz.session.tables.step_rows import Call
from gpuviz.session.trace import Trace
from gpuviz.units import format_sizes

from .growing_pass import HIGHEST_POWER, GrowingPass, growing_pass

# A job is safe if an input this many times its largest would fit. The higher factor is for fast-growing inputs.
_LEAST_HEADROOM, _MOST_HEADROOM = 1.2, 1.5
_RECENT_CALLS = 64
_FEWEST_SIZES = 3
_CAPPED_AFTER = 3  # If the largest size has come this often, the inputs are being truncated.
_SAME_SIZE, _NEARLY_THE_LARGEST = 0.98, 0.9
_LEAST_RATIO, _CLEAR_RATIO = 1.05, 1.25  # Between the two inputs. Padding and offsets blur a smaller difference.
_FINEST = 1.02  # Each size that is tried is this many times the one before.
_LUCK = 1.1  # How far beyond the first size that fails a larger one may still fit.
_LEAST_RISE = 1.02  # If the peak rises less than this over the whole range, it does not follow the input.
_LEAST_USABLE = 0.7  # A share of the limit. Below it, fragmentation is assumed not to matter.


def _is_steady(sizes: Integers) -> bool:
    """Whether the inputs reached their largest early on, and keep coming back to it."""
    if len(np.unique(sizes)) < _FEWEST_SIZES:
        return True
    largest = sizes.max()
    comes_back = (sizes == largest).sum() >= _CAPPED_AFTER or np.median(sizes) >= _NEARLY_THE_LARGEST * largest
    return comes_back and sizes[: len(sizes) // 2].max() >= _SAME_SIZE * largest


def _headroom_wanted(sizes: Integers) -> float:
    """The headroom that the job needs, if its largest input grows again as it did in the last quarter of the calls."""
    return min(max(sizes.max() / sizes[: len(sizes) * 3 // 4].max(), _LEAST_HEADROOM), _MOST_HEADROOM)


def _following(times: Times, starts: Times) -> Times:
    return np.append(times, NEVER)[np.searchsorted(times, starts, "right")]


def _pass_ends(trace: Trace, inputs: InputSizes) -> Times:
    """When each pass ends: at its model's next call, or at the step's end.

    NEVER for a pass that may still be running.
    """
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


def _calling_line(owner: Owner) -> Owner:
    own = [line for line in owner.call_site or () if line.author is Author.USER]
    return Owner(site=own[-1], inner=own[-1], stack=tuple(own)) if own else Owner()


def _rounded(size: int) -> int:
    """Round down to three significant figures."""
    unit = 10 ** max(len(str(size)) - 3, 0)
    return size // unit * unit


def _most_that_fits(growing: GrowingPass, size: int, largest: int, headroom: float, limit: Limit) -> int | None:
    """The largest input that fits, or None if there is enough headroom.

    `size` is the recorded pass's input, and `largest` is known to have fitted.
    """
    now, later = (growing.replayed(largest * each / size, None).peak_allocated for each in (1, headroom))
    if later < _LEAST_USABLE * limit.bytes or later < _LEAST_RISE * now:
        return None
    # Near the limit, fragmentation makes some sizes fail and larger ones fit, so count those that fit.
    tried = largest * _FINEST ** np.arange(1, math.log(headroom * _LUCK, _FINEST))
    # The pass's initial free blocks will have changed by then, so every second size is replayed without them.
    passes = itertools.cycle([growing, growing.without_holes()])
    fitting = sum(not next(passes).replayed(each / size, limit).ooms for each in tried.tolist())
    most = largest * _FINEST ** (fitting + 0.5)
    return max(_rounded(int(most)), largest) if most < largest * headroom else None


def _warning(trace: Trace, device: int, inputs: InputSizes, limit: Limit) -> Finding | None:
    starts, ends = inputs.calls["time"], _pass_ends(trace, inputs)
    oom_times = np.array(sorted(oom.time for oom in trace.notes.ooms if oom.device == device), np.int64)
    has_fitted = _following(oom_times, starts - 1) >= ends
    whole = np.flatnonzero(has_fitted & (ends < NEVER))[1:]  # The first call also makes the workspaces.
    if len(whole) < 2 or _is_steady(sizes := inputs.sizes[has_fitted]):
        return None
    if not (pair := _passes_to_compare(trace, inputs, whole)):
        return None
    spans, (size, other) = [(int(starts[n]), int(ends[n])) for n in pair], inputs.sizes[list(pair)].tolist()
    if not (growing := growing_pass(trace, device, spans, size / other)):
        return None
    largest, at = int(sizes.max()), int((inputs.sizes * has_fitted).argmax())
    if not (most := _most_that_fits(growing, size, largest, _headroom_wanted(sizes), limit)):
        return None
    peak = growing.replayed(largest / size, None).peak_allocated
    needs, capacity = format_sizes(peak, limit.bytes)
    word = "longest" if inputs.unit == TOKENS else "largest"
    message = f"Inputs over about {most:,} {inputs.unit} will not fit; the {word} so far had {largest:,}."
    notes = [
        f"That input, {inputs.tensor(trace.notes, at).form}, needs about {needs} of {capacity}.",
        "Cut or skip larger inputs, or put fewer of them in a batch.",
    ]
    owner = _calling_line(owners_of(trace)[growing.first_owner])
    details = Details(limit=limit.bytes, largest_input=largest, input_limit=most, unit=inputs.unit)
    finding = Finding("near_limit", message, [trace.rank], int(starts[at]), None, peak, owner, device, details)
    finding.notes, finding.is_over = notes, trace.finished
    return finding


def _current_calls(trace: Trace, since: int) -> Samples[Call]:
    """The calls of the models that have run recently. An earlier cell may have run them with another batch."""
    calls, cells = trace.notes.calls.rows, (span.start for span in trace.notes.ranges.values() if span.kind == "cell")
    start = max([since, *(start for start in cells if start <= calls["time"][-1])])
    calls = calls[np.searchsorted(calls["time"], start) :]
    return select(calls, np.isin(calls["module"], calls["module"][-_RECENT_CALLS:]))


def near_limit(trace: Trace, device: int, since: int = 0) -> list[Finding]:
    """The warning for the model and mode with the least headroom, if any has too little."""
    if not len(trace.notes.calls) or "measured" in trace.notes.info or not (limit := limits.of_run(trace, device)):
        return []
    if trace.totals(device).peak_allocated * _MOST_HEADROOM**HIGHEST_POWER < _LEAST_USABLE * limit.bytes:
        return []
    calls = _current_calls(trace, since)
    kinds = itertools.product(*(np.unique(calls[field]).tolist() for field in ("module", "grad", "training")))
    varying = filter(None, (input_sizes(trace.notes, calls_like(calls, *kind)) for kind in kinds))
    found = filter(None, (_warning(trace, device, inputs, limit) for inputs in varying))
    return sorted(found, key=lambda each: each.details["input_limit"] / each.details["largest_input"])[:1]
