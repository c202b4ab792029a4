"""Reads from a model's recorded inputs how many samples a run's batches really held."""

from __future__ import annotations

from collections.abc import Mapping

from gpuviz.session.trace import Trace

# By the module's path, the tensor's place among its inputs, and the dimension: the longest that it was.
Extents = dict[tuple[object, int, int], int]


def input_extents(trace: Trace, start: int, end: int) -> Extents:
    calls, found = trace.notes.calls.rows, Extents()
    calls = calls[(calls["time"] >= start) & (calls["time"] <= end)]
    for module, number in set(calls[["module", "inputs"]].tolist()):
        if (inputs := trace.notes.inputs.get(number)) and (row := trace.notes.modules.get(module)):
            for place, (_, shape) in enumerate(inputs.tensors):
                for dimension, length in enumerate(shape):
                    key = row.name, place, dimension
                    found[key] = max(found.get(key, 0), length)
    return found


def batch_held(extents: Extents, earlier: Mapping[int, Extents]) -> int | None:
    """The length of the dimension that followed the batch in the `earlier` runs. None if no dimension did."""
    following = [key for key in extents if all(each.get(key) == batch for batch, each in earlier.items())]
    return max(extents[key] for key in following) if following and len(earlier) > 1 else None
