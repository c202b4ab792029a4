"""The Python interface to the compiled tracker, whose C functions are in shim/shim.cpp."""

from __future__ import annotations

import functools
import gc
import json
import threading
from ctypes import POINTER, c_bool, c_char_p, c_double, c_int, c_int64, c_size_t, c_uint64, c_ulong, c_void_p, py_object
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from gpuviz.capture import clock, process_changes
from gpuviz.capture.torch_internals import module_call_code
from gpuviz.core import EVENT
from gpuviz.core.array_types import Events
from gpuviz.session.tables.rows import Note, encode

from . import libraries
from .build import build
from .libraries import ERROR

RING_SLOTS = 1 << 20
BATCH_EVENTS = 1 << 17
_MAX_UNNAMED_MODULES = 4096

# These use Python objects, or are so quick that taking the GIL back would cost more than the call.
_HOLDING_GIL: libraries.Signatures = {
    "init": (ERROR, py_object, py_object, c_uint64),
    "start": (ERROR, c_int64, c_ulong),
    "stop": (ERROR,),
    "gc_callback": (py_object,),
    "services": (c_void_p,),
    "note": (None, c_char_p),
    "dropped_notes": (c_uint64,),
    "end_step": (None,),
    "in_use": (ERROR, c_int, POINTER(c_int64), POINTER(c_int64)),
    "name_module": (None, py_object),
    "forget_module": (None, c_void_p),
    "unnamed_modules": (c_size_t, c_void_p, c_size_t),
    "models": (py_object,),
    "set_shape_mode": (None, c_int),
    "top_up_shape_budget": (None, c_double),
    "watch_operators": (ERROR,),
    "check_last_shapes": (None,),
    "backlog": (c_uint64,),
    "dropping": (c_bool,),
    "failed": (c_bool,),
    "release": (None,),
    "watch_cpu": (c_bool, c_bool),
    "watch_pinned": (c_bool, c_bool),
    "device_initialised": (c_bool,),
    "settings": (c_char_p,),
}
# These may wait for a lock or for the disk.
_RELEASING_GIL: libraries.Signatures = {
    "snapshot": (ERROR,),
    "snapshot_rows": (c_size_t, c_uint64, c_int, c_void_p),
    "take": (ERROR, c_void_p, c_size_t, POINTER(c_size_t), POINTER(c_uint64), POINTER(c_char_p)),
    "add_file": (ERROR, c_int),
    "remove_file": (None, c_int),
    "stop_heartbeat": (None,),
    "catch_up_with_steps": (None,),
    "stop_timing_steps": (None,),
    "attach_device": (ERROR,),
    "check": (ERROR, c_int),
    "counters": (ERROR, c_int, POINTER(c_int64), POINTER(c_int64)),
    "memory_fraction": (ERROR, c_int, POINTER(c_double)),
}


class Batch(NamedTuple):
    events: Events
    journal: list[list[Any]]  # Notes and collective calls, as JSON rows.
    position: int  # The position in the ring after the last event.


