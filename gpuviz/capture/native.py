"""The compiled tracker (shim/shim.cpp), as Python calls it."""

from __future__ import annotations

import ctypes
import functools
import gc
import json
import threading
from ctypes import byref, c_bool, c_char_p, c_double, c_int, c_int64, c_size_t, c_uint64, c_ulong, c_void_p, py_object
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from ..core import EVENT, Rows
from ..errors import GpuvizError
from ..session.notes import Row
from . import clock
from .build import build

RING_SLOTS = 1 << 20
BATCH_EVENTS = 1 << 17
_MAX_STRANGERS = 4096


class Batch(NamedTuple):
    events: Rows
    notes: list[Row]
    position: int


class Tracker:
    def __init__(self, torch: ModuleType) -> None:
        path = str(build(torch))
        try:
            # Quick calls keep the GIL, since getting it back costs more than they do.
            self._holding, self._releasing = ctypes.PyDLL(path), ctypes.CDLL(path)
        except OSError as error:
            raise GpuvizError(f"the tracker could not be loaded: {error}") from error
        self.has_device = hasattr(self._holding, "gpuviz_attach_device")
        self._buffer = np.empty(BATCH_EVENTS, EVENT)
        self._gc_callback = self._quick("gc_callback", py_object)
        module = torch.nn.Module
        self._check(
            self._quick(
                "init", c_char_p, py_object(module), py_object(module._call_impl.__code__), c_uint64(RING_SLOTS)
            )
        )

    def _quick(self, name: str, returns: Any, *arguments: Any) -> Any:
        function = getattr(self._holding, f"gpuviz_{name}")
        function.restype = returns
        return function(*arguments)

    def _slow(self, name: str, returns: Any, *arguments: Any) -> Any:
        function = getattr(self._releasing, f"gpuviz_{name}")
        function.restype = returns
        return function(*arguments)

    @staticmethod
    def _check(error: bytes | None) -> None:
        if error is not None:
            raise GpuvizError(error.decode(errors="replace").partition("\n")[0])

    def start(self) -> None:
        main_thread = c_ulong(threading.main_thread().ident or 0)
        self._check(self._quick("start", c_char_p, c_int64(clock.boot_to_unix), main_thread))
        if self._gc_callback not in gc.callbacks:
            gc.callbacks.append(self._gc_callback)

    def stop(self) -> None:
        if self._gc_callback in gc.callbacks:
            gc.callbacks.remove(self._gc_callback)
        self._slow("stop_heartbeat", None)
        self._check(self._quick("stop", c_char_p))

    def watch_cpu(self, on: bool) -> bool:
        return self._quick("watch_cpu", c_bool, c_bool(on))

    def watch_pinned(self) -> bool:
        return self._quick("watch_pinned", c_bool, c_bool(True))

    def device_initialised(self) -> bool:
        return self.has_device and self._quick("device_initialised", c_bool)

    def attach_device(self) -> None:
        self._check(self._slow("attach_device", c_char_p))

    def snapshot(self) -> None:
        """Leaves a cut in the ring for each device; `snapshot_rows` gives the state at that cut."""
        self._check(self._slow("snapshot", c_char_p))

    def snapshot_rows(self, number: int, device: int) -> Rows:
        key = c_uint64(number), c_int(device)
        rows = np.empty(self._slow("snapshot_rows", c_size_t, *key, None), EVENT)
        self._slow("snapshot_rows", c_size_t, *key, c_void_p(rows.ctypes.data))
        return rows

    def check(self, device: int) -> None:
        self._check(self._slow("check", c_char_p, c_int(device)))

    def reserved_and_retries(self, device: int) -> tuple[int, int]:
        reserved, retries = c_int64(), c_int64()
        self._check(self._slow("counters", c_char_p, c_int(device), byref(reserved), byref(retries)))
        return reserved.value, retries.value

    def services(self) -> c_void_p:
        return c_void_p(self._quick("services", c_void_p))

    def note(self, row: str) -> None:
        self._quick("note", None, row.encode())

    def dropped_notes(self) -> int:
        """Since the last call."""
        return self._quick("dropped_notes", c_uint64)

    def memory_fraction(self, device: int) -> float:
        fraction = c_double()
        self._check(self._slow("memory_fraction", c_char_p, c_int(device), byref(fraction)))
        return fraction.value

    def settings(self) -> str:
        return self._quick("settings", c_char_p).decode(errors="replace")

    def backlog(self) -> int:
        return self._quick("backlog", c_uint64)

    def dropping(self) -> bool:
        return self._quick("dropping", c_bool)

    def failed(self) -> bool:
        return self._quick("failed", c_bool)

    def take(self, most: int) -> Batch:
        """The oldest events, valid until the next call. They stay queued until `release`."""
        count, position, journal = c_size_t(), c_uint64(), c_char_p()
        buffer, room = c_void_p(self._buffer.ctypes.data), c_size_t(min(most, BATCH_EVENTS))
        self._check(self._slow("take", c_char_p, buffer, room, byref(count), byref(position), byref(journal)))
        rows = json.loads(b"[" + journal.value[:-1] + b"]") if journal.value else []
        return Batch(self._buffer[: count.value], rows, position.value)

    def release(self) -> None:
        self._quick("release", None)

    def add_file(self, descriptor: int) -> None:
        self._check(self._slow("add_file", c_char_p, c_int(descriptor)))

    def remove_file(self, descriptor: int) -> None:
        self._slow("remove_file", None, c_int(descriptor))

    def strangers(self) -> dict[int, int]:
        """Addresses of modules that were seen running and have no path yet, outermost first, and of their classes."""
        pairs = (c_size_t * 2 * _MAX_STRANGERS)()
        count = self._quick("strangers", c_size_t, pairs, c_size_t(_MAX_STRANGERS))
        return {module: kind for module, kind in pairs[:count]}  # noqa: C416 (the pairs are C arrays)

    def models(self) -> list[Any]:
        """The outermost modules that have run and are still alive."""
        return [model for reference in self._quick("models", py_object) if (model := reference()) is not None]

    def adopt(self, module: object) -> None:
        self._quick("adopt", None, py_object(module))

    def give_up_on(self, address: int) -> None:
        self._quick("give_up_on", None, c_size_t(address))


@functools.cache
def load(torch: ModuleType) -> Tracker:
    return Tracker(torch)
