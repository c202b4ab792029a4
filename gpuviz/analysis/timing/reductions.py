"""Hints that DDP or FSDP reduces the gradients in every micro-batch, where once for each step would do."""

from __future__ import annotations

from collections import Counter
from enum import Enum

import numpy as np

from gpuviz.analysis import frameworks
from gpuviz.analysis.attribution.owners import Author, Owner, owners_of
from gpuviz.analysis.intervals import Intervals, overlap
from gpuviz.analysis.selection import main_device
from gpuviz.core import select
from gpuviz.core.array_types import Mask
from gpuviz.session.file.collectives import Calls, Flag, has
from gpuviz.session.tables.model_rows import ParameterFacts
from gpuviz.session.tables.series import UNKNOWN
from gpuviz.session.trace import Trace
from gpuviz.units import format_duration, format_size

from .hints import MOST, Hint
from .steps import Steps
from .typical_step import lengths

# These are the shares of the step that the extra calls must take. The cure costs memory under FSDP, and none under DDP.
_WORTH_IT_UNDER_DDP, _WORTH_IT_UNDER_FSDP = 0.03, 0.1
_MAY_BE_HIDDEN = 3  # They must take this many times as much if it is unknown how much of them compute hides.
_SAME_SIZE = 0.02  # Buckets are padded, and DDP may reduce a map of the used parameters too.
_USABLE = 0.9  # The share of a GPU that can be filled without risking an OOM.


class _Wrapper(Enum):
    DDP = "DDP"
    FSDP = "FSDP"
    FSDP2 = "FSDP2"


def _wrapper_of(owner: Owner) -> _Wrapper | None:
    if owner.phase != "backward":
        return None
    if frameworks.FSDP.is_among(owner.stack):
        return _Wrapper.FSDP2 if frameworks.FSDP2.is_among(owner.stack) else _Wrapper.FSDP
    return _Wrapper.DDP if frameworks.DDP_FORWARD.is_among(owner.stack) else None


def _are_named(trace: Trace, calls: Calls, *prefixes: str) -> Mask:
    labels = np.unique(calls["operation"]).tolist()
    return np.isin(calls["operation"], [n for n in labels if (trace.notes.label(n) or "").startswith(prefixes)])


def _gradient_reductions(trace: Trace, calls: Calls) -> tuple[_Wrapper, Calls] | None:
    calls = select(calls, _are_named(trace, calls, "all_reduce", "reduce_scatter") & (calls["ended_at"] > 0))
    for wrapper in _Wrapper:
        own = select(calls, owners_of(trace).mask(calls["owner"], lambda owner: _wrapper_of(owner) is wrapper))  # noqa: B023
        if wrapper is _Wrapper.DDP:  # Its buckets never block, as the calls of SyncBatchNorm do.
            own = select(own, has(own, Flag.ASYNC) & _are_named(trace, own, "all_reduce"))
        if len(own):
            return wrapper, own
    return None


def _gradient_sizes(trace: Trace) -> list[int]:
    """For each model, the bytes of its gradients before they are sharded."""
    facts, by_model = trace.notes.module_facts, dict[int, dict[int, int]]()
    for module in facts.values():
        root = module
        for _ in facts:  # A damaged file must not cause an endless loop.
            if root.parent not in facts:
                break
            root = facts[root.parent]
        weights = (ParameterFacts(*row[: len(ParameterFacts._fields)]) for row in module.parameters)
        by_model.setdefault(root.number, {}).update({w.address: w.bytes * w.shards for w in weights if w.trains})
    return [size for sizes in by_model.values() if (size := sum(sizes.values()))]


def _is_a_models_gradients(trace: Trace, size: float) -> bool:
    """Tensor parallelism reduces in backward passes too, but activations. A DDP hook may halve the gradients' size."""
    wanted = (whole / part for whole in _gradient_sizes(trace) for part in (1, 2))
    return any(abs(size - each) <= _SAME_SIZE * each for each in wanted)


def _fits(trace: Trace, more: int) -> bool:
    if (device := main_device(trace)) is None or device < 0:
        return True
    sample = trace.notes.driver[device].at(trace.end) if device in trace.notes.driver else None
    capacity = (sample and sample.limit) or trace.notes.properties(device).get("total_memory") or 0
    return trace.totals(device).peak_reserved + more <= _USABLE * capacity


