"""Asks the driver how full and how busy a device is. Neither NVML nor AMD SMI needs a GPU context for that."""

from __future__ import annotations

import contextlib
import os
import re
import time
from typing import Any, NamedTuple

from gpuviz.diagnostics import log, optional
from gpuviz.session.tables.rows import DeviceProperties
from gpuviz.units import SECOND

LONGEST_PERIOD = SECOND  # Over which a driver measures utilisation.
_CLOCK_SLACK = SECOND // 100


class Usage(NamedTuple):
    total: int | None = None
    used: int | None = None
    own: int | None = None
    others: int | None = None


class Reading(NamedTuple):
    """The share of a period in which some process had a kernel running on the device."""

    age: int  # How long ago the period ended.
    percent: int


class Activity(NamedTuple):
    readings: list[Reading]  # Those since the last call, oldest first.
    others: int | None = None  # How many other processes compute on the device.


def _others(processes: int) -> int | None:
    # Pids are of no use in a container. This process is one of those listed, unless the driver hides them all.
    return processes - 1 if processes else None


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
        self._read_until: dict[str, int] = {}  # The driver's time of each device's last reading, in microseconds.
        self._unsupported: set[tuple[str, str]] = set()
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
        with optional("asking NVML for totals"):  # A GPU that shares the host's memory, such as GB10, fails this.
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

    def activity(self, device: DeviceProperties) -> Activity:
        if self._nvml is None or (handle := self._handle(uuid := device["uuid"])) is None:
            return Activity([])
        nvml, readings, others = self._nvml, [], None
        for ask in (self._timed_readings, self._latest_reading):  # A MIG instance has neither.
            if (uuid, ask.__name__) not in self._unsupported:
                try:
                    readings = ask(handle, uuid)
                    break
                except nvml.NVMLError as error:
                    if error.value == nvml.NVML_ERROR_NOT_FOUND:  # There is no new reading yet.
                        break
                    log.debug("NVML gives no %s: %s", ask.__name__.replace("_", " ").strip(), error)
                    self._unsupported.add((uuid, ask.__name__))
        if readings:
            with contextlib.suppress(nvml.NVMLError):
                others = _others(len(nvml.nvmlDeviceGetComputeRunningProcesses(handle)))
        return Activity(readings, others)

    def _timed_readings(self, handle: Any, uuid: str) -> list[Reading]:
        """The driver keeps its last readings, about five for each second, with their times."""
        since = self._read_until.get(uuid, 0)
        _, samples = self._nvml.nvmlDeviceGetSamples(handle, self._nvml.NVML_GPU_UTILIZATION_SAMPLES, since)
        new = sorted((each.timeStamp, each.sampleValue.uiVal) for each in samples if each.timeStamp > since)
        if not new:
            return []
        self._read_until[uuid], now = new[-1][0], time.time_ns()
        if not -_CLOCK_SLACK <= now - 1000 * new[-1][0] <= 2 * LONGEST_PERIOD:  # A sandbox has a clock of its own.
            now = 1000 * new[-1][0]
        return [Reading(max(now - 1000 * stamp, 0), percent) for stamp, percent in new]

    def _latest_reading(self, handle: Any, uuid: str) -> list[Reading]:
        return [Reading(0, self._nvml.nvmlDeviceGetUtilizationRates(handle).gpu)]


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

    def activity(self, device: DeviceProperties) -> Activity:
        activity, smi = Activity([]), self._smi
        if (handle := self._handles.get(tuple(device["pci"]))) is not None:
            with optional("asking AMD SMI for utilisation"):
                percent = smi.amdsmi_get_gpu_activity(handle)["gfx_activity"]  # It is "N/A" where it is unknown.
                activity = Activity([Reading(0, percent)] if isinstance(percent, int) else [])
                return activity._replace(others=_others(len(smi.amdsmi_get_gpu_process_list(handle))))
        return activity
