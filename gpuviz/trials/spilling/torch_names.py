"""The private names of torch that spilling relies on, beside those in capture/torch_internals.py."""

from __future__ import annotations

from types import ModuleType
from typing import Any

GET_FRACTION, SET_FRACTION = "_cuda_getMemoryFraction", "_cuda_setMemoryFraction"
OPEN_POOL = (
    "_cuda_beginAllocateToPool",
    "_cuda_beginAllocateCurrentThreadToPool",
    "_cuda_beginAllocateCurrentStreamToPool",
)
CLOSE_POOL = "_cuda_endAllocateToPool"


def functions(torch: ModuleType) -> Any:
    """The module that has the functions named here."""
    return torch._C


def settings_setter(torch: ModuleType) -> str:
    newer = "_accelerator_setAllocatorSettings"
    return newer if hasattr(torch._C, newer) else "_cuda_cudaCachingAllocator_set_allocator_settings"


def free_blas_workspaces(torch: ModuleType) -> None:
    """torch makes them again when they are next needed."""
    torch._C._cuda_clearCublasWorkspaces()
