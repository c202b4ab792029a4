"""Facts that have no event and must be polled: the driver's totals, pinned counters and settings."""

from __future__ import annotations

import contextlib
import os
import platform
import sysconfig
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

from ..core import PINNED
from ..session.mirror import Mirror
from ..session.notes import Row
from ..units import SECOND
from . import clock
from .counters import PythonCounters
from .driver import AmdDriver, NvidiaDriver, Usage
from .native import Tracker

_DRIVER_PERIOD = SECOND


def _settings_variable(torch: ModuleType) -> str:
    """The one that is set, since it would win over the others; else the name that this torch prefers."""
    names = ["PYTORCH_CUDA_ALLOC_CONF", *["PYTORCH_HIP_ALLOC_CONF"] * bool(torch.version.hip)]
    names += ["PYTORCH_ALLOC_CONF"] * (torch.__version__ >= "2.11.dev0")
    return next((name for name in names if name in os.environ), names[-1])


def describe_libraries(torch: ModuleType) -> list[Row]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    versions |= {"cuda": torch.version.cuda, "hip": torch.version.hip}
    with contextlib.suppress(metadata.PackageNotFoundError):
        versions["gpuviz"] = metadata.version("gpuviz")
    with contextlib.suppress(Exception):
        versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    folders = {
        "torch": str(Path(str(torch.__file__)).parent),
        "stdlib": sysconfig.get_paths()["stdlib"],
        "gpuviz": str(Path(__file__).parent.parent),
    }
    facts = {"versions": versions, "folders": folders, "settings_variable": _settings_variable(torch)}
    return [["info", *fact] for fact in facts.items()]


def _describe_device(torch: ModuleType, device: int) -> dict[str, Any]:
    properties = torch.cuda.get_device_properties(device)
    return {
        "name": properties.name,
        "total_memory": properties.total_memory,
        "capability": f"{properties.major}.{properties.minor}",
        "multiprocessors": properties.multi_processor_count,
        "uuid": str(properties.uuid),
        "pci": [getattr(properties, f"pci_{part}_id", None) for part in ("domain", "bus", "device")],
    }


class Sampler:
    def __init__(self, torch: ModuleType, allocator: Tracker | PythonCounters) -> None:
        self._torch, self.allocator = torch, allocator
        self._driver: AmdDriver | NvidiaDriver | None = None
        self._unsent: list[Row] = []
        self._devices: dict[int, dict[str, Any]] = {}
        self._last: dict[Any, Any] = {}
        self._retries: dict[int, int] = {}
        self._driver_due = 0
        self._held_peak: int | None = None
        # Blocks pinned before we began could be freed unseen.
        self._saw_every_pin = allocator.watch_pinned() and not self._pinned_counters().get("num_host_alloc")

    def close(self) -> None:
        if self._driver:
            self._driver.close()

    def forget(self) -> None:
        """Report everything again, for a recording that has just begun."""
        self._last, self._driver_due, self._held_peak = {}, 0, None

    def _changed(self, key: Any, value: Any) -> bool:
        changed, self._last[key] = self._last.get(key) != value, value
        return changed

    def sample(self, mirror: Mirror, *, urgent: bool) -> list[Row]:
        if not self._torch.cuda.is_initialized():
            return []
        now = clock.now()
        rows = self._sample_pinned(now, mirror)
        if self._changed("every pin", self._saw_every_pin):
            rows.append(["info", "saw_every_pin", self._saw_every_pin])
        if self._changed("settings", settings := self.allocator.settings()):
            rows.append(["settings", now, settings])
        due = urgent or now >= self._driver_due
        if due:
            self._driver_due = now + _DRIVER_PERIOD
        for device, replay in mirror.items():  # only devices in use, so that none gains a context
            if device >= 0 and (self._changed(("reserved", device), replay.totals.reserved) or due):
                rows += self._sample_device(now, device)
        return rows

    def usage(self, device: int) -> Usage:
        if self._driver is None:
            self._driver = AmdDriver() if self._torch.version.hip else NvidiaDriver()
            self._unsent.append(["info", "driver", self._driver.version])
        if device not in self._devices:
            self._devices[device] = _describe_device(self._torch, device)
            self._unsent.append(["devices", device, self._devices[device]])
        return self._driver.usage(self._devices[device])

    def _sample_device(self, now: int, device: int) -> list[Row]:
        reserved, retries = self.allocator.reserved_and_retries(device)
        usage = self.usage(device)
        rows, self._unsent = self._unsent, []
        total = self._devices[device]["total_memory"]
        if (more := retries - self._retries.get(device, retries)) > 0:
            rows.append(["retries", now, more])
        self._retries[device] = retries
        # If it moved meanwhile, the difference would not be what is outside PyTorch.
        if self.allocator.reserved_and_retries(device)[0] != reserved:
            self._driver_due = 0
            return rows
        fraction = self.allocator.memory_fraction(device)
        limit = round(fraction * total) if fraction < 1 else None
        values = [usage.total or total, usage.used, reserved, usage.own, usage.others, limit]
        return [*rows, ["driver", device, now, *values]] if self._changed(("driver", device), values) else rows

    def _pinned_counters(self) -> dict[str, Any]:
        return self._torch.cuda.host_memory_stats_as_nested_dict() if self._torch.cuda.is_initialized() else {}

    def _sample_pinned(self, now: int, mirror: Mirror) -> list[Row]:
        counters = self._pinned_counters()
        old_names = "reserved_bytes" in counters  # `allocated_bytes` changed its meaning after 2.8
        held = counters["reserved_bytes" if old_names else "allocated_bytes"]
        blocks = counters["segment" if old_names else "allocations"]["current"]
        if self._torch.__version__ >= "2.14":  # earlier in-use counters are wrong
            in_use = counters["active_bytes"]["current"]
        elif self._saw_every_pin or not held["current"]:
            in_use = mirror[PINNED].totals.allocated if PINNED in mirror else 0
        else:
            in_use = None
        # torch's peak covers the whole process, so only a rise is ours.
        peak = held["peak"] if self._held_peak is not None and held["peak"] > self._held_peak else held["current"]
        self._held_peak = held["peak"]
        values = [
            held["current"],
            in_use,
            blocks,
            counters["num_host_alloc"],
            counters["host_alloc_time"]["total"] * 1000,
        ]
        return [["pinned", now, *values, peak]] if self._changed("pinned", values) or peak > held["current"] else []
