"""Where nothing can be built, the message names the cause and the command that fixes it on that system."""

import ctypes
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gpuviz
from gpuviz.capture.collectives import library
from gpuviz.capture.native import build, install_commands, libraries, toolchain

pytestmark = pytest.mark.usefixtures("built_tracker")
GXX, PATH = shutil.which("g++"), os.environ["PATH"]
REAL = f'PATH="{PATH}" exec {GXX} "$@"'
# These print what g++ 8.5 does, and gcc where its C++ part is not installed.
OLD = """[ "$1" = -dumpfullversion ] && echo 8.5.0 && exit 0
echo "g++: error: unrecognized command line option '-std=c++20'; did you mean '-std=c++2a'?" >&2; exit 1"""
C_ONLY = """echo "gcc: fatal error: cannot execute 'cc1plus': execvp: No such file or directory" >&2; exit 1"""
UBUNTU = {"ID": "ubuntu", "ID_LIKE": "debian", "VERSION_ID": "22.04"}
ROCKY_8 = {"ID": "rocky", "ID_LIKE": "rhel centos fedora", "VERSION_ID": "8.10"}
APT, MINOR = "apt-get update && apt-get install -y", sys.version_info.minor


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sets up a system that has only the given programs."""

    def set_up(programs, release=UBUNTU, *, root=True, conda=False):
        for name, script in programs.items():
            (program := tmp_path / "bin" / name).parent.mkdir(parents=True, exist_ok=True)
            program.write_text(f"#!/bin/sh\n{script}\n")
            program.chmod(0o755)
        if conda:
            (tmp_path / "conda/conda-meta").mkdir(parents=True)
        monkeypatch.setattr(sys, "base_prefix", str(tmp_path / "conda") if conda else "/usr")
        monkeypatch.setattr(platform, "freedesktop_os_release", lambda: release)
        monkeypatch.setattr(os, "geteuid", lambda: 0 if root else 1000)

    toolchain.python_headers()  # sysconfig reads the prefix once.
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("GPUVIZ_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(toolchain, "GCC_TOOLSETS", tmp_path / "rh")
    return set_up


def problem():
    return toolchain.problem(needs_python_headers=True)


@pytest.mark.parametrize(
    ("programs", "release", "cause", "command"),
    [
        ({}, UBUNTU, "no C++ compiler is installed", f"{APT} g++"),
        ({"gcc": C_ONLY}, UBUNTU, "gcc is installed, but g++ is not", f"{APT} g++"),
        ({"g++": C_ONLY}, ROCKY_8 | {"VERSION_ID": "9.4"}, "C++ part is not installed", "dnf install -y gcc-c++"),
        ({"g++": OLD}, ROCKY_8, "8.5.0, but C++20 needs g++ 11 or later", "dnf install -y gcc-toolset-13-gcc-c++"),
    ],
)
def test_the_cause_and_its_command(machine, programs, release, cause, command):
    machine(programs, release)
    assert problem().cause.endswith(cause) and problem().fix == f"To fix that, run `{command}`"


def test_conda_is_for_those_who_are_not_root(machine, tmp_path):
    machine({}, root=False)
    assert install_commands.to_install(compiler=True, python_headers=False).count("sudo apt-get") == 2
    machine({}, root=False, conda=True)
    assert f"`conda install -y -p {tmp_path}/conda -c conda-forge gxx`" in problem().fix


@pytest.mark.parametrize("release", [{"ID": "nixos"}, UBUNTU | {"VERSION_ID": "20.04"}])
def test_a_system_with_no_such_package_needs_conda(machine, release):
    machine({"g++": OLD}, release)
    assert problem().fix == "To fix that, install g++ 11 or later"
    machine({}, release, conda=True)
    assert problem().fix.endswith("-c conda-forge gxx`")


@pytest.mark.parametrize(
    "name", ["g++-12", "../rh/gcc-toolset-13/root/usr/bin/g++", "../conda/bin/x86_64-conda-linux-gnu-g++"]
)
def test_what_the_command_installs_is_then_found(machine, tmp_path, name):
    machine({"g++": OLD, name: REAL}, conda=True)
    assert problem() is None and toolchain.compiler() == [str((tmp_path / "bin" / name).resolve())]


def test_one_command_fixes_all_that_is_wrong(machine, monkeypatch, tmp_path):
    machine({"gcc": C_ONLY})
    monkeypatch.setenv("CXX", "gcc")
    monkeypatch.setattr(toolchain, "python_headers", lambda: tmp_path)
    cause = (
        f"CXX is set, and gcc compiles C, but its C++ part is not installed, and Python's headers are not in {tmp_path}"
    )
    assert problem() == (cause, f"To fix that, run `unset CXX && {APT} g++ python3.{MINOR}-dev`")
    monkeypatch.setattr(sys, "base_prefix", "/opt/python")  # The distribution's headers would not fit.
    assert problem().fix == "To fix that, unset CXX and install g++ 11 or later and this Python's headers"


def failure_of(make):
    import torch

    with pytest.raises(gpuviz.GpuvizError) as caught:
        make(torch)
    return str(caught.value)


@pytest.mark.parametrize("make", [build.build, library.path])
def test_an_old_compiler_is_named_before_any_build_begins(machine, capsys, make):
    machine({"g++": OLD}, ROCKY_8)
    message = failure_of(make)
    assert "version 8.5.0" in message and "gcc-toolset" in message and "torch" not in message.partition("bin/g++")[2]
    assert not capsys.readouterr().err


def failing_with(line, unless="*probe.so*|-dump*"):
    """A compiler that works, until it is given one of gpuviz's sources."""
    return f'case "$*" in {unless}) for last; do [ "$was" = -o ] && : >"$last"; was=$last; done; exit 0;; esac\n' + (
        f'echo "{line}" >&2; exit 1'
    )


