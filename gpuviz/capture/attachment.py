"""Attaches to torch, and to CUDA when the program initialises it, in the best mode that this machine allows."""

from __future__ import annotations

import os
import threading
import warnings
from types import ModuleType

from ..errors import GpuvizError, say
from ..session.modes import explain
from ..session.notes import Row
from . import clock, native
from .build import has_gpu_support
from .census import Census
from .collectives.groups import Groups
from .counters import Counters, PythonCounters, why_no_events
from .history import History
from .native import Tracker
from .pipeline import Pipeline
from .samples import Sampler
from .strangers import StrangerSearch

OLDEST_TORCH = "2.8"


def has_gpu(torch: ModuleType) -> bool:
    with warnings.catch_warnings(action="ignore"):
        return has_gpu_support(torch) and torch.cuda.device_count() > 0  # asks NVML, so CUDA stays uninitialised


def wanted_mode() -> str:
    if (mode := os.environ.get("GPUVIZ_CAPTURE") or "") not in ("", "native", "history"):
        raise GpuvizError(f"GPUVIZ_CAPTURE is {mode!r}; it must be native or history")
    return mode


class Attachment:
    def __init__(self, torch: ModuleType) -> None:
        if torch.__version__ < f"{OLDEST_TORCH}.dev0":
            raise GpuvizError(f"torch {torch.__version__} is too old; gpuviz needs {OLDEST_TORCH} or later")
        self.torch = torch
        self.has_gpu = has_gpu(torch)
        self._closed = self._watching_cpu = self._device_tried = self._seen_initialised = False
        self._lock = threading.Lock()
        self._unsent: list[Row] = []
        self._poller: History | Counters | None = None
        self.tracker = tracker = self._load_tracker()
        if tracker:
            tracker.start()
        self.sampler = Sampler(torch, tracker or PythonCounters(torch))
        self._census = Census(torch, tracker) if tracker else None
        self._strangers = StrangerSearch(torch, tracker) if tracker else None
        self._groups = Groups(torch, tracker) if tracker else None
        if hasattr(torch.cuda._tls, "is_initializing"):  # a descendant begins inside it, with its lock held
            self._attach_device()
        elif has_gpu_support(torch):
            torch.cuda._lazy_call(self._attach_device)  # at once if CUDA is up, else before its first allocation
        if tracker and not self._device_tried:
            tracker.snapshot()

    def _load_tracker(self) -> Tracker | None:
        if (mode := wanted_mode()) == "history":
            if not self.has_gpu:
                raise GpuvizError("GPUVIZ_CAPTURE=history records only GPUs, and there is none")
            self._unsent.append(["info", "mode", ["history", "GPUVIZ_CAPTURE asks for it"]])
            return None
        try:
            return native.load(self.torch)
        except GpuvizError as error:
            if mode == "native" or not self.has_gpu:
                raise
            self._fall_back("history", str(error))
            return None

    def _fall_back(self, mode: str, cause: str) -> None:
        self._unsent.append(["info", "mode", [mode, cause]])
        say(explain(mode, cause))

    def close(self) -> None:
        if self._groups and self._census:
            self._groups.close()
            self._census.close()
        with self._lock:
            self._closed = True
            if self.tracker:
                self.tracker.stop()
            if self._poller:
                self._poller.close()
        self.sampler.close()

    def let_go(self) -> None:
        if self._groups and self._census:
            self._groups.let_go()
            self._census.close()

    def watch_cpu(self, on: bool) -> None:
        if on != self._watching_cpu:
            self._watching_cpu = on
            if self.tracker is None:
                say("CPU tensors are not recorded: that needs the native tracker")
            elif not self.tracker.watch_cpu(on):
                say("CPU tensors are not recorded: the program has its own CPU allocator")
            elif on:
                self.tracker.snapshot()

    def is_filling_up(self) -> bool:
        """Asked ten times a second."""
        if self._poller and self._poller.glance():
            return True
        return self.tracker is not None and self.tracker.backlog() > native.RING_SLOTS // 32

    def drain(self, pipeline: Pipeline, rows: list[Row], *, urgent: bool) -> None:
        self._notice_cuda()
        rows += [self._unsent.pop(0) for _ in range(len(self._unsent))]
        if self.tracker:
            self._drain_tracker(self.tracker, pipeline, rows, urgent)
        else:
            pipeline.note(rows)
        if self._poller:
            self._poller.drain(pipeline, urgent=urgent)
        rows = self.sampler.sample(pipeline.mirror, urgent=urgent)
        pipeline.note(rows + (self._census.run(pipeline.names, pipeline.steps, urgent=urgent) if self._census else []))

    def _drain_tracker(self, tracker: Tracker, pipeline: Pipeline, rows: list[Row], urgent: bool) -> None:
        assert self._strangers and self._groups
        if tracker.failed():
            raise GpuvizError("the tracker ran out of host memory")
        self._strangers.run(urgent=urgent)
        rows += self._groups.poll(urgent=urgent)
        if dropped := tracker.dropped_notes():
            rows.append(["dropped", clock.now(), dropped])
        for device in pipeline.mirror:
            if device >= 0 and not self._poller:
                tracker.check(device)
        pipeline.drain(tracker, rows)
        if tracker.dropping() or pipeline.drifted:
            tracker.snapshot()
            pipeline.drain(tracker, [])

    def _notice_cuda(self) -> None:
        """C++ can initialise CUDA without Python's knowledge. The second look lets that finish."""
        if self.tracker and not self._device_tried and self.tracker.device_initialised():
            if self._seen_initialised and not why_no_events(self.torch):
                self._attach_device()
            self._seen_initialised = True

    def _attach_device(self) -> None:
        """Raising here would fail the program's CUDA initialisation."""
        with self._lock:
            if self._closed or self._device_tried:
                return
            self._device_tried = True
            try:
                if cause := why_no_events(self.torch):
                    raise GpuvizError(cause)
                if self.tracker:
                    self.tracker.attach_device()
                else:
                    self._poller = History(self.torch)
            except Exception as error:
                self._fall_back("counters", str(error).partition("\n")[0])
                self.sampler.allocator = PythonCounters(self.torch)
                self._poller = Counters(self.torch, self.sampler)
            try:
                if self.tracker:
                    self.tracker.snapshot()
            except GpuvizError as error:
                say(f"GPU memory is not recorded: {error}")
