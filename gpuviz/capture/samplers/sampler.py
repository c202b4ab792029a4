"""Samples the driver's totals, the pinned-memory counters and the allocator's settings, and notes any change."""

from __future__ import annotations

import contextlib
import os
import platform
import sysconfig
from importlib import metadata
from types import ModuleType
from typing import Any

import psutil

from gpuviz.capture import clock, process_changes
from gpuviz.capture.facts.workspaces import Workspaces
from gpuviz.capture.ipython_internals import current_shell
from gpuviz.capture.pipeline import Pipeline
from gpuviz.capture.source import Source
from gpuviz.capture.torch_build import torch_folder
from gpuviz.core import PINNED
from gpuviz.diagnostics import optional
from gpuviz.environment import login_name
from gpuviz.paths import PACKAGE
from gpuviz.session.file.mirror import Mirror
from gpuviz.session.tables import rows
from gpuviz.session.tables.facts import InfoRow, info_rows
from gpuviz.session.tables.rows import DeviceProperties, Note
from gpuviz.units import MIB, SECOND

from . import other_libraries
from .allocator import Allocator
from .driver import AmdDriver, NvidiaDriver, Usage
from .utilisation import UtilisationLog

_DRIVER_PERIOD = SECOND
_AVAILABLE_GRAIN = 64 * MIB  # The host's free memory changes constantly, and each change would be a row.


def _settings_variable(torch: ModuleType) -> str:
    """The variable to set for new allocator settings: one that is already set, or else the one that vLLM checks."""
    names = ["PYTORCH_CUDA_ALLOC_CONF"]
    if torch.version.hip:
        names.append("PYTORCH_HIP_ALLOC_CONF")
    if torch.__version__ >= "2.11.dev0":
        names.append("PYTORCH_ALLOC_CONF")
    return next((name for name in names if name in os.environ), names[0])


def describe_libraries(torch: ModuleType) -> list[InfoRow]:
    versions: dict[str, str | None] = {"python": platform.python_version(), "torch": str(torch.__version__)}
    versions |= {"cuda": torch.version.cuda, "hip": torch.version.hip}
    for package in ("gpuviz", "transformers"):  # The wording of a fix depends on the version of transformers.
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    with optional("reading NCCL's version"):
        versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    folders = {"torch": str(torch_folder(torch)), "stdlib": sysconfig.get_paths()["stdlib"], "gpuviz": str(PACKAGE)}
    return info_rows(
        versions=versions,
        folders=folders,
        user=login_name(),
        settings_variable=_settings_variable(torch),
        kernel=hasattr(current_shell(), "kernel"),
        wsl="microsoft" in os.uname().release.lower(),
    )


def _describe_device(torch: ModuleType, device: int) -> DeviceProperties:
    properties = torch.cuda.get_device_properties(device)
    return {
        "name": properties.name,
        "total_memory": properties.total_memory,
        "capability": f"{properties.major}.{properties.minor}",
        "multiprocessors": properties.multi_processor_count,
        "uuid": str(properties.uuid),
        "pci": [getattr(properties, f"pci_{part}_id", None) for part in ("domain", "bus", "device")],
        "integrated": bool(properties.is_integrated),
    }


def _available_on_host() -> int:
    return psutil.virtual_memory().available // _AVAILABLE_GRAIN * _AVAILABLE_GRAIN


