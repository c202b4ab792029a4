"""Compiles gpuviz's native libraries against the user's torch, once, with no CUDA toolkit."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType

from filelock import FileLock

from gpuviz.capture.torch_build import has_gpu_support, torch_folder
from gpuviz.diagnostics import log
from gpuviz.errors import GpuvizError
from gpuviz.paths import PACKAGE, build_folder
from gpuviz.terminal import say

from . import toolchain

SOURCES = Path(__file__).parent / "shim"
LONGEST_BUILD_S = 300
# One of torch's libraries, a function of the runtime that it needs, and how that runtime's file name begins.
_CUDA_RUNTIME = "libc10_cuda.so", "cudaGetDevice", "libcudart"
_HIP_RUNTIME = "libc10_hip.so", "hipGetDevice", "libamdhip64"

# The virtual methods of at::HostAllocator that shim/host.h forwards.
_FORWARDED = {
    "record_event", "empty_cache", "get_stats", "reset_accumulated_stats", "reset_peak_stats",
    "begin_allocate_to_pool", "end_allocate_to_pool", "release_pool",
    "record_history", "is_history_enabled", "get_segments", "get_traces",
    "create_pool", "begin_allocate_current_thread_to_pool", "end_allocate_current_thread_to_pool",
    "get_pool_use_count", "retain_pool", "is_host_mem_pool",
    "record_external_register", "record_external_unregister",
}  # fmt: skip


# It takes torch, a scratch folder and the library to make, and returns the compiler's warnings.
Compile = Callable[[ModuleType, Path, Path], str]


class CompileError(Exception):
    """Holds what the compiler printed."""


class CannotBuild(GpuvizError):
    def __init__(self, title: str, problem: toolchain.Problem) -> None:
        super().__init__(f"the {title} cannot be built: {problem}")
        self.problem = problem


def forwarding_flags(header: Path, name: str, forwarded: set[str], feature: str) -> list[str]:
    """Flags that enable our wrapper for one of torch's classes.

    There are none if the class has a virtual method that the wrapper does not forward, since that would change the job.
    """
    pattern = rf"^(struct|class) TORCH_API {name}\b.*?^}};"
    interface = re.search(pattern, header.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    methods = set(re.findall(r"^\s*virtual [^(]*?(\w+)\(", interface.group(), re.MULTILINE)) if interface else set()
    if not methods or methods - forwarded:
        return []
    return [f"-DGPUVIZ_{feature}", *(f"-DGPUVIZ_HAS_{method}" for method in sorted(methods))]


def cuda_includes(torch: ModuleType) -> list[str]:
    """Find CUDA's headers with no toolkit. Most come with torch's wheels, and the `crt` folder with Triton's."""
    major = torch.version.cuda.split(".")[0]
    sites = dict.fromkeys([torch_folder(torch).parent, *(Path(entry) for entry in sys.path if entry)])
    inside = [
        f"nvidia/cu{major}",
        "nvidia/cuda_runtime",
        "nvidia/nccl",
        "nvidia/cublas",
        "nvidia/cusparse",
        "nvidia/cusolver",
    ]
    folders = [site / folder / "include" for folder in [*inside, "triton/backends/nvidia"] for site in sites]
    folders += [Path(root) / "include" for root in (os.environ.get("CUDA_HOME"), "/usr/local/cuda") if root]
    folders += Path(sys.prefix).glob("targets/*/include")
    return [f"-idirafter{folder}" for folder in folders if folder.is_dir()]


def hip_flags(headers: Path, rocm: Path, version: str) -> list[str]:
    """Flags for ROCm. Newer versions of torch keep CUDA's names there, and older ones rename everything."""
    allocator = headers / "c10/hip/HIPCachingAllocator.h"
    renamed = (
        allocator.exists() and "namespace c10::hip" in allocator.read_text(encoding="utf-8").partition("TraceEntry")[0]
    )
    flags = ["-DGPUVIZ_DEVICE", "-DGPUVIZ_HIP", "-DUSE_ROCM", "-D__HIP_PLATFORM_AMD__", f"-idirafter{rocm / 'include'}"]
    # Without ROCM_VERSION, torch's header always says that expandable segments are off.
    major, minor = (int(number) for number in re.findall(r"\d+", version)[:2])
    flags.append(f"-DROCM_VERSION={major * 10000 + minor * 100}")
    return [*flags, "-DGPUVIZ_HIP_NAMES"] if renamed else flags


