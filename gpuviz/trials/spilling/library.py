"""Builds and loads segments.cpp."""

from __future__ import annotations

import ctypes
import functools
from ctypes import c_bool, c_int, c_size_t, c_void_p
from pathlib import Path
from types import ModuleType, SimpleNamespace

from gpuviz.capture.native import build, libraries

_SOURCE = Path(__file__).with_name("segments.cpp")


class HostUse(ctypes.Structure):
    _fields_ = (("now", ctypes.c_uint64), ("most", ctypes.c_uint64), ("since", ctypes.c_int64))


_FUNCTIONS: libraries.Signatures = {
    "start": (c_bool,),
    "stop": (None,),
    "adopt": (None, c_void_p, c_size_t, c_int),
    "set_device_limit": (None, c_int, c_size_t),
    "set_host_limit": (None, c_size_t),
    "set_headroom": (None, c_size_t),
    "count_open_pools": (None, c_int),
    "hide_total": (None, c_bool),
    "host_use": (None, ctypes.POINTER(HostUse)),
    "is_on_host": (c_bool, c_void_p),
    "room": (c_size_t, c_int),
}


def _compile(torch: ModuleType, scratch: Path, library: Path) -> str:
    return build.run_compiler(["-std=c++20", "-shared", f"-I{build.SOURCES}", _SOURCE, "-o", library, "-ldl"])


def path(torch: ModuleType) -> Path:
    return build.cached(torch, "spilling library", [_SOURCE, build.SOURCES / "import_tables.h"], _compile)


@functools.cache
def load(torch: ModuleType) -> SimpleNamespace:
    return libraries.load(path(torch), holding_gil={}, releasing_gil=_FUNCTIONS)
