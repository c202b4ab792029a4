"""Attaches the tracker to torch, and to CUDA when the program initialises it."""

from __future__ import annotations

import threading
import warnings
from types import ModuleType

from ..errors import GpuvizError, say
from . import native
from .census import Census
from .collectives.groups import Groups
from .samples import Sampler
from .strangers import StrangerSearch

OLDEST_TORCH = "2.8"


def _has_gpu(torch: ModuleType) -> bool:
    with warnings.catch_warnings(action="ignore"):
        return bool(torch.version.cuda) and torch.cuda.device_count() > 0  # asks NVML, so CUDA stays uninitialised


class Attachment:
    def __init__(self, torch: ModuleType) -> None:
        if torch.__version__ < f"{OLDEST_TORCH}.dev0":
            raise GpuvizError(f"torch {torch.__version__} is too old; gpuviz needs {OLDEST_TORCH} or later")
        self.torch = torch
        self.tracker = native.load(torch)
        self.has_gpu = _has_gpu(torch)
        self.device_attached = False
        self._closed = self._watching_cpu = self._device_tried = self._seen_initialised = False
        self._lock = threading.Lock()
        self.tracker.start()
        self.sampler = Sampler(torch, self.tracker)
        self.strangers = StrangerSearch(torch, self.tracker)
        self.census = Census(torch)
        self.groups = Groups(torch, self.tracker)
        if hasattr(torch.cuda._tls, "is_initializing"):  # a descendant begins inside it, with its lock held
            self._attach_device()
        elif self.tracker.has_device:
            torch.cuda._lazy_call(self._attach_device)  # at once if CUDA is up, else before its first allocation
        if not self.device_attached:
            self.tracker.snapshot()

    def close(self) -> None:
        self.groups.close()
        with self._lock:
            self._closed = True
            self.tracker.stop()
        self.sampler.close()

    def watch_cpu(self, on: bool) -> None:
        if on != self._watching_cpu:
            self._watching_cpu = on
            if not self.tracker.watch_cpu(on):
                say("CPU tensors are not recorded: the program has its own CPU allocator")
            elif on:
                self.tracker.snapshot()

    def notice_cuda(self) -> None:
        """C++ can initialise CUDA without Python's knowledge. The second look lets that finish."""
        if not self._device_tried and self.tracker.device_initialised():
            if self._seen_initialised:
                self._attach_device()
            self._seen_initialised = True

    def _attach_device(self) -> None:
        with self._lock:
            if self._closed or self._device_tried:
                return
            self._device_tried = True
            try:
                self.tracker.attach_device()
                self.tracker.snapshot()
                self.device_attached = True
            except GpuvizError as error:  # raising here would fail the program's CUDA initialisation
                say(f"GPU memory is not recorded: {error}")
