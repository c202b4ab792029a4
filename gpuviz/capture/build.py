"""Compiles the tracker against the user's torch, once, with no CUDA toolkit."""

from __future__ import annotations

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from types import ModuleType

from filelock import FileLock, Timeout

from ..errors import GpuvizError, say
from ..paths import build_folder

SOURCES = Path(__file__).parent / "shim"
LONGEST_BUILD_S = 300

# The virtual methods of at::HostAllocator that shim/host.h forwards.
_FORWARDED = {
    "record_event", "empty_cache", "get_stats", "reset_accumulated_stats", "reset_peak_stats",
    "begin_allocate_to_pool", "end_allocate_to_pool", "release_pool",
    "record_history", "is_history_enabled", "get_segments", "get_traces",
    "record_external_register", "record_external_unregister",
}  # fmt: skip


def _pinned_flags(include: Path) -> list[str]:
    """Wrap the pinned allocator only if no method would be left unforwarded, which would change the job."""
    header = (include / "ATen/core/CachingHostAllocator.h").read_text(encoding="utf-8")
    interface = re.search(r"^struct TORCH_API HostAllocator\b.*?^};", header, re.DOTALL | re.MULTILINE)
    methods = set(re.findall(r"^\s*virtual [^(]*?(\w+)\(", interface.group(), re.MULTILINE)) if interface else set()
    if not methods or methods - _FORWARDED:
        return []
    return ["-DGPUVIZ_PINNED", *(f"-DGPUVIZ_HAS_{method}" for method in sorted(methods))]


def cuda_includes(torch: ModuleType) -> list[str]:
    """The runtime's headers come with torch's wheels; the `crt` folder that they need comes with Triton's."""
    major = torch.version.cuda.split(".")[0]
    sites = [Path(str(torch.__file__)).parent.parent, *(Path(entry) for entry in sys.path if entry)]
    inside = (f"nvidia/cu{major}/include", "nvidia/cuda_runtime/include", "triton/backends/nvidia/include")
    folders = [site / folder for folder in inside for site in dict.fromkeys(sites)]
    folders += [Path(root) / "include" for root in (os.environ.get("CUDA_HOME"), "/usr/local/cuda") if root]
    folders += Path(sys.prefix).glob("targets/*/include")
    return [f"-idirafter{folder}" for folder in folders if folder.is_dir()]


def _flags(torch: ModuleType) -> tuple[list[str], list[str]]:
    """For compiling and for linking."""
    root = Path(str(torch.__file__)).parent
    compiling = [f"-I{root / 'include'}", f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
    linking = [f"-L{root / 'lib'}", f"-Wl,-rpath,{root / 'lib'}", "-lc10", "-ltorch_cpu", "-lpthread"]
    if torch.version.cuda:
        # Without the second, the header would answer that expandable segments are off.
        compiling += ["-DGPUVIZ_DEVICE", "-DPYTORCH_C10_DRIVER_API_SUPPORTED"]
        compiling += cuda_includes(torch) + _pinned_flags(root / "include")
        linking.append("-lc10_cuda")
    return compiling, linking


def _compile(torch: ModuleType, library: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "g++")
    if not shutil.which(compiler[0]):
        raise GpuvizError(f"the tracker needs a C++ compiler, and {compiler[0]} was not found; install g++")
    python = Path(sysconfig.get_paths()["include"])
    if not (python / "Python.h").exists():
        raise GpuvizError(f"the tracker needs Python's headers, which are not in {python}; install python3-dev")
    compiling, linking = _flags(torch)
    common = [*compiler, "-O2", "-w", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", f"-I{python}"]
    log = library.with_suffix(".log")
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        frames, built = Path(scratch, "frames.o"), Path(scratch, library.name)
        for arguments in (
            ["-x", "c", "-c", SOURCES / "frames.c", "-o", frames],
            ["-std=c++20", "-shared", *compiling, SOURCES / "shim.cpp", frames, "-o", built, *linking],
        ):
            done = subprocess.run(
                [*common, *map(str, arguments)], stdin=subprocess.DEVNULL, capture_output=True, timeout=LONGEST_BUILD_S
            )
            if done.returncode:
                log.write_bytes(done.stdout + done.stderr)
                raise GpuvizError(f"the tracker did not compile against torch {torch.__version__}; see {log}")
        library.with_suffix(".sha256").write_text(_digest(built))
        built.replace(library)


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def _is_whole(library: Path) -> bool:
    """Loading a truncated library would kill the process."""
    try:
        return library.with_suffix(".sha256").read_bytes() == _digest(library).encode()
    except OSError:
        return False


def _name(torch: ModuleType) -> str:
    identity = [torch.__version__, torch.version.git_version, torch.__file__, sys.version, sys.abiflags]
    sources = [*sorted(SOURCES.glob("*.[ch]*")), SOURCES.parent.parent / "core/event.h", Path(__file__)]
    digest = hashlib.sha256(repr(identity).encode() + b"".join(source.read_bytes() for source in sources))
    return f"tracker-{digest.hexdigest()[:20]}.so"


def _build_in(folder: Path, torch: ModuleType) -> Path:
    library = folder / _name(torch)
    if _is_whole(library):
        return library
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock"), timeout=LONGEST_BUILD_S):  # the kernel frees a dead process's lock
        if not _is_whole(library):
            say(f"building the tracker for torch {torch.__version__}; this happens once and takes about 15 s ...")
            began = time.monotonic()
            _compile(torch, library)
            say(f"built in {time.monotonic() - began:.0f} s")
    return library


def build(torch: ModuleType) -> Path:
    try:
        try:
            return _build_in(build_folder(), torch)
        except Timeout:
            raise
        except OSError as error:
            say(f"cannot write to {build_folder()} ({error.strerror}); set GPUVIZ_CACHE to keep the tracker")
            return _build_in(Path(tempfile.mkdtemp(prefix="gpuviz-")), torch)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise GpuvizError(f"the tracker could not be built: {error}") from error
