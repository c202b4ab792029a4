import errno
import fcntl
import os
import platform
import shutil

import pytest

import gpuviz
from gpuviz.capture.native import build

SCRIPT = """
import gpuviz, torch
with gpuviz.record() as session:
    torch.ones(3)
print(len(session.allocations()))
"""


def record_one_tensor(rank=0):
    import torch

    with gpuviz.record() as session:
        torch.ones(3)
    assert len(session.allocations()) == 1


def start_eight_ranks():
    import torch

    torch.multiprocessing.start_processes(record_one_tensor, nprocs=8, start_method="fork")


def test_eight_ranks_starting_together_build_once(cpu, built_tracker, tmp_path, monkeypatch):
    """The compiler here only copies a tracker that the real one built, which saves a minute."""
    script = f'#!/bin/sh\nsleep 1\nwhile [ $# -gt 1 ]; do [ "$1" = -o ] && cp {built_tracker} "$2"; shift; done\nexit 0'
    (compiler := tmp_path / "g++").write_text(script)
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("GPUVIZ_CACHE", str(tmp_path / "cache"))
    cpu.call(start_eight_ranks)
    assert cpu.stderr.count("building the tracker") == 1
    monkeypatch.setenv("CXX", "false")
    cpu.call(record_one_tensor)
    assert not cpu.notices


def test_a_damaged_library_is_never_loaded(cpu, built_tracker, tmp_path):
    (cache := tmp_path / "cache").mkdir()
    shutil.copy(built_tracker.with_suffix(".sha256"), cache)
    (cache / built_tracker.name).write_bytes(built_tracker.read_bytes()[:20_000])
    assert cpu.run("-c", SCRIPT, GPUVIZ_CACHE=str(cache), CXX="false") == "0\n"
    assert "the tracker cannot be built: CXX is set, and false cannot" in cpu.notices[-1]


def test_the_job_goes_on_with_no_compiler(cpu, tmp_path):
    (tmp_path / "job.py").write_text("import torch; print(torch.ones(2).sum().item())")
    output = cpu.run("-m", "gpuviz", "run", "job.py", GPUVIZ_CACHE=str(tmp_path / "cache"), CXX="no-such-compiler")
    assert (
        output == "2.0\n" and "no-such-compiler, which was not found. To fix that, run `unset CXX`" in cpu.notices[-1]
    )


def copy_into_the_cache(library):
    import torch

    def copy(torch, scratch, output):
        shutil.copy(library, output)
        return ""

    return build.cached(torch, "tracker", [], copy)


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_cache_where_locks_do_not_work(built_tracker, tmp_path, monkeypatch, number):
    def refuse(*arguments):
        raise OSError(number, os.strerror(number))

    monkeypatch.setenv("GPUVIZ_CACHE", str(tmp_path))
    monkeypatch.setattr(fcntl, "flock", refuse)
    assert copy_into_the_cache(built_tracker).parent == tmp_path


@pytest.mark.parametrize(("fact", "other"), [("machine", "riscv64"), ("libc_ver", ("glibc", "2.17"))])
def test_machines_that_share_a_cache_do_not_share_a_library(built_tracker, tmp_path, monkeypatch, fact, other):
    monkeypatch.setenv("GPUVIZ_CACHE", str(tmp_path))
    here = copy_into_the_cache(built_tracker)
    assert copy_into_the_cache(built_tracker) == here
    monkeypatch.setattr(platform, fact, lambda: other)
    assert copy_into_the_cache(built_tracker) != here


def test_a_rocm_build_is_told_its_version(tmp_path):
    assert "-DROCM_VERSION=70100" in build.hip_flags(tmp_path, tmp_path, "7.1.25424-4179531dcd")
