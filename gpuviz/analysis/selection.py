"""Turns the `rank`, `device`, `start` and `end` arguments of the public API into traces, devices and times."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gpuviz.core import NEVER, PINNED
from gpuviz.errors import GpuvizError
from gpuviz.session.file.mirror import device_name
from gpuviz.session.run import Run
from gpuviz.session.trace import Trace


def device_filter(device: Any) -> Callable[[int], bool]:
    """A test for device numbers. `device` is a name, an index, a torch.device, "cuda" for every GPU, or None."""
    wanted = f"cuda:{device}" if isinstance(device, int) else str(device)
    kind, _, index = wanted.partition(":")
    if device is not None and not (wanted in ("cpu", "cuda", "pinned") or (kind == "cuda" and index.isdecimal())):
        raise GpuvizError(f"{device!r} is not a device; use for example 'cuda:0', 'cpu' or 'pinned'")
    return lambda number: device is None or wanted in (device_name(number), device_name(number).partition(":")[0])


def select_devices(run: Run, rank: int | None = None, device: Any = None) -> list[tuple[Trace, int]]:
    if device == "pinned":
        return [(trace, PINNED) for trace in run.select(rank) if trace.has(PINNED)]
    wanted = device_filter(device)
    return [(trace, number) for trace in run.select(rank) for number in trace.devices if wanted(number)]


def highest_device(run: Run, rank: int | None = None, device: Any = None) -> tuple[Trace, int]:
    """The selected GPU with the highest peak. The CPU is chosen only if there is no GPU."""
    selected = [(trace, number) for trace, number in select_devices(run, rank, device) if number != PINNED]
    if not selected:
        raise GpuvizError(f"{run.path}: no memory was recorded there")
    heights = {(trace, number): (number >= 0, trace.totals(number).peak_allocated) for trace, number in selected}
    return max(heights, key=heights.__getitem__)


def main_device(trace: Trace) -> int | None:
    """The device that represents a rank: its GPU with the highest peak, or else its CPU."""
    if len(trace.devices) < 2:
        return next(iter(trace.devices), None)
    return max(trace.devices, key=lambda device: (device >= 0, trace.totals(device).peak_allocated))


def time_argument(name: str, time: Any, default: int) -> int:
    if time is None:
        return default
    if not isinstance(time, int | np.integer) or isinstance(time, bool):
        raise GpuvizError(f"{name} must be an integer of Unix nanoseconds, not {time!r}")
    return min(max(int(time), 0), NEVER - 1)


def span_arguments(start: int | None, end: int | None) -> tuple[int, int]:
    first, last = time_argument("start", start, 0), time_argument("end", end, NEVER - 1)
    if first > last:
        raise GpuvizError(f"start ({start}) is after end ({end})")
    return first, last


def on_own_clock(time: int, ahead: int) -> int:
    """Convert a time on the run's clock to the clock of a rank that is `ahead` of it. 0 stays 0, meaning the start."""
    return min(max(time + ahead, 0), NEVER - 1) if time else 0
