"""Builds and loads shim/collectives.cpp. Its headers are slow to compile, so only jobs with a process group do."""

from __future__ import annotations

import ctypes
import functools
from pathlib import Path
from types import ModuleType

from ...errors import GpuvizError, say
from .. import build

SOURCES = Path(__file__).parent / "shim"

# The virtual methods of c10d::Work that shim/host_work.h forwards.
_FORWARDED = {
    "isCompleted", "isSuccess", "exception", "sourceRank", "result", "synchronize", "wait", "blockCurrentStream",
    "abort", "getFuture", "getFutureResult", "getDuration", "getSequencenumber", "getTimeout",
}  # fmt: skip


def _compile(torch: ModuleType, scratch: Path, library: Path) -> None:
    compiling, linking = build.torch_flags(torch)
    c10d = build.torch_folder(torch) / "include/torch/csrc/distributed/c10d"
    compiling += ["-O1", "-DUSE_DISTRIBUTED", *build.forwarding_flags(c10d / "Work.hpp", "Work", _FORWARDED, "WORK")]
    backends = []
    name, backend = ("amdhip64", "torch_hip") if torch.version.hip else ("cudart", "torch_cuda")
    if build.has_gpu_support(torch):
        linking += [f"-L{runtime.parent}", f"-l:{runtime.name}"] if (runtime := _loaded(name)) else [f"-l{name}"]
        headers = {"-DGPUVIZ_NCCL": "ProcessGroupNCCL.hpp", "-DGPUVIZ_NCCL2": "nccl2/WorkNCCL.hpp"}
        backends = [flag for flag, header in headers.items() if (c10d / header).exists()]
    command: list[str | Path] = [SOURCES / "collectives.cpp", *compiling, "-o", library, *linking]
    if backends:
        private = [*backends, "-DUSE_C10D_NCCL", "-fno-access-control", f"-idirafter{SOURCES / 'include'}"]
        try:
            return build.run_compiler([*command, *private, f"-l{backend}"])
        except build.CompileError:
            say("this torch's NCCL backend is unfamiliar, so asynchronous collectives get estimated times")
    return build.run_compiler(command)


def _loaded(library: str) -> Path | None:
    """The copy that torch uses."""
    mapped = (line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines())
    return next((Path(file) for file in mapped if f"/lib{library}" in file), None)


def path(torch: ModuleType) -> Path:
    sources = [*SOURCES.rglob("*"), build.SOURCES / "services.h", Path(__file__)]
    return build.cached(torch, "collective hooks", sources, _compile)


@functools.cache
def load(torch: ModuleType) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(path(torch)))
    except OSError as error:
        raise GpuvizError(f"the collective hooks could not be loaded: {error}") from error
    library.gpuviz_collectives_start.restype = ctypes.c_char_p
    return library
