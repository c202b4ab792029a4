"""Finds a compiler for gpuviz's native libraries, and says why a build cannot work on this machine."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import NamedTuple

from . import install_commands

GCC_TOOLSETS = Path("/opt/rh")
_LONGEST_PROBE_S = 60
_OLDEST = "g++ 11"
# g++ 10 accepts -std=c++20, but fails here, as it does on torch's headers.
_PROBE = """
#if __cplusplus < 202002L
#error This is not c++20.
#endif
#include <bit>
int probe(float number) { return std::bit_cast<int>(number); }
"""
_TOO_OLD = re.compile(r"error.*(c\+\+20|bit_cast)")
_MISSING_HEADER = re.compile(r"fatal error: '?([^\s:']+)'?:? (?:No such file|file not found)")
_GPU_HEADER = re.compile(r"(crt|nv|hip|hipblas\w*|rccl)/.*|(cuda|cublas|cusparse|cusolver|nccl|rccl)\w*\.h")


class Problem(NamedTuple):
    cause: str
    fix: str

    def __str__(self) -> str:
        return f"{self.cause}. {self.fix}"


class _Choice(NamedTuple):
    command: tuple[str, ...]
    failure: str | None  # What it printed about a small C++20 library, if it could not build that.


def python_headers() -> Path:
    return Path(sysconfig.get_paths()["include"])


def in_english() -> dict[str, str]:
    """The environment for a compiler whose errors are to be recognised."""
    return os.environ | {"LC_ALL": "C"}


def _run(*command: str, source: str = "") -> tuple[int, str]:
    try:
        done = subprocess.run(
            command, input=source.encode(), capture_output=True, env=in_english(), timeout=_LONGEST_PROBE_S
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return 1, str(error)
    return done.returncode, (done.stdout + done.stderr).decode(errors="replace")


def _probed(*command: str) -> _Choice:
    with tempfile.TemporaryDirectory() as folder:
        options = "-std=c++20", "-shared", "-fPIC", "-x", "c++", "-", "-o", f"{folder}/probe.so"
        status, printed = _run(*command, *options, source=_PROBE)
    return _Choice(command, (printed or f"exit status {status}") if status else None)


def _installed() -> list[str]:
    """g++ first, and then those that a package installs under another name or outside the PATH, newest first.

    A Jupyter kernel often runs in a conda environment that has not been activated.
    """
    beside_python = sorted(Path(sys.base_prefix, "bin").glob("*-conda-linux-gnu-g++"))
    numbered = [file for folder in os.get_exec_path() for file in Path(folder).glob("g++-[1-9][0-9]")]
    numbered += GCC_TOOLSETS.glob("gcc-toolset-[1-9][0-9]/root/usr/bin/g++")
    numbered.sort(key=lambda file: re.findall(r"(?:g\+\+|toolset)-(\d+)", str(file))[-1], reverse=True)
    return [found for name in ("g++", *beside_python, *numbered) if (found := shutil.which(str(name)))]


def _given() -> list[str]:
    try:
        return shlex.split(os.environ.get("CXX", ""))
    except ValueError:
        return [os.environ["CXX"]]


def _default() -> _Choice | None:
    """The first compiler that works, or else the first that is installed."""
    tried = []
    for program in _installed():
        tried.append(choice := _probed(program))
        if not choice.failure:
            return choice
    return tried[0] if tried else None


def compiler() -> list[str]:
    if given := _given():
        return given
    choice = _default() if len(installed := _installed()) > 1 else None
    return list(choice.command) if choice else installed or ["g++"]


def version(command: list[str]) -> str:
    status, printed = _run(*command, "-dumpfullversion", "-dumpversion")
    return "" if status else printed.strip()


def _why_unusable(choice: _Choice) -> str:
    name, printed = choice.command[0], choice.failure or ""
    if _TOO_OLD.search(printed):
        return f"{name} is version {version(list(choice.command)) or 'unknown'}, but C++20 needs {_OLDEST} or later"
    if "cc1plus" in printed and "exec" in printed:
        return f"{name} compiles C, but its C++ part is not installed"
    lines = printed.strip().splitlines() or [""]
    return f"{name} cannot build a small C++ library ({next((each for each in lines if 'error' in each), lines[0])})"


def _why_no_compiler() -> str | None:
    """This is about the compilers that are installed, whatever CXX says."""
    if choice := _default():
        return _why_unusable(choice) if choice.failure else None
    return "gcc is installed, but g++ is not" if shutil.which("gcc") else "no C++ compiler is installed"


def _why_not_the_given(given: list[str]) -> str | None:
    if not shutil.which(given[0]):
        return f"CXX is set to {given[0]}, which was not found"
    choice = _probed(*given)
    return f"CXX is set, and {_why_unusable(choice)}" if choice.failure else None


def problem(*, needs_python_headers: bool) -> Problem | None:
    """What keeps every build from working. Its fix is one command, even if two things are missing."""
    cause = _why_not_the_given(given) if (given := _given()) else _why_no_compiler()
    causes, steps = [cause] if cause else [], ["unset CXX"] if cause and given else []
    lacks_headers = needs_python_headers and not (python_headers() / "Python.h").exists()
    causes += [f"Python's headers are not in {python_headers()}"] if lacks_headers else []
    if not causes:
        return None
    lacks_compiler = bool(cause and _why_no_compiler())
    if lacks_compiler or lacks_headers:
        if not (command := install_commands.to_install(compiler=lacks_compiler, python_headers=lacks_headers)):
            needed = [f"{_OLDEST} or later"] * lacks_compiler + ["this Python's headers"] * lacks_headers
            steps.append(f"install {' and '.join(needed)}")
            return Problem(", and ".join(causes), f"To fix that, {' and '.join(steps)}")
        steps.append(command)
    return Problem(", and ".join(causes), f"To fix that, run `{' && '.join(steps)}`")


def machine_fault(printed: str) -> Problem | None:
    """Why a build failed, if the compiler ran out of something. The same build may then work later."""
    if re.search(r"Killed|virtual memory exhausted|out of memory", printed):
        return Problem("the compiler ran out of memory", "Run `gpuviz doctor` once with 2 GiB of free host memory")
    if full := re.search("No space left on device|Disk quota exceeded", printed):
        return Problem(f"a disk is full ({full[0]})", "Free some space, or point TMPDIR and GPUVIZ_CACHE elsewhere")
    return None


def missing_header(printed: str, *, is_rocm: bool) -> Problem | None:
    if not ((found := _MISSING_HEADER.search(printed)) and _GPU_HEADER.fullmatch(header := found[1])):
        return None
    if is_rocm:
        return Problem(f"ROCm's header {header} was not found", "Set ROCM_PATH to a ROCm installation")
    # torch's own wheels bring all of CUDA's headers but those in crt/, which Triton's wheel has.
    fix = "Run `pip install triton`, or set" if header.startswith("crt/") else "Set"
    return Problem(f"CUDA's header {header} was not found", f"{fix} CUDA_HOME to a CUDA toolkit that has it")


def why_it_does_not_load(library: Path, error: str) -> Problem | None:
    if re.search(r"(GLIBCXX|CXXABI)_[\d.]+' not found", error):
        cause = "it was built by a compiler that is newer than the libstdc++ in this process"
        if install_commands.is_conda():
            return Problem(cause, f"To fix that, run `{install_commands.conda('libstdcxx-ng')}`")
        return Problem(cause, "Put that compiler's lib folder on LD_LIBRARY_PATH")
    if "failed to map segment" in error and os.statvfs(library).f_flag & os.ST_NOEXEC:
        return Problem("its file system is mounted noexec", "Set GPUVIZ_CACHE to a folder on another file system")
    return None
