"""The core, and the parts of the shim that need no torch, under the sanitizers. Each is a program of its own."""

import json
import platform
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from processes import ROOT, missing

HERE = Path(__file__).parent
MEMORY, THREADS = "address,undefined", "thread"
_DESCRIBE = "import json, sys, sysconfig; print(json.dumps(sysconfig.get_config_vars() | {'home': sys.base_prefix}))"


def compile_with(sanitizer, *arguments):
    if not shutil.which("g++"):
        missing("g++")
    flags = ["-O1", "-g1", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-D_GLIBCXX_ASSERTIONS", "-pthread"]
    subprocess.run(["g++", *flags, f"-I{ROOT / 'gpuviz'}", *arguments], check=True)


def assert_sound(*command, **environment):
    # Older sanitizers cannot map their shadow memory under a new kernel's address randomisation.
    fixed = ["setarch", platform.machine(), "-R"]
    launcher = fixed if shutil.which("setarch") and not subprocess.run([*fixed, "true"]).returncode else []
    environment["ASAN_OPTIONS"] = "detect_leaks=0"
    done = subprocess.run([*launcher, *command], capture_output=True, text=True, env=environment)
    assert (done.returncode, done.stdout, done.stderr) == (0, "sound\n", ""), done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("sanitizer", [MEMORY, THREADS])
@pytest.mark.parametrize("program", ["ring_stress", "core_stress", "launches_stress"])
def test_no_sanitizer_objects(tmp_path, program, sanitizer):
    compile_with(sanitizer, "-std=c++20", HERE / f"{program}.cpp", "-o", tmp_path / program)
    assert_sound(tmp_path / program)


@pytest.mark.slow
@pytest.mark.parametrize("sanitizer", [MEMORY, THREADS])
def test_the_trackers_small_parts(tmp_path, sanitizer):
    program, headers = tmp_path / "parts_stress", f"-isystem{sysconfig.get_paths()['include']}"
    compile_with(sanitizer, "-std=c++20", "-O0", headers, HERE / "parts_stress.cpp", "-o", program, "-ldl")
    callers = {"libc10_cuda.so": "-Wl,-z,lazy", "libread_only.so": "-Wl,-z,now,-z,relro", "libno_plt.so": "-fno-plt"}
    for name, flag in callers.items():
        subprocess.run(["gcc", "-shared", "-fPIC", flag, HERE / "caller.c", "-o", tmp_path / name], check=True)
    assert_sound(program, *(tmp_path / name for name in callers))


class Embedding:
    """What it takes to put a Python inside a program."""

    def __init__(self, version=None):
        if version and not shutil.which("uv"):
            missing("uv")
        python = (
            ["uv", "run", "--quiet", "--no-project", "--python", version, "python"] if version else [sys.executable]
        )
        found = json.loads(subprocess.check_output([*python, "-c", _DESCRIBE]))
        self.home, self.headers = found["home"], f"-isystem{found['INCLUDEPY']}"
        self.linking = [f"-L{found['LIBDIR']}", f"-L{found['LIBPL']}", f"-Wl,-rpath,{found['LIBDIR']}", "-rdynamic"]
        self.linking += [f"-lpython{found['LDVERSION']}", *found["LIBS"].split(), *found["SYSLIBS"].split()]


@pytest.mark.parametrize(
    "version", [None, *(pytest.param(each, marks=pytest.mark.release) for each in ("3.11", "3.12", "3.13", "3.14"))]
)
def test_frames_are_read_as_cpython_reads_them(tmp_path, version):
    python, frames, program = Embedding(version), tmp_path / "frames.o", tmp_path / "frames_stress"
    # NDEBUG is as in the real build: CPython's assertions in its inline functions expect the GIL.
    strict = ["-Wall", "-Wextra", "-Werror", "-DNDEBUG", python.headers]
    compile_with(MEMORY, *strict, "-x", "c", "-c", ROOT / "gpuviz/capture/native/shim/stacks/frames.c", "-o", frames)
    compile_with(MEMORY, *strict, "-std=c++20", HERE / "frames_stress.cpp", frames, "-o", program, *python.linking)
    assert_sound(program, "-S", HERE / "frames_stress.py", PYTHONHOME=python.home, PYTHONMALLOC="malloc")