@pytest.mark.parametrize("make", [build.build, library.path])
@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("g++: fatal error: Killed signal terminated program cc1plus", "the compiler ran out of memory"),
        ("a.h:1:1: fatal error: error writing to /tmp/a.s: No space left on device", "a disk is full"),
        ("a.h:1:10: fatal error: crt/host_defines.h: No such file or directory", "`pip install triton`"),
        ("a.h:1:1: error: 'Trace' is not a member of 'c10'", "failed on it with torch"),
    ],
)
def test_a_failed_build_blames_neither_torch_nor_nccl_for_the_machine(machine, capsys, make, line, expected):
    machine({"g++": failing_with(line)})
    assert expected in failure_of(make) and "NCCL" not in capsys.readouterr().err


def test_nccl_is_named_if_the_hooks_compile_without_it(machine, capsys, standin_library):
    import torch

    only_with_nccl = 'case "$*" in *USE_C10D_NCCL*) echo "a.h:1:1: error: no member" >&2; exit 1;; esac\n'
    machine({"g++": only_with_nccl + failing_with("", unless="*")})
    assert library.path(torch).exists() and "this torch's NCCL backend" in capsys.readouterr().err


def shared_library(file, source, *flags):
    subprocess.run([GXX, "-shared", "-fPIC", "-x", "c", "-", "-o", file, *flags], input=source.encode(), check=True)
    return str(file)


def runtime_after_loading(*others):
    import torch

    for other in others:
        ctypes.CDLL(other, os.RTLD_GLOBAL)
    return build.runtime_flags(torch)


def test_the_runtime_is_the_one_that_torch_needs(fake_gpus, tmp_path):
    """TileLang loads a stub, and other packages bring a runtime of another version."""
    names = "libcudart_stub.so", "libcudart.so.11.0"
    others = [shared_library(tmp_path / name, "int cudaGetDevice(int* d) { return 1; }") for name in names]
    folder, name = fake_gpus.call(runtime_after_loading, *others)
    assert [folder, name] == fake_gpus.call(runtime_after_loading)
    assert name.startswith("-l:libcudart") and not Path(folder[2:]).is_relative_to(tmp_path)


def test_a_library_that_needs_a_newer_libstdcxx_says_so(tmp_path):
    (versions := tmp_path / "versions").write_text("GLIBCXX_9.9 { global: newer; };")
    flags = "-Wl,-soname,libstdc++.so.6", f"-Wl,--version-script={versions}"
    newer = shared_library(tmp_path / "newer.so", "void newer(void) {}", *flags)
    needy = shared_library(tmp_path / "needy.so", "void newer(void); void use(void) { newer(); }", "-x", "none", newer)
    with pytest.raises(gpuviz.GpuvizError, match=r"newer than the libstdc\+\+ in this process"):
        libraries.load(Path(needy), holding_gil={}, releasing_gil={})
