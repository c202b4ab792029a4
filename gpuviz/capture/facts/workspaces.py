"""The sizes of the workspaces that cuBLAS and cuBLASLt take from PyTorch's allocator, or hipBLAS and hipBLASLt.

torch reads its variables once, when it is first asked. To ask before the job's first matrix product would hide a
variable that the job sets later. So until then the sizes are derived here, by torch's rules.
"""

from __future__ import annotations

import itertools
import os
import re
from types import ModuleType
from typing import Any

from gpuviz.session.tables.notes import Notes
from gpuviz.units import KIB, MIB

# The operators after which torch has read the variables of cuBLAS, and those of cuBLASLt.
_USE_BLAS, _USE_BLAS_LT = {"aten::mm", "aten::bmm", "aten::addmm", "aten::baddbmm"}, {"aten::addmm"}


def _variable(*names: str) -> str:
    return next((os.environ[name] for name in names if name in os.environ), "")


def _derived(torch: ModuleType, properties: Any) -> tuple[int, int]:
    if torch.version.hip:
        config = _variable("CUBLAS_WORKSPACE_CONFIG", "HIPBLAS_WORKSPACE_CONFIG", "ROCBLAS_WORKSPACE_CONFIG")
        kibibytes = _variable("CUBLASLT_WORKSPACE_SIZE", "HIPBLASLT_WORKSPACE_SIZE")
        blas, lt = (128 if properties.gcnArchName.startswith(("gfx94", "gfx95")) else 32) * MIB, 76 * MIB
    else:
        config, kibibytes = _variable("CUBLAS_WORKSPACE_CONFIG"), _variable("CUBLASLT_WORKSPACE_SIZE")
        is_large = properties.major in ((9, 10, 12) if torch.__version__ >= "2.12.dev0" else (9,))
        blas, lt = 32 * MIB if is_large else 8 * MIB + 128 * KIB, MIB
    if buffers := re.findall(r":([0-9]+):([0-9]+)", config):
        blas = sum(int(size) * KIB * int(count) for size, count in buffers)
    given = re.match(r"\s*([0-9]+)", kibibytes)
    return blas, int(given[1]) * KIB if given else lt


def _is_shared(torch: ModuleType) -> bool:
    """Whether cuBLASLt works in cuBLAS's workspace. From torch 2.15, each product takes one for as long as it runs."""
    wish = {"0": False, "1": True}.get(_variable("TORCH_CUBLASLT_UNIFIED_WORKSPACE"), torch.__version__ >= "2.12.dev0")
    return wish and not torch.version.hip and torch.__version__ < "2.15.dev0"


class Workspaces:
    def __init__(self, torch: ModuleType) -> None:
        self._torch = torch
        self._operators: set[str | None] = set()
        self._shapes_seen = 0

    def follow(self, notes: Notes) -> None:
        """Learn which operators the job has run."""
        new = itertools.islice(reversed(notes.shapes.values()), len(notes.shapes) - self._shapes_seen)
        self._operators.update(row.operator for row in new)
        self._shapes_seen = len(notes.shapes)

    def sizes(self, device: int) -> list[int]:
        blas, lt = _derived(self._torch, self._torch.cuda.get_device_properties(device))
        backend = self._torch.backends.cuda
        if hasattr(backend, "cublas_workspace_size"):  # The job can set any size through these.
            blas = backend.cublas_workspace_size() if self._operators & _USE_BLAS else blas
            lt = backend.cublaslt_workspace_size() if self._operators & _USE_BLAS_LT else lt
        return [blas, 0 if _is_shared(self._torch) else lt]
