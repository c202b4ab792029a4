"""What can be told about the job's torch without changing it: whether it is imported, and what it supports."""

from __future__ import annotations

import sys
import warnings
from pathlib import Path
from types import ModuleType

OLDEST_TORCH = "2.8"


def imported_torch() -> ModuleType | None:
    """torch, if the job has finished importing it."""
    torch = sys.modules.get("torch")
    return None if torch is None or getattr(torch.__spec__, "_initializing", False) else torch


def torch_folder(torch: ModuleType) -> Path:
    return Path(str(torch.__file__)).parent


def has_gpu_support(torch: ModuleType) -> bool:
    return bool(torch.version.cuda or torch.version.hip)


def has_gpu(torch: ModuleType) -> bool:
    with warnings.catch_warnings(action="ignore"):
        return has_gpu_support(torch) and torch.cuda.device_count() > 0  # It asks NVML, so CUDA is not initialised.
