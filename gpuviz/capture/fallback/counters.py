"""Polls the totals alone, for an allocator that has no trace, such as cudaMallocAsync."""

from __future__ import annotations

import os
from types import ModuleType

import numpy as np

from gpuviz.capture import clock
from gpuviz.capture.pipeline import Pipeline
from gpuviz.capture.samplers.sampler import Sampler
from gpuviz.capture.source import Source
from gpuviz.capture.torch_internals import devices_with_context, memory_statistics
from gpuviz.core import EVENT
from gpuviz.formats.read.profiler import totals
from gpuviz.session.tables.facts import no_segments


def why_no_events(torch: ModuleType) -> str | None:
    """The reason that single allocations cannot be seen in this process, if there is one."""
    if (backend := torch.cuda.get_allocator_backend()) != "native":
        return f"the {backend} allocator does not support a trace tracker"
    off = next((name for name in ("CUDA", "HIP") if os.environ.get(f"PYTORCH_NO_{name}_MEMORY_CACHING") == "1"), None)
    return off and f"PYTORCH_NO_{off}_MEMORY_CACHING turns PyTorch's allocator off"


class Counters(Source):
    def __init__(self, torch: ModuleType, sampler: Sampler) -> None:
        self._torch, self._sampler = torch, sampler
        # By device, readings of time, allocated and reserved. The first has already been passed on.
        self._readings: dict[int, list[tuple[int, int, int]]] = {}
        self._peaks: dict[int, list[int]] = {}

    def is_filling_up(self) -> bool:
        self._take_reading()  # This is the most frequent call that a source gets.
        return False

    def _take_reading(self) -> None:
        if not self._torch.cuda.is_initialized():
            return
        for device in devices_with_context(self._torch):
            now, found = clock.now() // 1000 * 1000, memory_statistics(self._torch, device)
            counters = [found[f"{kind}_bytes"]["all"] for kind in ("allocated", "reserved")] if found else []
            levels, peaks = ([counter[key] for counter in counters] for key in ("current", "peak"))
            # If the allocator keeps no statistics, use the driver's figure. cudaMallocAsync's are merely still zero.
            if not any(peaks) and self._torch.cuda.get_allocator_backend() != "cudaMallocAsync":
                usage = self._sampler.usage(device)
                levels = peaks = [usage.own or usage.used or 0] * 2
            readings, earlier = self._readings.setdefault(device, [(now - 2000, 0, 0)]), self._peaks.get(device, peaks)
            # If torch's peak has risen, that peak was reached between the last reading and this one.
            between = [peak if peak > old else level for peak, old, level in zip(peaks, earlier, levels, strict=True)]
            readings += [(now - 1000, between[0], max(between)), (now, levels[0], levels[1])]
            self._peaks[device] = peaks

    def drain(self, pipeline: Pipeline, *, urgent: bool) -> None:
        self._take_reading()
        for device, readings in self._readings.items():
            times, allocated, reserved = np.array(readings, np.int64).T
            if device not in pipeline.mirror:
                pipeline.note([no_segments(device)])
                pipeline.resynchronise(device, np.zeros(0, EVENT), int(times[0]), 0)
            parts = (
                totals.reserved_events(times, reserved, device),
                totals.allocated_events(times, allocated, 0, device),
            )
            pipeline.feed(totals.interleaved(*((rows[at > 0], at[at > 0]) for rows, at in parts)))
            del readings[:-1]
