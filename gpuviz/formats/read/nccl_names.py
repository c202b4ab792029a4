"""Translates other tools' names for collective operations and dtypes into gpuviz's."""

from __future__ import annotations

import re

PEERS = re.compile(r" (\d{1,5})(?:->|<-)(\d{1,5})$")  # In `send 0->1`: this rank's place in the group, and its peer's.
_OPERATIONS = {
    "barrier": "barrier", "allreduce": "all_reduce", "allgather": "all_gather", "alltoall": "all_to_all",
    "reducescatter": "reduce_scatter", "broadcast": "broadcast", "gather": "gather", "scatter": "scatter",
    "reduce": "reduce", "sendrecv": "send_recv", "send": "send", "recv": "recv",
}  # fmt: skip
_DTYPES = {
    "Float": ("float32", 4), "Double": ("float64", 8), "Half": ("float16", 2), "BFloat16": ("bfloat16", 2),
    "Long": ("int64", 8), "Int": ("int32", 4), "Short": ("int16", 2), "Char": ("int8", 1), "Byte": ("uint8", 1),
    "Bool": ("bool", 1), "ComplexFloat": ("complex64", 8), "ComplexDouble": ("complex128", 16),
}  # fmt: skip
_CPP_TYPES = {
    "float": "Float",
    "double": "Double",
    "c10::Half": "Half",
    "c10::BFloat16": "BFloat16",
    "long int": "Long",
}


def operation(name: str) -> str:
    squeezed = name.lower().replace("_", "")
    return next((ours for theirs, ours in _OPERATIONS.items() if theirs in squeezed), name)


def dtype(name: str | None) -> tuple[str | None, int]:
    """A dtype's name and its size in bytes. An unlisted dtype is either an 8-bit one, or gets the size 0."""
    if not name:
        return None, 0
    return _DTYPES.get(
        _CPP_TYPES.get(name, name.capitalize() if name.islower() else name), (name.lower(), int("8" in name))
    )