class Tracker:
    def __init__(self, torch: ModuleType) -> None:
        self._native = libraries.load(build(torch), holding_gil=_HOLDING_GIL, releasing_gil=_RELEASING_GIL)
        self.watches_device = False
        self._buffer = np.empty(BATCH_EVENTS, EVENT)
        self._gc_callback = self._native.gc_callback()
        self._native.init(torch.nn.Module, module_call_code(torch), RING_SLOTS)

    def start(self) -> None:
        self._native.start(clock.boot_to_unix, threading.main_thread().ident or 0)
        if self._gc_callback not in gc.callbacks and not process_changes.is_off("gc_callback"):
            gc.callbacks.append(self._gc_callback)
            process_changes.applied("gc_callback")

    def stop(self) -> None:
        if self._gc_callback in gc.callbacks:
            gc.callbacks.remove(self._gc_callback)
            process_changes.undone("gc_callback")
        self._native.stop_heartbeat()
        self._native.stop()
        self._native.stop_timing_steps()

    def watch_cpu(self, on: bool) -> bool:
        """Returns False if the job has its own CPU allocator, which cannot be wrapped."""
        return self._native.watch_cpu(on)

    def set_shapes(self, shapes: bool | None) -> None:
        """`shapes` is as for `gpuviz.record`."""
        self._native.set_shape_mode((False, None, True).index(shapes))

    def top_up_shape_budget(self, seconds: float) -> None:
        self._native.top_up_shape_budget(seconds)

    def watch_operators(self) -> None:
        """Begin on the calling thread now. Any other thread begins when it first allocates, and misses that shape."""
        self._native.watch_operators()

    def check_last_shapes(self) -> None:
        """Check the calling thread's last few blocks now, which otherwise happens when it next allocates."""
        self._native.check_last_shapes()

    def watch_pinned(self) -> bool:
        return self._native.watch_pinned(True)

    def device_initialised(self) -> bool:
        return hasattr(self._native, "device_initialised") and self._native.device_initialised()

    def attach_device(self) -> None:
        self._native.attach_device()
        self.watches_device = True

    def snapshot(self) -> None:
        """Put a CUT event in the ring for each device. `snapshot_rows` then gives the device's state at that event."""
        self._native.snapshot()

    def snapshot_rows(self, number: int, device: int) -> Events:
        rows = np.empty(self._native.snapshot_rows(number, device, None), EVENT)
        self._native.snapshot_rows(number, device, rows.ctypes.data)
        return rows

    def check(self, device: int) -> None:
        """Put the allocator's counters in the ring, for replay to compare its totals with."""
        self._native.check(device)

    def reserved_and_retries(self, device: int) -> tuple[int, int]:
        self._native.counters(device, reserved := c_int64(), retries := c_int64())
        return reserved.value, retries.value

    def in_use(self, device: int) -> tuple[int, int]:
        self._native.in_use(device, allocated := c_int64(), reserved := c_int64())
        return allocated.value, reserved.value

    def memory_fraction(self, device: int) -> float:
        self._native.memory_fraction(device, fraction := c_double())
        return fraction.value

    def settings(self) -> str:
        return self._native.settings().decode(errors="replace")

    def services(self) -> int:
        """The address of the table of functions that the collective hooks call (shim/services.h)."""
        return self._native.services()

    def note(self, *notes: Note) -> None:
        """Add notes to the tracker's journal, which reaches the file even if Python gets stuck right afterwards."""
        for row in encode(notes):
            self._native.note(json.dumps(row).encode())

    def end_step(self) -> None:
        """It is ignored if an optimizer has ended the step already."""
        self._native.end_step()

    def catch_up_with_steps(self) -> None:
        """Note the times of the steps that the device has finished. It does not wait for the others."""
        self._native.catch_up_with_steps()

    def dropped_notes(self) -> int:
        """How many rows did not fit in the journal since this was last called."""
        return self._native.dropped_notes()

    def backlog(self) -> int:
        return self._native.backlog()

    def dropping(self) -> bool:
        """Whether the ring has overflowed. A device's events are then dropped until the next snapshot."""
        return self._native.dropping()

    def failed(self) -> bool:
        return self._native.failed()

    def take(self, most: int) -> Batch:
        """The oldest events, which are valid until the next call. They stay in the ring until `release`."""
        count, position, journal = c_size_t(), c_uint64(), c_char_p()
        self._native.take(self._buffer.ctypes.data, min(most, BATCH_EVENTS), count, position, journal)
        rows = json.loads(b"[" + journal.value[:-1] + b"]") if journal.value else []
        return Batch(self._buffer[: count.value], rows, position.value)

    def release(self) -> None:
        self._native.release()

    def add_file(self, descriptor: int) -> None:
        """Have the native thread write heartbeats to this file, and events too whenever Python is stuck."""
        self._native.add_file(descriptor)

    def remove_file(self, descriptor: int) -> None:
        self._native.remove_file(descriptor)

    def unnamed_modules(self) -> dict[int, int]:
        """The `id()` of each module that has run but has no path yet, outermost first, with the `id()` of its class."""
        pairs = (c_size_t * 2 * _MAX_UNNAMED_MODULES)()
        count = self._native.unnamed_modules(pairs, _MAX_UNNAMED_MODULES)
        return {module: kind for module, kind in pairs[:count]}  # noqa: C416 (the pairs are C arrays)

    def name_module(self, module: object) -> None:
        """Give this module and all that it contains their paths."""
        self._native.name_module(module)

    def forget_module(self, address: int) -> None:
        self._native.forget_module(address)

    def models(self) -> list[Any]:
        """The outermost modules that have run and are still alive."""
        return [model for reference in self._native.models() if (model := reference()) is not None]


@functools.cache
def load_tracker(torch: ModuleType) -> Tracker:
    return Tracker(torch)
