"""The one table of what gpuviz does to a process that it records. GPUVIZ_OFF=NAME,NAME leaves rows out.

Code that makes a change asks `is_off` first, and then calls `applied` and `undone`, which GPUVIZ_DEBUG=1 shows.
docs/process.md and `gpuviz doctor` print the table.
"""

from __future__ import annotations

import functools
import os
from typing import NamedTuple

from gpuviz.diagnostics import log
from gpuviz.terminal import say

VARIABLE = "GPUVIZ_OFF"


class ProcessChange(NamedTuple):
    name: str
    what: str
    lost: str  # What a recording lacks without it.
    remains: str | None = None  # What is left of it once recording stops. None means that it is undone.


CHANGES = (
    # Memory.
    ProcessChange(
        "allocator_tracker",
        "Adds a callback to the GPU's caching allocator.",
        "Single GPU allocations. Only totals are sampled.",
        "The callback stays and returns at once, since torch cannot remove one.",
    ),
    ProcessChange(
        "memory_history",
        "Turns on PyTorch's memory history, in history mode only.",
        "Single GPU allocations in that mode. Only totals are sampled.",
    ),
    ProcessChange("cpu_allocator", "Wraps the CPU allocator, if CPU tensors are recorded.", "CPU tensors."),
    ProcessChange("pinned_allocator", "Wraps the allocator of pinned memory.", "Pinned blocks. Their totals remain."),
    ProcessChange(
        "operator_callbacks",
        "Adds RecordFunction callbacks to each thread that allocates.",
        "Operators, shapes and the optimizer's steps.",
    ),
    ProcessChange(
        "import_tables",
        "Redirects a few tensor and CUDA functions in the import tables of torch's libraries.",
        "Checks on shapes, bare CPU storages, and the time that collectives leave exposed.",
    ),
    ProcessChange("cuda_events", "Records CUDA events at each change of phase.", "The GPU's time for each step."),
    ProcessChange(
        "code_dealloc",
        "Watches for the death of Python code objects.",
        "Python stacks.",
        "The watcher stays and returns at once.",
    ),
    # Collectives.
    ProcessChange(
        "collective_kernels",
        "Adds a kernel to each `c10d::` operator, once there is a process group.",
        "All collectives, and so hangs and stragglers.",
        "The kernels stay and only forward, since removing one is unsafe while other threads run.",
    ),
    ProcessChange(
        "terminate_handler",
        "Sets a `std::terminate` handler that writes what is queued, and then calls the earlier handler.",
        "The last moments of a rank that gloo or NCCL aborts.",
    ),
    # Python.
    ProcessChange(
        "heartbeat",
        "Runs a native thread that writes to the recording while Python is stuck.",
        "What happens while another thread holds the GIL.",
    ),
)
_NAMES = [change.name for change in CHANGES]


def _asked(value: str) -> list[str]:
    return value.lower().replace(",", " ").split()


def turned_off() -> list[str]:
    """The rows that GPUVIZ_OFF names now, in the table's order."""
    asked = _asked(os.environ.get(VARIABLE, ""))
    return [name for name in _NAMES if name in asked]


def complaint() -> str | None:
    """What is wrong with GPUVIZ_OFF, if anything."""
    unknown = [name for name in _asked(os.environ.get(VARIABLE, "")) if name not in _NAMES]
    if not unknown:
        return None
    return f"{VARIABLE} has no {' or '.join(map(repr, unknown))} to turn off. Its names are {', '.join(_NAMES)}."


@functools.cache
def _say_once(text: str) -> None:
    say(text)


@functools.cache
def _log_left_out(name: str) -> None:
    log.debug("left out %s, as %s asks", name, VARIABLE)


def _checked(name: str) -> str:
    if name not in _NAMES:
        raise KeyError(f"{name} is not in the table of changes")
    return name


def is_off(name: str) -> bool:
    if text := complaint():
        _say_once(text)
    if _checked(name) not in turned_off():
        return False
    _log_left_out(name)
    return True


def why_missing(name: str) -> str:
    """The cause to give for whatever depends on a row that is off."""
    return f"{VARIABLE} leaves out {_checked(name)}"


def applied(name: str) -> None:
    log.debug("applied %s", _checked(name))


def undone(name: str) -> None:
    log.debug("undid %s", _checked(name))
