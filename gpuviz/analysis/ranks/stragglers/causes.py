"""Says why a straggler was late: garbage collection, allocator retries, or its own code."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuviz.analysis.intervals import covered_by, merged
from gpuviz.analysis.ranks.calls.clocks import offsets
from gpuviz.analysis.ranks.calls.matching import MatchedCalls
from gpuviz.units import counted, format_duration

from .charges import LateRank

OWN_CODE = "The delay arose in the job's own code before that call."  # Said where the part of the step is unknown.


class Cause(NamedTuple):
    name: str
    amount: int = 0  # The nanoseconds in the garbage collector, or the number of retries.


def why_late(matched: MatchedCalls, late: LateRank) -> Cause:
    notes, ahead = matched.members[late.rank].trace.notes, offsets(matched.run)[late.rank]
    since, ends = late.delays["since"], late.delays["end"]
    if len(notes.pauses):
        pauses = merged(notes.pauses.rows["start"] - ahead, notes.pauses.rows["time"] - ahead)
        paused = int(np.minimum(covered_by(ends, *pauses) - covered_by(since, *pauses), late.charges).sum())
        if paused * 2 >= late.cost:
            return Cause("gc", paused)
    retries = notes.retries.rows
    count = int(retries["retries"][retries["time"] - ahead >= since[0]].sum())
    return Cause("allocator_retries", count) if count * 2 >= late.times else Cause("own_code")


def advice(causes: list[Cause]) -> str:
    """A sentence for ranks that all have the same kind of cause."""
    amount = sum(cause.amount for cause in causes)
    if causes[0].name == "gc":
        share = f"{format_duration(amount)} of the delay" if len(causes) == 1 else "Most of the delay"
        fix = "call gc.freeze() after set-up, or gc.disable() and collect on all ranks at once"
        return f"{share} was Python's garbage collector: {fix}."
    if causes[0].name == "allocator_retries":
        whose = "The late rank's allocator" if len(causes) == 1 else "The late ranks' allocators"
        return f"{whose} emptied the cache and retried {counted(amount, 'time')}: GPU memory is nearly full."
    return OWN_CODE
