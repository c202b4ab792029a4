"""The Python interface to the compiled tracker, whose C functions are in shim/shim.cpp."""

from __future__ import annotations

import ctypes
import functools
import gc
import json
import threading
from ctypes import POINTER, c_bool, c_char_p, c_double, c_int, c_int64, c_size_t, c_uint64, c_ulong, c_void_p, py_object
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from gpuviz.capture import clock, process_changes
from gpuviz.capture.torch_internals import TrackedObjects, tracked_objects
from gpuviz.core import EVENT
from gpuviz.core.array_types import Events
from gpuviz.diagnostics import log
from gpuviz.session.tables.rows import Note, encode
from gpuviz.session.tables.transfers import Transfer
from gpuviz.terminal import say

from . import libraries
from .build import build
from .libraries import ERROR
from .switches import Switches

RING_SLOTS = 1 << 20
BATCH_EVENTS = 1 << 17
_MAX_UNNAMED_MODULES = 4096
_BATCH_TRANSFERS = 1024


class _TorchObjects(ctypes.Structure):
    _fields_ = tuple((name, py_object) for name in TrackedObjects._fields)


# These use Python objects, or are so quick that taking the GIL back would cost more than the call.
_HOLDING_GIL: libraries.Signatures = {
    "init": (ERROR, POINTER(_TorchObjects), c_uint64),
    "start": (ERROR, c_int64, c_ulong, POINTER(Switches)),
    "stop": (ERROR,),
    "watch_code_deaths": (c_bool, c_bool),
    "install_terminate_handler": (None,),
    "remove_terminate_handler": (c_bool,),
    "time_steps": (c_char_p,),
    "debug_lines": (c_char_p,),
    "gc_callback": (py_object,),
    "services": (c_void_p,),
    "note": (None, c_char_p),
    "dropped_notes": (c_uint64,),
    "end_step": (None,),
    "watch_transfers": (c_bool,),
    "take_transfers": (c_size_t, c_void_p, c_size_t, c_bool),
    "make_own_calls": (None, c_bool),
    "sample_line": (None,),
    "in_use": (ERROR, c_int, POINTER(c_int64), POINTER(c_int64)),
    "name_module": (None, py_object),
    "forget_module": (None, c_void_p),
    "unnamed_modules": (c_size_t, c_void_p, c_size_t),
    "models": (py_object,),
    "numbered_modules": (py_object,),
    "modules_in_heap": (py_object, py_object),
    "number_rest": (None, py_object),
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


class _Services(ctypes.Structure):
    """The start of the table in shim/services.h."""

    _fields_ = (("recording", c_void_p), ("now", c_void_p), ("owner", ctypes.PYFUNCTYPE(ctypes.c_uint32)))


class Batch(NamedTuple):
    events: Events
    journal: list[list[Any]]  # Notes and collective calls, as JSON rows.
    position: int  # The position in the ring after the last event.


class Tracker:
    def __init__(self, torch: ModuleType) -> None:
        self._native = libraries.load(build(torch), holding_gil=_HOLDING_GIL, releasing_gil=_RELEASING_GIL)
        self.watches_device = False
        self._switches = Switches()
        self._applied: list[str] = []  # The rows of process_changes.CHANGES that are in force.
        self._buffer = np.empty(BATCH_EVENTS, EVENT)
        self._transfers = np.empty((_BATCH_TRANSFERS, len(Transfer._fields)), np.int64)
        self._gc_callback = self._native.gc_callback()
        self._native.init(_TorchObjects(*tracked_objects(torch)), RING_SLOTS)

    def start(self) -> None:
        switches = self._switches = Switches.from_environment()
        if switches.code_dealloc and not self._native.watch_code_deaths(True):
            say("Python stacks are not recorded: other tools have taken all of Python's code watchers")
            switches.code_dealloc = False
        self._native.start(clock.boot_to_unix, threading.main_thread().ident or 0, switches)
        for name in ("operator_callbacks", "import_tables", "code_dealloc", "module_references", "heartbeat"):
            if getattr(switches, name):
                self._note_applied(name)
        if not process_changes.is_off("line_samples"):
            self._note_applied("line_samples")
        if self._gc_callback not in gc.callbacks and not process_changes.is_off("gc_callback"):
            gc.callbacks.append(self._gc_callback)
            self._note_applied("gc_callback")

    def stop(self) -> None:
        if self._gc_callback in gc.callbacks:
            gc.callbacks.remove(self._gc_callback)
        self._native.stop_heartbeat()
        self._native.stop()
        self._native.stop_timing_steps()
        was_removed = {
            "code_dealloc": self._native.watch_code_deaths(False),
            "terminate_handler": self._native.remove_terminate_handler(),
        }
        self.log_debug_lines()
        applied, self._applied = self._applied, []
        for name in applied:
            if was_removed.get(name, True):
                process_changes.undone(name)
            else:
                log.debug("%s stays and only forwards, since another tool has wrapped it", name)

    def _note_applied(self, name: str) -> None:
        if name not in self._applied:
            self._applied.append(name)
            process_changes.applied(name)

    def log_debug_lines(self) -> None:
        for line in self._native.debug_lines().decode().splitlines():
            log.debug("%s", line)

    @property
    def has_heartbeat(self) -> bool:
        return self._switches.heartbeat

    def watch_cpu(self, on: bool) -> bool:
        """Returns False if the job has its own CPU allocator, which cannot be wrapped."""
        if (succeeded := self._native.watch_cpu(on)) and on:
            self._note_applied("cpu_allocator")
        return succeeded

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
        if process_changes.is_off("pinned_allocator") or not self._native.watch_pinned(True):
            return False
        self._note_applied("pinned_allocator")
        return True

    def device_initialised(self) -> bool:
        return hasattr(self._native, "device_initialised") and self._native.device_initialised()

    def attach_device(self) -> None:
        self._native.attach_device()
        self.watches_device = True
        self._time_steps()
        self._watch_transfers()

    def _watch_transfers(self) -> None:
        if off := next(filter(process_changes.is_off, ("transfers", "import_tables")), None):
            log.debug("copies and waits are not recorded: %s", process_changes.why_missing(off))
        elif self._native.watch_transfers():
            self._note_applied("transfers")
        else:
            log.debug("copies and waits are not recorded: this torch's calls to the runtime cannot be redirected")

    def take_transfers(self, *, all_are_wanted: bool) -> list[Transfer]:
        """The sums of copies and waits that are complete. If `all_are_wanted`, those of the unfinished step too."""
        rows: list[Transfer] = []
        while count := self._native.take_transfers(self._transfers.ctypes.data, _BATCH_TRANSFERS, all_are_wanted):
            rows += (Transfer._make(None if f < 0 else f for f in row) for row in self._transfers[:count].tolist())
            if count < _BATCH_TRANSFERS:
                break
        return rows

    def make_own_calls(self, on: bool) -> None:
        """While it is on, the calling thread's copies and waits are not counted."""
        self._native.make_own_calls(on)

    def _time_steps(self) -> None:
        # Events are recorded as redirected calls return, and only a callback shows where the optimizer starts.
        if off := next(filter(process_changes.is_off, ("cuda_events", "import_tables", "operator_callbacks")), None):
            log.debug("steps are not timed: %s", process_changes.why_missing(off))
        elif cause := self._native.time_steps():
            log.debug("steps are not timed: %s", cause.decode())
        else:
            self._note_applied("cuda_events")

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
        if not process_changes.is_off("terminate_handler"):  # Only collectives end a job that way.
            self._native.install_terminate_handler()
            self._note_applied("terminate_handler")
        return self._native.services()

    def current_owner(self) -> int:
        """The owner that an allocation would get if the caller made one now."""
        return int(_Services.from_address(self._native.services()).owner())

    def note(self, *notes: Note) -> None:
        """Add notes to the tracker's journal, which reaches the file even if Python gets stuck right afterwards."""
        for row in encode(notes):
            self._native.note(json.dumps(row).encode())

    def end_step(self) -> None:
        """It is ignored if an optimizer has ended the step already."""
        self._native.end_step()

    def sample_line(self) -> None:
        """Note the main thread's line, if the job is taking steps and is outside its passes."""
        if "line_samples" in self._applied:
            self._native.sample_line()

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

    def numbered_modules(self) -> list[tuple[int, Any]]:
        """Each live module that has a number, after that number."""
        found = ((number, reference()) for number, reference in self._native.numbered_modules())
        return [(number, module) for number, module in found if module is not None]

    def number_rest(self, model: object) -> None:
        """Give a number and a path to whatever in this model has none, since it has not run."""
        self._native.number_rest(model)

    def modules_in_heap(self) -> list[Any]:
        return self._native.modules_in_heap(gc.get_objects)


@functools.cache
def load_tracker(torch: ModuleType) -> Tracker:
    return Tracker(torch)
