"""What the driver says of a device's memory. NVML and AMD SMI both answer without a context."""

from __future__ import annotations

import contextlib
import os
import re
from typing import Any, NamedTuple


class Usage(NamedTuple):
    total: int | None = None
    used: int | None = None
    own: int | None = None
    others: int | None = None


def _with_shares(usage: Usage, shares: dict[int, int | None]) -> Usage:
    # In a container the driver may list the host's pids, and then it cannot be told which one we are.
    if (own := shares.get(os.getpid())) is None:
        return usage
    return usage._replace(own=own, others=sum(share or 0 for share in shares.values()) - own)


class NvidiaDriver:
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

    def usage(self, device: dict[str, Any]) -> Usage:
        usage = Usage()
        if self._nvml is None or (handle := self._handle(device["uuid"])) is None:
            return usage
        with contextlib.suppress(self._nvml.NVMLError):
            memory = self._nvml.nvmlDeviceGetMemoryInfo(handle, self._nvml.nvmlMemory_v2)
            usage = Usage(memory.total - memory.reserved, memory.used)  # as CUDA counts, less the firmware's share
            processes = self._nvml.nvmlDeviceGetComputeRunningProcesses(handle)
            usage = _with_shares(usage, {process.pid: process.usedGpuMemory for process in processes})
        return usage


class AmdDriver:
    """The same, where the `amdsmi` package is installed. It is never shut down, since torch uses it too."""

    def __init__(self) -> None:
        self._smi: Any = None
        self._handles: dict[tuple[int, ...], Any] = {}
        self.version: str | None = None
        with contextlib.suppress(Exception):
            import amdsmi

            amdsmi.amdsmi_init()
            self._smi = amdsmi
            for handle in amdsmi.amdsmi_get_processor_handles():
                # By PCI address, since HIP numbers devices its own way. Partitions of one GPU share theirs.
                address = tuple(
                    int(part, 16) for part in re.split("[:.]", amdsmi.amdsmi_get_gpu_device_bdf(handle))[:3]
                )
                self._handles[address] = None if address in self._handles else handle
            self.version = amdsmi.amdsmi_get_gpu_driver_info(handle)["driver_version"]

    def close(self) -> None:
        self._handles = {}

    def usage(self, device: dict[str, Any]) -> Usage:
        usage, smi = Usage(), self._smi
        with contextlib.suppress(Exception):
            handle, vram = self._handles[tuple(device["pci"])], smi.AmdSmiMemoryType.VRAM
            usage = Usage(smi.amdsmi_get_gpu_memory_total(handle, vram), smi.amdsmi_get_gpu_memory_usage(handle, vram))
            processes = smi.amdsmi_get_gpu_process_list(handle)
            usage = _with_shares(usage, {process["pid"]: process["memory_usage"]["vram_mem"] for process in processes})
        return usage
