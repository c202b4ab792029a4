"""Asks the driver how much of a device's memory is in use. Neither NVML nor AMD SMI needs a GPU context for that."""

from __future__ import annotations

import contextlib
import os
import re
from typing import Any, NamedTuple

from gpuviz.diagnostics import optional
from gpuviz.session.tables.rows import DeviceProperties


class Usage(NamedTuple):
    total: int | None = None
    used: int | None = None
    own: int | None = None
    others: int | None = None


def _with_shares(usage: Usage, shares: dict[int, int | None]) -> Usage:
    # In a container the driver may list the host's pids, and then we cannot tell which process is ours.
    if (own := shares.get(os.getpid())) is None:
        return usage
    return usage._replace(own=own, others=sum(share or 0 for share in shares.values()) - own)


class NvidiaDriver:
    """Reads usage through NVML. A figure that the driver does not give is None."""

    def __init__(self) -> None:
        self._nvml: Any = None
        self._handles: dict[str, Any] = {}
        self.version: str | None = None
        with optional("starting NVML"):
            import pynvml

            pynvml.nvmlInit()
            self._nvml = pynvml
            self.version = pynvml.nvmlSystemGetDriverVersion()

    def close(self) -> None:
        if self._nvml:
            with optional("stopping NVML"):
                self._nvml.nvmlShutdown()  # NVML counts its users, so this does not affect the job's own use of it.

    def _handle(self, uuid: str) -> Any:
        """Look a device up by UUID, since CUDA_VISIBLE_DEVICES renumbers devices for CUDA but not for NVML."""
        if uuid not in self._handles:
            self._handles[uuid] = None
            for prefix in ("GPU-", "MIG-"):
                with contextlib.suppress(self._nvml.NVMLError):
                    self._handles[uuid] = self._nvml.nvmlDeviceGetHandleByUUID(prefix + uuid)
                    break
        return self._handles[uuid]

    def usage(self, device: DeviceProperties) -> Usage:
        usage = Usage()
        if self._nvml is None or (handle := self._handle(device["uuid"])) is None:
            return usage
        with optional("asking NVML for totals"):  # A GPU that shares the host's memory, such as GB10, refuses.
            memory = self._nvml.nvmlDeviceGetMemoryInfo(handle, self._nvml.nvmlMemory_v2)
            usage = Usage(memory.total - memory.reserved, memory.used)  # CUDA leaves out the firmware's share.
        shares: dict[int, int | None] = {}
        # A process that both draws and computes is in both lists, with the same figure.
        for ask in (self._nvml.nvmlDeviceGetGraphicsRunningProcesses, self._nvml.nvmlDeviceGetComputeRunningProcesses):
            with optional("asking NVML for processes"):
                shares |= {process.pid: process.usedGpuMemory for process in ask(handle)}
        usage = _with_shares(usage, shares)
        if usage.used is None and usage.own is not None:
            return usage._replace(used=usage.own + (usage.others or 0))
        return usage


class AmdDriver:
    """Reads usage through the `amdsmi` package, if it is installed. It is never shut down, since torch uses it too."""

    def __init__(self) -> None:
        self._smi: Any = None
        self._handles: dict[tuple[int | None, ...], Any] = {}
        self.version: str | None = None
        with optional("starting AMD SMI"):
            import amdsmi

            amdsmi.amdsmi_init()
            self._smi = amdsmi
            for handle in amdsmi.amdsmi_get_processor_handles():
                # HIP numbers devices differently, so they are matched by PCI address. Partitions of one GPU share
                # an address and cannot be told apart.
                address = tuple(
                    int(part, 16) for part in re.split("[:.]", amdsmi.amdsmi_get_gpu_device_bdf(handle))[:3]
                )
                self._handles[address] = None if address in self._handles else handle
            self.version = amdsmi.amdsmi_get_gpu_driver_info(handle)["driver_version"]

    def close(self) -> None:
        self._handles = {}

    def usage(self, device: DeviceProperties) -> Usage:
        usage, smi = Usage(), self._smi
        if (handle := self._handles.get(tuple(device["pci"]))) is None:
            return usage
        with optional("asking AMD SMI"):
            vram = smi.AmdSmiMemoryType.VRAM
            usage = Usage(smi.amdsmi_get_gpu_memory_total(handle, vram), smi.amdsmi_get_gpu_memory_usage(handle, vram))
            processes = smi.amdsmi_get_gpu_process_list(handle)
            return _with_shares(usage, {process["pid"]: process["memory_usage"]["vram_mem"] for process in processes})
        return usage
