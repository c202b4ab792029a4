"""Reads from a model's recorded inputs how many samples a run's batches really held."""

from __future__ import annotations

from collections.abc import Mapping

from gpuviz.analysis.prediction.recorded.workload import Workload

# The greatest length seen, by module path, input index and dimension.
Extents = dict[tuple[object, int, int], int]


def input_extents(workload: Workload) -> Extents:
    found = Extents()
    for module, inputs in set(workload.calls[["module", "inputs"]].tolist()):
        for place, tensor in enumerate(workload.inputs.get(inputs, [])):
            for dimension, length in enumerate(tensor.shape or ()):
                key = (row := workload.trace.notes.modules.get(module)) and row.name, place, dimension
                found[key] = max(found.get(key, 0), length)
    return found


def batch_held(extents: Extents, earlier: Mapping[int, Extents]) -> int | None:
    """The length of the dimension that followed the batch in the `earlier` runs. None if no dimension did."""
    following = [key for key in extents if all(each.get(key) == batch for batch, each in earlier.items())]
    return max(extents[key] for key in following) if following and len(earlier) > 1 else None