class Sampler(Source):
    def __init__(self, torch: ModuleType, allocator: Allocator) -> None:
        self._torch, self.allocator = torch, allocator
        self._driver: AmdDriver | NvidiaDriver | None = None
        self._unsent: list[Note] = []
        self._devices: dict[int, DeviceProperties] = {}
        self._workspaces = Workspaces(torch)
        self._last: dict[Any, Any] = {}
        self._retries: dict[int, int] = {}
        self._driver_due = 0
        self._utilisation = UtilisationLog()
        self._held_peak: int | None = None
        # If blocks were pinned before the recording began, their frees cannot be seen.
        self._saw_every_pin = allocator.watch_pinned() and not self._pinned_counters().get("num_host_alloc")

    def close(self) -> None:
        if self._driver:
            self._driver.close()
            process_changes.undone("driver_queries")

    def forget(self) -> None:
        """Report everything again, for a recording that has just begun."""
        self._last, self._driver_due, self._held_peak = {}, 0, None

    def _changed(self, key: Any, value: Any) -> bool:
        changed, self._last[key] = self._last.get(key) != value, value
        return changed

    def drain(self, pipeline: Pipeline, *, urgent: bool) -> None:
        if not self._torch.cuda.is_initialized():
            return
        now = clock.now()
        notes = self._sample_pinned(now, pipeline.mirror)
        if self._changed("every pin", self._saw_every_pin):
            notes += info_rows(saw_every_pin=self._saw_every_pin)
        if self._changed("settings", settings := self.allocator.settings()):
            notes.append(rows.SettingsRow(now, settings))
        if self._changed("libraries", loaded := other_libraries.loaded()):
            notes += info_rows(gpu_libraries=loaded)
        if self._changed("vllm", vllm := other_libraries.vllm()) and vllm:
            notes += info_rows(vllm=vllm)
        due = urgent or now >= self._driver_due
        if due:
            self._driver_due = now + _DRIVER_PERIOD
            self._workspaces.follow(pipeline.names)
            pools = [pool for device in pipeline.mirror if device >= 0 for pool in other_libraries.pools(device)]
            if loaded and self._changed("pools", pools):
                notes += info_rows(library_pools=pools)
        for device, replay in pipeline.mirror.items():  # Asking about an unused device could create a context on it.
            if device >= 0 and (self._changed(("reserved", device), replay.totals.reserved) or due):
                notes += self._sample_device(now, device)
        if self._driver:
            notes += self._utilisation.rows(self._driver, self._devices, pipeline.steps, urgent=urgent)
        pipeline.note(notes)

    def usage(self, device: int) -> Usage:
        if self._driver is None and not process_changes.is_off("driver_queries"):
            process_changes.applied("driver_queries")
            self._driver = AmdDriver() if self._torch.version.hip else NvidiaDriver()
            self._unsent += info_rows(driver=self._driver.version)
        if device not in self._devices:
            self._devices[device] = _describe_device(self._torch, device) | {
                "workspaces": self._workspaces.sizes(device)
            }
            self._unsent.append(rows.DeviceRow(device, self._devices[device]))
        return self._driver.usage(self._devices[device]) if self._driver else Usage()

    def _sample_device(self, now: int, device: int) -> list[Note]:
        reserved, retries = self.allocator.reserved_and_retries(device)
        usage = self.usage(device)
        notes, self._unsent = self._unsent, []
        if (sizes := self._workspaces.sizes(device)) != self._devices[device]["workspaces"]:
            self._devices[device] = self._devices[device] | {"workspaces": sizes}
            notes.append(rows.DeviceRow(device, self._devices[device]))
        total = self._devices[device]["total_memory"] or 0
        if (more := retries - self._retries.get(device, retries)) > 0:
            notes.append(rows.Retries(now, more))
        self._retries[device] = retries
        # If PyTorch reserved or released memory while the driver was asked, the two figures do not belong together.
        if self.allocator.reserved_and_retries(device)[0] != reserved:
            self._driver_due = 0
            return notes
        fraction = self.allocator.memory_fraction(device)
        limit = round(fraction * total) if fraction < 1 else None
        available = _available_on_host() if self._devices[device]["integrated"] else None
        values = usage.total or total, usage.used, reserved, usage.own, usage.others, limit, available
        if self._changed(("driver", device), values):
            notes.append(rows.DriverSample(device, now, *values))
        return notes

    def _pinned_counters(self) -> dict[str, Any]:
        return self._torch.cuda.host_memory_stats_as_nested_dict() if self._torch.cuda.is_initialized() else {}

    def _sample_pinned(self, now: int, mirror: Mirror) -> list[Note]:
        counters = self._pinned_counters()
        old_names = "reserved_bytes" in counters  # `allocated_bytes` changed its meaning after torch 2.8.
        held = counters["reserved_bytes" if old_names else "allocated_bytes"]
        blocks = counters["segment" if old_names else "allocations"]["current"]
        if self._torch.__version__ >= "2.14":  # Earlier versions count the bytes in use wrongly.
            in_use = counters["active_bytes"]["current"]
        elif self._saw_every_pin or not held["current"]:
            in_use = mirror[PINNED].totals.allocated if PINNED in mirror else 0
        else:
            in_use = None
        # torch's peak covers the life of the process. Only if it has risen was it reached since the last sample.
        peak = held["peak"] if self._held_peak is not None and held["peak"] > self._held_peak else held["current"]
        self._held_peak = held["peak"]
        pin_ns = counters["host_alloc_time"]["total"] * 1000
        values = held["current"], in_use, blocks, counters["num_host_alloc"], pin_ns
        changed = self._changed("pinned", values) or peak > held["current"]
        return [rows.PinnedSample(now, *values, peak)] if changed else []