def rocm_folder(torch: ModuleType) -> Path:
    named = [Path(os.environ[name]) for name in ("ROCM_PATH", "ROCM_HOME", "HIP_PATH") if os.environ.get(name)]
    site = torch_folder(torch).parent
    # Triton's wheel for AMD has HIP's headers too.
    folders = [*named, Path("/opt/rocm"), site / "_rocm_sdk_core", site / "triton/backends/amd", Path(sys.prefix)]
    return next((folder for folder in folders if (folder / "include/hip/hip_runtime_api.h").exists()), Path("/usr"))


def torch_headers(torch: ModuleType) -> Path:
    """A wheel holds its own headers, and conda-forge's package puts them in the environment's folder."""
    own = torch_folder(torch) / "include"
    return own if (own / "c10").is_dir() else Path(sys.prefix, "include")


def others_headers(*folders: Path) -> list[str]:
    """Flags for headers whose warnings are not ours. Naming /usr/include again would hide the C++ library's own."""
    return [f"-isystem{folder}" for folder in folders if folder != Path("/usr/include")]


def torch_flags(torch: ModuleType) -> tuple[list[str], list[str]]:
    """The flags for compiling, and those for linking, a library against this torch."""
    root, headers = torch_folder(torch), torch_headers(torch)
    compiling = ["-std=c++20", "-shared", *others_headers(headers, headers / "torch/csrc/api/include")]
    compiling.append(f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}")
    linking = [f"-L{root / 'lib'}", f"-Wl,-rpath,{root / 'lib'}", "-lc10", "-ltorch_cpu", "-lpthread"]
    if torch.version.cuda:
        # Without PYTORCH_C10_DRIVER_API_SUPPORTED, torch's header always says that expandable segments are off.
        compiling += ["-DGPUVIZ_DEVICE", "-DPYTORCH_C10_DRIVER_API_SUPPORTED", *cuda_includes(torch)]
        linking.append("-lc10_cuda")
    elif torch.version.hip:
        compiling += hip_flags(headers, rocm_folder(torch), getattr(torch.version, "rocm", None) or torch.version.hip)
        linking.append("-lc10_hip")
    return compiling, linking


def runtime_flags(torch: ModuleType) -> list[str] | None:
    """The flags for linking against the copy of the CUDA or HIP runtime that torch uses, if it is a shared library.

    Other packages load copies and stubs with similar names. A lookup through torch's library sees only what that needs.
    """
    user, function, name = _HIP_RUNTIME if torch.version.hip else _CUDA_RUNTIME
    try:
        address = ctypes.cast(ctypes.CDLL(user, os.RTLD_NOLOAD)[function], ctypes.c_void_p).value or 0
    except (OSError, AttributeError):
        return None
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, *_, file = line.split(maxsplit=5)
        if address in range(*(int(end, 16) for end in span.split("-"))) and (runtime := Path(file)).name.startswith(
            name
        ):
            return [f"-L{runtime.parent}", f"-l:{runtime.name}"]
    return None


def run_compiler(arguments: Sequence[str | Path]) -> str:
    """Returns the warnings. They never fail a build, since a user's compiler may have new ones; they fail a test."""
    options = ["-O2", "-Wall", "-Wextra", "-Wno-error", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", "-fno-plt"]
    command = [*toolchain.compiler(), *options, *map(str, arguments)]
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, env=toolchain.in_english(), timeout=LONGEST_BUILD_S
    )
    printed = (done.stdout + done.stderr).decode(errors="replace")
    if done.returncode:
        raise CompileError(printed)
    return printed