def _caller(trace: Trace, calls: Calls) -> Owner | None:
    """The line that calls the model."""
    stacks = (owners_of(trace)[number].call_site for number in np.unique(calls["owner"]).tolist())
    stack = next(filter(None, stacks), ())
    site = next((line for line in reversed(stack) if line.author is Author.USER), None)
    return Owner(stack, site, site) if site else None


def _lines(wrapper: _Wrapper, passes: int) -> list[str]:
    last = f"is_last = (i + 1) % {passes} == 0  # i counts the micro-batches, from 0"
    if wrapper is _Wrapper.FSDP2:
        return ["Put these lines before each forward pass:", f"  {last}", "  model.set_requires_gradient_sync(is_last)"]
    return [
        "Put both the forward pass and backward() in this block, with `import contextlib`:",
        f"  {last}",
        "  with contextlib.nullcontext() if is_last else model.no_sync():",
    ]


def repeated_reductions(trace: Trace, steps: Steps) -> Hint | None:
    notes = trace.notes
    steps = steps[steps["host_started_at"] >= max(notes.thinned_until("calls"), trace.calls_trimmed_until)]
    if not len(steps) or not trace.collectives.count or not len(notes.steps):
        return None
    if (passes := int(np.median(notes.steps.between(int(steps["host_ended_at"][0]), trace.end)["passes"]))) < 2:
        return None
    calls = trace.collectives.between(int(steps["host_started_at"][0]), int(steps["host_ended_at"][-1]))
    step = np.searchsorted(steps["host_ended_at"], calls["issued_at"]).clip(max=len(steps) - 1)
    issued = calls["issued_at"]
    calls = select(calls, (issued > steps["host_started_at"][step]) & (issued <= steps["host_ended_at"][step]))
    if not (found := _gradient_reductions(trace, calls)):
        return None
    wrapper, calls = found
    # The reductions that follow one call of the model are one micro-batch's.
    step = np.searchsorted(steps["host_ended_at"], calls["issued_at"])
    micro_batch = np.searchsorted(notes.calls.rows["time"], calls["issued_at"])
    _, firsts, index = np.unique(micro_batch, return_index=True, return_inverse=True)
    times, count = Counter(np.bincount(step[firsts], minlength=len(steps)).tolist()).most_common(1)[0]
    size = float(np.median(np.bincount(index, calls["bytes"])))
    if times < 2 or count <= MOST * len(steps):
        return None
    if wrapper is _Wrapper.DDP and not _is_a_models_gradients(trace, size):
        return None
    # Without the reductions, FSDP keeps whole gradients. A job that has no memory for them is right as it is.
    whole = max([int(size), *_gradient_sizes(trace)])
    if wrapper is not _Wrapper.DDP and not _fits(trace, whole):
        return None

    spent = overlap(Intervals(steps["started_at"], steps["ended_at"]), calls["started_at"], calls["ended_at"])
    is_known = UNKNOWN not in steps["exposed"]
    if is_known:
        spent = spent * (steps["exposed"] / steps["communication"].clip(1))
    needless, length = spent.mean() * (times - 1) / times, lengths(steps).mean()
    worth_it = _WORTH_IT_UNDER_DDP if wrapper is _Wrapper.DDP else _WORTH_IT_UNDER_FSDP
    if needless < worth_it * (1 if is_known else _MAY_BE_HIDDEN) * length:
        return None
    cure = "set_requires_gradient_sync(False)" if wrapper is _Wrapper.FSDP2 else "no_sync()"
    message = (
        f"{wrapper.value} reduces the same gradients {times} times for each optimizer step, and once would do. "
        f"The extra reductions take {'about' if is_known else 'up to'} {needless / length:.0%} of a "
        f"{format_duration(length)} step. Use {cure} for every micro-batch but the last."
    )
    said = _lines(wrapper, passes)
    if wrapper is _Wrapper.DDP:
        said.append("DDP decides during the forward pass, so no_sync() around backward() alone does nothing.")
    else:
        said.append(f"Each rank then keeps unsharded gradients between micro-batches: up to {format_size(whole)} more.")
    return Hint("reductions", message, _caller(trace, calls), said)
