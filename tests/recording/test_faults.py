"""Whatever goes wrong, the job finishes, and the user is told once what was lost."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from churn import churn, in_threads, make_streams
from processes import wait_until
from truth import MIB, assert_same_blocks, counters, empty, last_allocation, totals

import gpuviz
from gpuviz.recording import retention


def kill_a_busy_child(path, choose):
    delay = choose.random()
    ready, tell = os.pipe()
    if not (child := os.fork()):
        gpuviz.record(path, max_disk="1MiB")
        empty(MIB), os.write(tell, b".")
        while True:
            [empty(choose.randrange(1, 9999)) for _ in range(100)], time.sleep(0.001)
    try:
        os.read(ready, 1)
        time.sleep(delay)
        moment = time.time_ns()
        wait_until(lambda: last_allocation(path) > moment)  # Nothing asks the job to flush.
        time.sleep(delay)
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    assert not gpuviz.open(path).report()["processes"][0]["finished"]
    return last_allocation(path) > moment


def kill_busy_children(count):
    choose = random.Random(0)
    return [kill_a_busy_child(f"{number}.gpuviz", choose) for number in range(count)]


def test_a_kill_at_a_random_moment_keeps_what_had_been_written(fake_gpus):
    """How much a kill loses depends on timing, so benchmarks/kills.py measures that."""
    assert fake_gpus.call(kill_busy_children, 3) == [True] * 3


def test_a_job_runs_where_nothing_can_be_written(cpu, tmp_path):
    (tmp_path / "job.py").write_text("print('done')")
    assert cpu.run("-m", "gpuviz", "run", "-o", "/proc/run", "job.py") == "done\n"
    assert len(cpu.notices) == 1 and "not recorded" in cpu.notices[0]


def build_with_a_stand_in_compiler(copy_from):
    """The compiler's part is tested elsewhere; here it only has to put a library in place."""
    import torch

    from gpuviz.capture.native import build

    def compile_it(torch, scratch, library):
        shutil.copy(copy_from, library)
        return ""  # The compiler's warnings.

    return str(build.cached(torch, "tracker", [], compile_it))


def test_an_unwritable_cache_and_a_dead_processes_lock(built_tracker, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GPUVIZ_CACHE", "/proc/cache")
    elsewhere = Path(build_with_a_stand_in_compiler(built_tracker))
    assert elsewhere.exists() and capsys.readouterr().err.count("set GPUVIZ_CACHE") == 1
    monkeypatch.setenv("GPUVIZ_CACHE", str(tmp_path))
    lock = tmp_path / elsewhere.with_suffix(".lock").name
    dies_holding = "import fcntl, os, sys; fcntl.flock(os.open(sys.argv[1], os.O_CREAT), fcntl.LOCK_EX); os._exit(1)"
    assert subprocess.run([sys.executable, "-c", dies_holding, lock]).returncode == 1 and lock.exists()
    assert Path(build_with_a_stand_in_compiler(built_tracker)).parent == tmp_path


TERMINATED = """
import os, signal, sys, time, torch
def handler(*_):
    print("mine")
    sys.exit(0)
if sys.argv[1:]:
    signal.signal(signal.SIGTERM, handler)
kept = torch.empty(1000)
time.sleep(0 if sys.argv[1:] else 1)
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(30)
"""


@pytest.mark.parametrize(("handled", "printed", "status"), [(["yes"], "mine\n", 0), ([], "", -signal.SIGTERM)])
def test_sigterm(cpu, handled, printed, status):
    (cpu.folder / "job.py").write_text(TERMINATED)
    assert cpu.run("-m", "gpuviz", "run", "-o", "a.gpuviz", "job.py", *handled, status=status) == printed
    report = gpuviz.open(cpu.folder / "a.gpuviz").report()
    assert (report["devices"][0]["allocated"], report["processes"][0]["finished"]) == (4000, bool(handled))


@pytest.mark.parametrize(
    ("ending", "status", "state"), [("", 0, None), ("1 / 0", 1, "failed"), ("os._exit(9)", 9, "died")]
)
def test_a_recording_with_no_path_is_kept_only_after_trouble(tmp_path, cpu, ending, status, state):
    cpu.run("-c", f"import gpuviz, os\ngpuviz.record()\n{ending}", status=status)
    assert len(retention.folders()) == bool(state) and len(list(tmp_path.glob("recordings/*/"))) == bool(state)
    for listed in json.loads(cpu.run("-m", "gpuviz", "list", "--json")):
        assert listed["state"] in (state, "running")  # it takes a few missed heartbeats to tell
        assert str(gpuviz.open("last").path) == listed["path"]


def start_and_stop_from_many_threads():
    import torch

    streams, kept, busy = make_streams(), [[] for _ in range(16)], threading.Event()

    def work(index):
        rounds = 0
        while busy.is_set():
            if index < 16:
                churn(index * 1000 + (rounds := rounds + 1), 20, kept[index], streams)
            elif index < 18:
                torch.cuda.memory._snapshot()
            else:
                with gpuviz.record() as brief:
                    briefs.append(brief)

    briefs = []
    sys.setswitchinterval(0.0002)
    busy.set()
    with gpuviz.record() as session:
        threads = in_threads(work, 21)
        while len(briefs) < 6:
            time.sleep(0.1)
        busy.clear()
        for thread in threads:
            thread.join()
    assert totals(session.report()) == counters()
    assert_same_blocks(session)
    return [device["inexact"] for each in (session, *briefs) for device in each.report()["devices"]]


@pytest.mark.slow
def test_sixteen_threads_while_others_snapshot_and_record(cuda):
    assert not any(cuda.call(start_and_stop_from_many_threads))


def run_out_in_backward():
    import torch

    class Greedy(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.view_as(x))
        backward = staticmethod(lambda context, gradient: empty(10**12))

    x = torch.empty(4, device="cuda", requires_grad=True)
    with gpuviz.record() as session:
        with pytest.raises(torch.OutOfMemoryError):
            Greedy.apply(x).backward(torch.empty(4, device="cuda"))
        kept = empty(MIB)  # noqa: F841
    return session.report()["findings"], session.allocations()["phase"][-1].as_py()


def test_an_oom_inside_a_backward_pass(cuda):
    (finding,), next_phase = cuda.call(run_out_in_backward)
    assert (finding["cause"], finding["site"]["function"], next_phase) == ("capacity", "run_out_in_backward", None)
