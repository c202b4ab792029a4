"""What the driver says of a device's memory. It is asked through NVML, which needs no CUDA context."""

from __future__ import annotations

import contextlib
import os
from typing import Any, NamedTuple


class Usage(NamedTuple):
    total: int | None = None
    used: int | None = None
    own: int | None = None
    others: int | None = None


class Driver:
    """Every answer is None where the driver does not tell."""

    def __init__(self) -> None:
        self._nvml: Any = None
        self._handles: dict[str, Any] = {}
        self.version: str | None = None
        with contextlib.suppress(Exception):
            import pynvml

            pynvml.nvmlInit()
            self._nvml = pynvml
            self.version = pynvml.nvmlSystemGetDriverVersion()

    def close(self) -> None:
        with contextlib.suppress(Exception):
            self._nvml.nvmlShutdown()  # counted, so the job's own use of NVML goes on

    def _handle(self, uuid: str) -> Any:
        """By UUID, since CUDA_VISIBLE_DEVICES renumbers devices for CUDA and not for NVML."""
        if uuid not in self._handles:
            self._handles[uuid] = None
            for prefix in ("GPU-", "MIG-"):
                with contextlib.suppress(self._nvml.NVMLError):
                    self._handles[uuid] = self._nvml.nvmlDeviceGetHandleByUUID(prefix + uuid)
                    break
        return self._handles[uuid]

    def usage(self, uuid: str) -> Usage:
        usage = Usage()
        if self._nvml is None or (handle := self._handle(uuid)) is None:
            return usage
        with contextlib.suppress(self._nvml.NVMLError):
            memory = self._nvml.nvmlDeviceGetMemoryInfo(handle, self._nvml.nvmlMemory_v2)
            usage = Usage(memory.total - memory.reserved, memory.used)  # as CUDA counts, less the firmware's share
            shares = {p.pid: p.usedGpuMemory for p in self._nvml.nvmlDeviceGetComputeRunningProcesses(handle)}
            # In a container the driver may list the host's pids, and then it cannot be told which one we are.
            if (own := shares.get(os.getpid())) is not None:
                others = sum(share or 0 for share in shares.values()) - own
                usage = usage._replace(own=own, others=others)
        return usage
