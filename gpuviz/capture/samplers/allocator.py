"""The allocator's figures that the sampler polls, and a way to read them without the native tracker."""

from __future__ import annotations

import contextlib
import os
from types import ModuleType
from typing import Protocol

from gpuviz.capture import torch_internals


class Allocator(Protocol):
    def watch_pinned(self) -> bool:
        """Start recording each pinned allocation. Returns whether that is possible."""

    def settings(self) -> str: ...
    def reserved_and_retries(self, device: int) -> tuple[int, int]: ...
    def memory_fraction(self, device: int) -> float: ...


class PythonAllocator:
    def __init__(self, torch: ModuleType) -> None:
        self._torch = torch

    def watch_pinned(self) -> bool:
        return False

    def settings(self) -> str:
        if (current := torch_internals.allocator_settings(self._torch)) is not None:
            return current
        names = (f"PYTORCH_{name}ALLOC_CONF" for name in ("CUDA_", "HIP_", ""))
        return next((os.environ[name] for name in names if name in os.environ), "")

    def reserved_and_retries(self, device: int) -> tuple[int, int]:
        found = torch_internals.memory_statistics(self._torch, device)
        return (found["reserved_bytes"]["all"]["current"], found["num_alloc_retries"]) if found else (0, 0)

    def memory_fraction(self, device: int) -> float:
        with contextlib.suppress(RuntimeError):
            if self._torch.cuda.get_allocator_backend() == "native":  # Other backends would touch the device.
                return torch_internals.memory_fraction(self._torch, device)
        return 1