def _compile_tracker(torch: ModuleType, scratch: Path, library: Path) -> str:
    compiling, linking = torch_flags(torch)
    if has_gpu_support(torch):
        header = torch_headers(torch) / "ATen/core/CachingHostAllocator.h"
        compiling += forwarding_flags(header, "HostAllocator", _FORWARDED, "PINNED")
    # Steps are not timed on ROCm, where it is untested that polling an event leaves a graph capture alone.
    if torch.version.cuda and (runtime := runtime_flags(torch)):
        compiling, linking = [*compiling, "-DGPUVIZ_STEP_TIMES"], linking + runtime
    headers, frames = others_headers(toolchain.python_headers()), scratch / "frames.o"
    printed = run_compiler([*headers, "-x", "c", "-c", SOURCES / "stacks/frames.c", "-o", frames])
    return printed + run_compiler([*headers, *compiling, SOURCES / "shim.cpp", frames, "-o", library, *linking])


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def _is_whole(library: Path) -> bool:
    """Check the library against its checksum, since loading a truncated one would kill the process."""
    try:
        return library.with_suffix(".sha256").read_bytes() == _digest(library).encode()
    except OSError:
        return False


@contextlib.contextmanager
def _locked(file: Path) -> Iterator[None]:
    """Keep other processes from doing the same build. If the lock cannot be had, each does its own, which is safe."""
    with contextlib.ExitStack() as stack:
        try:
            with warnings.catch_warnings(action="ignore"):  # filelock warns where there is no flock.
                stack.enter_context(FileLock(file, timeout=LONGEST_BUILD_S))  # A dead process's lock is released.
        except (NotImplementedError, OSError) as error:
            log.debug("building without a lock: %s", error)
        yield


def _why_it_failed(torch: ModuleType, printed: str, output: Path) -> toolchain.Problem:
    if known := toolchain.machine_fault(printed) or toolchain.missing_header(printed, is_rocm=bool(torch.version.hip)):
        return known._replace(cause=f"{known.cause} (see {output})")
    compiler = toolchain.compiler()
    cause = f"{compiler[0]} {toolchain.version(compiler)} failed on it with torch {torch.__version__} (see {output})"
    return toolchain.Problem(cause, "Upgrade gpuviz if this torch is newer, or set CXX to a newer g++")


def _build_in(library: Path, torch: ModuleType, title: str, compile_it: Compile) -> Path:
    if _is_whole(library):
        return library
    library.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with _locked(library.with_suffix(".lock")):
        if _is_whole(library):
            return library
        if problem := toolchain.problem(needs_python_headers=compile_it is _compile_tracker):
            raise CannotBuild(title, problem)
        say(f"building the {title} for torch {torch.__version__}; this happens once and takes about half a minute ...")
        began, output = time.monotonic(), library.with_suffix(".log")
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            built = Path(scratch, library.name)
            try:
                output.write_text(compile_it(torch, Path(scratch), built), encoding="utf-8")
            except CompileError as error:
                output.write_text(str(error), encoding="utf-8")
                raise CannotBuild(title, _why_it_failed(torch, str(error), output)) from None
            library.with_suffix(".sha256").write_text(_digest(built))
            built.replace(library)
        say(f"built in {time.monotonic() - began:.0f} s")
    return library


def _machine() -> list[object]:
    """What a library must match in order to load. One home folder may serve several kinds of machine."""
    system: dict[str, str] = {}
    with contextlib.suppress(OSError):
        system = platform.freedesktop_os_release()  # The release decides the version of libstdc++.
    return [platform.machine(), platform.libc_ver(), system.get("ID"), system.get("VERSION_ID")]


def cached(torch: ModuleType, title: str, sources: Sequence[Path], compile_it: Compile) -> Path:
    """The path of a library for this torch, which is compiled first unless the cache has it.

    What the compiler printed is kept beside it, with the suffix `.log`.
    """
    identity = [torch.__version__, torch.version.git_version, torch.__file__, sys.version, sys.abiflags, *_machine()]
    contents = (source.read_bytes() for source in sorted([*sources, Path(__file__)]) if source.is_file())
    name = (
        f"{title.replace(' ', '-')}-{hashlib.sha256(repr(identity).encode() + b''.join(contents)).hexdigest()[:20]}.so"
    )
    try:
        try:
            return _build_in(build_folder() / name, torch, title, compile_it)
        except OSError as error:
            say(f"cannot write to {build_folder()} ({error.strerror}); set GPUVIZ_CACHE to keep the {title}")
            return _build_in(Path(tempfile.mkdtemp(prefix="gpuviz-"), name), torch, title, compile_it)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise GpuvizError(f"the {title} could not be built: {error}") from error


def build(torch: ModuleType) -> Path:
    return cached(torch, "tracker", [*SOURCES.rglob("*"), PACKAGE / "core/event.h"], _compile_tracker)
