"""Jobs that record to a real S3 server, and viewers that share no folder with them."""

import json
import signal
import sys
import time

import pytest
import s3
from processes import Python, free_port, wait_until
from truth import last_allocation

import gpuviz
from gpuviz.formats.object_store import Store

pytestmark = [pytest.mark.release, pytest.mark.timeout(400)]
COUNTS = """
import pathlib, time, torch
while not pathlib.Path("stop").exists():
    kept = torch.ones(1000)
    print(time.time_ns(), flush=True)
    time.sleep(0.1)
"""
TWICE = """
import sys, torch, gpuviz
for size in (1 << 20, 1 << 18):
    with gpuviz.record(sys.argv[1]):
        torch.ones(size)
"""
RANK = """
import os, time, torch
import torch.distributed as dist
dist.init_process_group("gloo")
for step in range(5):
    if dist.get_rank() == 2 and step == 3:
        time.sleep(300)  # stuck
    dist.all_reduce(torch.ones(8))
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with s3.server(tmp_path_factory.mktemp("s3")) as started:
        yield started


@pytest.fixture
def url(server, monkeypatch, request):
    for name, value in server[1].items():
        monkeypatch.setenv(name, value)
    return f"s3://runs/{request.node.originalname}/{time.time_ns()}"


@pytest.fixture
def counting(cpu, url):
    (cpu.folder / "job.py").write_text(COUNTS)
    with cpu.start("-m", "gpuviz", "run", "-o", url, "job.py") as process:
        process.stdout.readline()
        yield process
        process.kill()


def test_three_ranks_with_no_folder_in_common_and_their_hang(tmp_path, url, built_hooks):
    ranks, port = [], str(free_port())
    for rank in range(3):
        (home := tmp_path / f"host{rank}").mkdir()
        (home / "job.py").write_text(RANK)
        names = {"RANK": str(rank), "WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        python = Python(home, {"CUDA_VISIBLE_DEVICES": "", "GPUVIZ_DIR": str(home), "GLOO_SOCKET_IFNAME": "lo"})
        ranks.append(python.start("-m", "gpuviz", "run", "-o", url, "job.py", **names))
    try:
        session = gpuviz.open(url, follow=True)
        (hang,) = wait_until(lambda: [each for each in session.report()["findings"] if each["kind"] == "hang"], 120)
    finally:
        for process in ranks:
            process.kill()
    assert (hang["ranks"], hang["cause"], hang["waiting"], hang["site"]["line"]) == ([2], "alive", [0, 1], 7)
    assert session.path == url


def test_a_kill_loses_little_and_leaves_one_ordinary_file(counting, url, cpu):
    time.sleep(5)
    counting.kill()
    killed_at = time.time_ns()
    assert Store(url).sizes()  # The first parts were stored while the job ran.
    wait_until(lambda: not any(".part-" in name for name in Store(url).sizes()))
    (name,) = Store(url).sizes()
    assert killed_at - last_allocation(url) < 3e9
    assert s3.SECRET.encode() not in Store(url).reader(name).read()
    assert gpuviz.open(f"{url}/{name}").report()["devices"][0]["events"] > 50
    wait_until(lambda: not list((cpu.folder / "recordings").glob("2*")))


def test_the_job_never_waits_for_an_outage_and_nothing_is_lost(counting, url, server, cpu):
    server[0].send_signal(signal.SIGSTOP)
    try:
        time.sleep(25)
    finally:
        server[0].send_signal(signal.SIGCONT)
    time.sleep(5)
    (cpu.folder / "stop").touch()
    output, errors = counting.communicate(timeout=60)
    times = list(map(int, output.split()))
    assert counting.returncode == 0 and max(b - a for a, b in zip(times, times[1:], strict=False)) < 2e9
    assert errors.count("cannot upload for now") == 1 and f"gpuviz view {url}" in errors
    assert wait_until(lambda: gpuviz.open(url).report()["processes"][0]["finished"])
    assert gpuviz.open(url).allocations()["size"].to_pylist().count(4000) >= len(times)


def test_recording_twice_to_one_url_keeps_both(cpu, url):
    cpu.run("-c", TWICE, url)
    wait_until(lambda: [".part-" in name for name in Store(url).sizes()] == [False, False])
    reports = [gpuviz.open(f"{url}/{name}").report() for name in Store(url).sizes()]
    assert sorted(report["devices"][0]["peak_allocated"] for report in reports) == [1 << 20, 4 << 20]
    both = gpuviz.open(url).report()
    assert both["devices"][0]["peak_allocated"] == 1 << 20 and len(both["other_jobs"]) == 1


def test_any_command_the_report_and_another_tools_file(cpu, url, h100):
    (cpu.folder / "job.py").write_text("import torch; kept = torch.ones(1 << 20)")
    cpu.run("-m", "gpuviz", "run", "-o", url, "--", "sh", "-c", f"{sys.executable} job.py")
    assert "Peak of 4 MiB" in cpu.stderr
    assert json.loads(cpu.run("-m", "gpuviz", "report", url, "--json"))["devices"][0]["peak_allocated"] == 4 << 20
    assert cpu.run("-m", "gpuviz", "report", url, "--follow").count(url) == 1
    with Store(f"{url}-other").writer("a.pickle") as output:
        output.write((snapshot := h100 / "fragmented_oom-expandable.pickle").read_bytes())
    for place in (f"{url}-other", f"{url}-other/a.pickle"):
        assert gpuviz.open(place).report()["devices"] == gpuviz.open(snapshot).report()["devices"]
    cpu.run("-m", "gpuviz", "report", f"{url}-missing", status=2)
    assert cpu.stderr == f"gpuviz: {url}-missing: there is nothing there\n"
