"""Totals alone, polled from Python: all that there is under an allocator that takes no tracker."""

from __future__ import annotations

import contextlib
import os
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from ..core import EVENT
from ..formats import totals
from . import clock
from .pipeline import Pipeline

if TYPE_CHECKING:
    from .samples import Sampler


def why_no_events(torch: ModuleType) -> str | None:
    if (backend := torch.cuda.get_allocator_backend()) != "native":
        return f"the {backend} allocator takes no tracker"
    off = next((name for name in ("CUDA", "HIP") if os.environ.get(f"PYTORCH_NO_{name}_MEMORY_CACHING") == "1"), None)
    return off and f"PYTORCH_NO_{off}_MEMORY_CACHING turns PyTorch's allocator off"


def statistics(torch: ModuleType, device: int) -> dict[str, Any]:
    """Empty under an allocator that keeps none."""
    with contextlib.suppress(RuntimeError):
        return torch._C._cuda_memoryStats(device)
    return {}


def devices_in_use(torch: ModuleType) -> list[int]:
    return [device for device in range(torch._C._cuda_getDeviceCount()) if torch._C._cuda_hasPrimaryContext(device)]


class PythonCounters:
    """What the sampler otherwise asks of the native tracker."""

    def __init__(self, torch: ModuleType) -> None:
        self._torch = torch

    def watch_pinned(self) -> bool:
        return False

    def settings(self) -> str:
        names = (f"PYTORCH_{name}ALLOC_CONF" for name in ("CUDA_", "HIP_", ""))
        current = getattr(self._torch._C, "_accelerator_getAllocatorSettings", None)
        return current() if current else next((os.environ[name] for name in names if name in os.environ), "")

    def reserved_and_retries(self, device: int) -> tuple[int, int]:
        found = statistics(self._torch, device)
        return (found["reserved_bytes"]["all"]["current"], found["num_alloc_retries"]) if found else (0, 0)

    def memory_fraction(self, device: int) -> float:
        with contextlib.suppress(RuntimeError):
            if self._torch.cuda.get_allocator_backend() == "native":  # the others ask the driver, on the device
                return self._torch._C._cuda_getMemoryFraction(device)
        return 1


class Counters:
    def __init__(self, torch: ModuleType, sampler: Sampler) -> None:
        self._torch, self._sampler = torch, sampler
        self._readings: dict[int, list[tuple[int, int, int]]] = {}  # time, allocated, reserved; the first is written
        self._peaks: dict[int, list[int]] = {}

    def close(self) -> None:
        self._readings = {}

    def glance(self) -> bool:
        if not self._torch.cuda.is_initialized():
            return False
        for device in devices_in_use(self._torch):
            now, found = clock.now() // 1000 * 1000, statistics(self._torch, device)
            counters = [found[f"{kind}_bytes"]["all"] for kind in ("allocated", "reserved")] if found else []
            levels, peaks = ([counter[key] for counter in counters] for key in ("current", "peak"))
            if not any(peaks):  # no statistics are kept, so the driver's figure stands for both
                usage = self._sampler.usage(device)
                levels = peaks = [usage.own or usage.used or 0] * 2
            readings, earlier = self._readings.setdefault(device, [(now - 2000, 0, 0)]), self._peaks.get(device, peaks)
            # torch's peak covers the whole process, so only a rise happened between two of our readings.
            between = [peak if peak > old else level for peak, old, level in zip(peaks, earlier, levels, strict=True)]
            readings += [(now - 1000, between[0], max(between)), (now, levels[0], levels[1])]
            self._peaks[device] = peaks
        return False

    def drain(self, pipeline: Pipeline, *, urgent: bool) -> None:
        self.glance()
        for device, readings in self._readings.items():
            times, allocated, reserved = np.array(readings, np.int64).T
            if device not in pipeline.mirror:
                pipeline.note([["info", f"no segments on {device}", True]])
                pipeline.resynchronise(device, np.zeros(0, EVENT), int(times[0]), 0)
            parts = (
                totals.reserved_events(times, reserved, device),
                totals.allocated_events(times, allocated, 0, device),
            )
            pipeline.feed(totals.interleaved(*((rows[at > 0], at[at > 0]) for rows, at in parts)))
            del readings[:-1]
