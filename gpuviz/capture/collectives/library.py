"""Builds and loads shim/collectives.cpp. It is slow to compile, so this is done only for a job with a process group."""

from __future__ import annotations

import functools
from ctypes import c_bool, c_char_p, c_int, c_void_p
from pathlib import Path
from types import ModuleType, SimpleNamespace

from gpuviz.capture.native import build, libraries, toolchain
from gpuviz.capture.torch_build import has_gpu_support
from gpuviz.terminal import say

SOURCES = Path(__file__).parent / "shim"
# The library's soname, under which NCCL is told to load it as a plugin. No file has this name, so it is found only in a
# process that has loaded the library already. A child that inherits the setting, but does not record, loads nothing.
PLUGIN_NAME = "libgpuviz-nccl.so"

# The virtual methods of c10d::Work that shim/host_work.h forwards.
_FORWARDED = {
    "isCompleted", "isSuccess", "exception", "sourceRank", "result", "synchronize", "wait", "blockCurrentStream",
    "abort", "getFuture", "getFutureResult", "getDuration", "getSequencenumber", "getTimeout", "getCompletionKey",
    "hasFutureResult",
}  # fmt: skip
_FUNCTIONS: libraries.Signatures = {
    "collectives_start": (libraries.ERROR, c_void_p, c_bool, c_bool, c_bool, c_bool),
    "collectives_stop": (None,),
    "collectives_catch_up": (None,),
    "group_created": (None, c_char_p, c_char_p),
    "group_aborted": (None, c_char_p),
    "coalescing": (None, c_int),
    "count_capture": (None, c_int),
    "watch_symmetric_memory": (libraries.ERROR,),
    "inside_torch": (None, c_int),
    # Only a build for a GPU has the rest.
    "graph_begins": (c_void_p,),
    "graph_ends": (c_int, c_void_p),
    "graph_freed": (None, c_void_p),
    "replay_begins": (None, c_void_p),
    "replay_ends": (None, c_bool),
    "plugin_listen": (c_bool, c_bool),
}
_QUICK_FUNCTIONS: libraries.Signatures = {"missed_a_graph": (c_bool,), "plugin_was_passed_over": (c_bool,)}


def _compile(torch: ModuleType, scratch: Path, library: Path) -> str:
    compiling, linking = build.torch_flags(torch)
    c10d = build.torch_headers(torch) / "torch/csrc/distributed/c10d"
    compiling += ["-O1", "-DUSE_DISTRIBUTED", *build.forwarding_flags(c10d / "Work.hpp", "Work", _FORWARDED, "WORK")]
    backends = []
    name, backend = ("amdhip64", "torch_hip") if torch.version.hip else ("cudart", "torch_cuda")
    if has_gpu_support(torch):
        linking += build.runtime_flags(torch) or [f"-l{name}"]
        headers = {"-DGPUVIZ_NCCL": "ProcessGroupNCCL.hpp", "-DGPUVIZ_NCCL2": "nccl2/WorkNCCL.hpp"}
        backends = [flag for flag, header in headers.items() if (c10d / header).exists()]
    command: list[str | Path] = [SOURCES / "collectives.cpp", *compiling, "-o", library, *linking]
    command += [f"-Wl,-soname,{PLUGIN_NAME}", "-ldl"]
    if backends:
        private = [*backends, "-DUSE_C10D_NCCL", "-fno-access-control", f"-idirafter{SOURCES / 'include'}"]
        try:
            return build.run_compiler([*command, *private, f"-l{backend}"])
        except build.CompileError as error:
            if toolchain.machine_fault(str(error)):  # A lesser library would stay in the cache for good.
                raise
            printed = str(error) + build.run_compiler(command)  # If this fails too, NCCL was not the cause.
            missing = toolchain.missing_header(str(error), is_rocm=bool(torch.version.hip))
            cause = missing.cause if missing else "the hooks do not compile with this torch's NCCL backend"
            say(f"{cause}, so asynchronous collectives get estimated times")
            return printed
    return build.run_compiler(command)


def path(torch: ModuleType) -> Path:
    sources = [*SOURCES.rglob("*"), *build.SOURCES.rglob("*.h"), Path(__file__)]
    return build.cached(torch, "collective hooks", sources, _compile)


@functools.cache
def load(torch: ModuleType) -> SimpleNamespace:
    return libraries.load(path(torch), holding_gil=_QUICK_FUNCTIONS, releasing_gil=_FUNCTIONS)
