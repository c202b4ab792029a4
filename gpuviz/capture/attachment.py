"""Attaches to torch, and to CUDA when the job initialises it, in the best mode that this machine allows."""

from __future__ import annotations

import os
import threading
from types import ModuleType

from gpuviz.diagnostics import boundary, explain, log
from gpuviz.errors import GpuvizError
from gpuviz.session.modes import explain_mode
from gpuviz.session.tables.facts import info_rows
from gpuviz.terminal import say

from . import process_changes, ranges, torch_internals
from .collectives import nccl_plugin
from .collectives.groups import Groups
from .compiled.generated_frames import CompiledCode
from .facts.models import ModelFacts
from .fallback.counters import Counters, why_no_events
from .fallback.history import History
from .host.loaders import Loaders
from .host.sampler import HostSampler
from .native.parameter_labels import ParameterLabels
from .native.ring_reader import RingReader
from .native.shape_budget import ShapeBudget
from .native.thread_modules import ThreadModules
from .native.tracker import Tracker, load_tracker
from .pipeline import Pipeline
from .samplers.allocator import PythonAllocator
from .samplers.sampler import Sampler
from .source import Source
from .torch_build import OLDEST_TORCH, has_gpu, has_gpu_support


def wanted_mode() -> str:
    if (mode := os.environ.get("GPUVIZ_CAPTURE") or "") not in ("", "native", "history"):
        raise GpuvizError(f"GPUVIZ_CAPTURE is {mode!r}; it must be native or history")
    return mode


def _announce_fallback(mode: str, cause: str) -> None:
    ranges.post(*info_rows(mode=(mode, cause)))
    say(explain_mode(mode, cause))


class Attachment(Source):
    """Chooses the sources for this process, and presents them to the controller as one."""

    def __init__(self, torch: ModuleType) -> None:
        if torch.__version__ < f"{OLDEST_TORCH}.dev0":
            raise GpuvizError(f"torch {torch.__version__} is too old; gpuviz needs {OLDEST_TORCH} or later")
        self.torch = torch
        self.has_gpu = has_gpu(torch)
        self._closed = self._watching_cpu = self._device_tried = self._seen_initialised = False
        self._lock = threading.Lock()
        self.tracker = tracker = self._load_tracker()
        # Sources are drained in this order. The samplers come last, because they read the state that events lead to.
        self._sources: list[Source] = []
        loaders = Loaders(torch, tracker.current_owner if tracker else None)
        self._groups: Groups | None = None
        self._wanted_nccl = False
        if tracker:
            ring = RingReader(tracker, loaders.claim_pinned)
            models = [ModelFacts(torch, tracker, ring.read_backlog), ParameterLabels(torch, tracker)]
            self._groups = Groups(torch, tracker)
            self._sources += [self._groups, ThreadModules(torch, tracker), ring, *models]
            self._sources += [ShapeBudget(tracker), CompiledCode(torch)]
        else:
            ranges.post(*info_rows(collectives_unseen=True))
        self.sampler = Sampler(torch, tracker or PythonAllocator(torch))
        self.host_sampler = HostSampler(loaders)
        self._sources += [self.host_sampler, self.sampler]
        if torch_internals.is_initialising_cuda(torch):  # That is where a child process starts its recording.
            self._attach_device()
        elif has_gpu_support(torch):
            torch_internals.call_when_cuda_is_up(torch, self._attach_device)
        if tracker and not self._device_tried:
            tracker.snapshot()

    def _load_tracker(self) -> Tracker | None:
        if (mode := wanted_mode()) == "history":
            if not self.has_gpu:
                raise GpuvizError("GPUVIZ_CAPTURE=history records only GPUs, and there is none")
            ranges.post(*info_rows(mode=("history", "GPUVIZ_CAPTURE asks for it")))
            return None
        try:
            return load_tracker(self.torch)
        except GpuvizError as error:
            if mode == "native" or not self.has_gpu:
                raise
            _announce_fallback("history", explain(error))
            return None

    def drain(self, pipeline: Pipeline, *, urgent: bool) -> None:
        self._notice_cuda()
        for source in self._sources.copy():
            source.drain(pipeline, urgent=urgent)

    def is_filling_up(self) -> bool:
        return any([source.is_filling_up() for source in self._sources])  # noqa: C419 (a source may sample when asked)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for source in self._sources:
                with boundary("could not detach cleanly"):
                    source.close()

    def stop_history(self) -> None:
        """Call this after `close`, on the job's thread if possible.

        PyTorch's history adds a callback to the thread that starts it. Any other thread gets a warning, and leaves it.
        """
        for source in self._sources:
            if isinstance(source, History):
                with boundary("could not detach cleanly"):
                    source.stop()

    def disown(self) -> None:
        self._closed, self._lock = True, threading.Lock()
        for source in self._sources:
            source.disown()

    def watch_cpu(self, on: bool) -> None:
        if on != self._watching_cpu:
            self._watching_cpu = on
            if self.tracker is None:
                say("CPU tensors are not recorded: that needs the native tracker")
            elif on and process_changes.is_off("cpu_allocator"):
                say(f"CPU tensors are not recorded: {process_changes.why_missing('cpu_allocator')}")
            elif not self.tracker.watch_cpu(on):
                say("CPU tensors are not recorded: the program installs its own CPU allocator")
            elif on:
                self.tracker.snapshot()

    def watch_nccl(self, on: bool) -> None:
        with boundary("the NCCL profiler plugin is not loaded"):
            if self._groups:
                self._groups.watch_nccl(on)
            elif on and not self._wanted_nccl:
                nccl_plugin.give_up("no_hooks")
            self._wanted_nccl = on

    def _notice_cuda(self) -> None:
        """Catch a CUDA initialisation from C++, which Python is not told of. It gets one more drain to finish."""
        if self.tracker and not self._device_tried and self.tracker.device_initialised():
            if self._seen_initialised and not why_no_events(self.torch):
                self._attach_device()
            self._seen_initialised = True

    def _attach_device(self) -> None:
        """This runs inside the job's CUDA initialisation, which would fail if it raised."""
        with self._lock, boundary("GPU memory is not recorded"):
            if self._closed or self._device_tried:
                return
            self._device_tried = True
            with boundary(self._fall_back_to_counters):
                if cause := why_no_events(self.torch):
                    raise GpuvizError(cause)
                change = "allocator_tracker" if self.tracker else "memory_history"
                # A tracker that an earlier recording attached cannot be taken off again.
                if process_changes.is_off(change) and not (self.tracker and self.tracker.watches_device):
                    raise GpuvizError(process_changes.why_missing(change))
                if self.tracker:
                    self.tracker.attach_device()
                    process_changes.applied(change)
                else:
                    self._sources.insert(-1, History(self.torch))
                log.debug("attached to CUDA in %s mode", "native" if self.tracker else "history")
            if self.tracker:
                self.tracker.snapshot()

    def _fall_back_to_counters(self, cause: str) -> None:
        _announce_fallback("counters", cause)
        self.sampler.allocator = PythonAllocator(self.torch)
        self._sources.insert(-1, Counters(self.torch, self.sampler))
