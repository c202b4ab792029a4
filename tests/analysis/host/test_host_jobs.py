"""Real jobs that leak host, shared or pinned memory, healthy ones, and real kills."""

import json
import os
import shutil
import signal
import subprocess
import sys

import host_jobs
import pytest

import gpuviz
from gpuviz.units import MIB

LINE = host_jobs.LOADER_LINE


def about_memory(report):
    return [each for each in report["findings"] if each["kind"] in ("leak", "host_oom", "pinned_waste")]


def record(name):
    sys.modules["__main__"].kept = host_jobs.kept
    with gpuviz.record("a.gpuviz") as session:
        getattr(host_jobs, name)()
    return about_memory(session.report())


def test_a_pinned_leak_has_the_loaders_line_and_its_holder(cuda):
    (leak,) = cuda.call(record, "pinned_leak")
    assert (leak["cause"], leak["severity"], leak["bytes"], leak["held"]) == ("pinned", "problem", 4 * MIB, 120 * MIB)
    assert leak["site"]["line"] == LINE and leak["steps_left"] > 0
    assert "all 30 items of kept (a view of 64 B that keeps 4 MiB)" in leak["message"]


def test_a_healthy_loader_that_pins_gets_no_finding_and_owns_its_blocks(cuda):
    assert cuda.call(record, "pinned_healthy") == []
    assert gpuviz.open(cuda.folder / "a.gpuviz").allocations(device="pinned")["line"].to_pylist() == [LINE] * 40


@pytest.mark.parametrize("job", ["shared_leak", "shared_leak_while_others_free"])
def test_kept_batches_leak_shared_memory(cpu, job):
    (leak,) = cpu.call(record, job)
    assert (leak["cause"], leak["process"], leak["site"]["line"]) == ("shared", "main", LINE)
    assert leak["bytes"] == pytest.approx(8 * MIB, rel=0.15) and "all 50 items of kept" in leak["message"]


@pytest.mark.slow
def test_a_worker_that_copies_the_dataset(cpu):
    (leak,) = cpu.call(record, "copy_on_write")
    assert (leak["cause"], leak["process"], leak["copy_on_write"]) == ("host", "workers", True)
    assert leak["bytes"] == pytest.approx(2000 * 2040, rel=0.25) and leak["site"]["line"] == LINE


@pytest.mark.release
@pytest.mark.parametrize("job", ["filling_cache", "restarted_workers", "fragmented_heap"])
def test_healthy_growth_is_no_leak(cpu, job):
    assert cpu.call(record, job) == []


def run_under(cpu, prepare, job, *, before=(), options=()):
    """`prepare` is a line of shell that runs first, in the job's process."""
    command = [sys.executable, "-m", "gpuviz", "run", "--quiet", "-o", "run", *options, host_jobs.__file__, job]
    shell = [*before, "sh", "-c", f'{prepare} && exec "$@"', "sh", *command]
    return subprocess.run(shell, cwd=cpu.folder, env=os.environ | cpu.environment, timeout=100, check=False).returncode


@pytest.fixture
def limited():
    with host_jobs.cgroup(f"gpuviz-test-{os.getpid()}", 1000 * MIB) as folder:
        if folder is None:
            pytest.skip("cannot make a memory cgroup")
        yield f"echo $$ > {folder}/cgroup.procs"


@pytest.mark.slow
def test_a_job_that_its_cgroup_kills(cpu, limited):
    assert run_under(cpu, limited, "endless_heap_leak") == -signal.SIGKILL
    report = gpuviz.open(cpu.folder / "run").report()
    kill, leak = about_memory(report)
    assert (kill["kind"], kill["cause"], kill["limit"], kill["oom_kills"]) == ("host_oom", "job_killed", 1000 * MIB, 1)
    assert "The cause is a leak of host memory in the main process" in kill["message"]
    assert (leak["process"], leak["steps_left"], report["host"][0]["limit_source"]) == ("main", 0, "cgroup")


@pytest.mark.slow
def test_a_worker_that_its_cgroup_kills(cpu, limited):
    assert run_under(cpu, limited, "endless_worker_leak") == 1
    report = gpuviz.open(cpu.folder / "run").report()
    kill, leak = about_memory(report)
    assert (kill["cause"], kill["oom_kills"], kill["pid"]) == ("worker_killed", 1, leak["pid"])
    assert (leak["process"], leak["copy_on_write"], leak["site"]["line"]) == ("workers", False, LINE)
    assert "more workers" not in json.dumps(report["findings"])


@pytest.mark.release
def test_a_supervised_command_keeps_the_count_of_kills(cpu, limited):
    assert run_under(cpu, limited, "large_load", options=["--", sys.executable]) == -signal.SIGKILL
    session = gpuviz.open(cpu.folder / "run")
    (kill,) = about_memory(session.report())
    assert (kill["cause"], kill["oom_kills"]) == ("job_killed", 1)
    assert session._run.traces[0].notes.info["ended_by"] == [signal.SIGKILL, 1]


@pytest.mark.release
def test_a_full_dev_shm(cpu):
    own_mounts, small = ["unshare", "--mount"], "mount -t tmpfs -o size=64m tmpfs /dev/shm"
    if not shutil.which("unshare") or subprocess.run([*own_mounts, *small.split()], check=False).returncode:
        pytest.skip("cannot have a /dev/shm of its own")
    assert run_under(cpu, small, "large_batches", before=own_mounts) == 1
    (full,) = about_memory(gpuviz.open(cpu.folder / "run").report())
    assert (full["cause"], full["limit"]) == ("shared_full", 64 * MIB) and "--shm-size" in full["message"]
