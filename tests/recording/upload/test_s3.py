"""Jobs that record to a real S3 server, and viewers that share no folder with them."""

import json
import random
import signal
import sys
import time
import urllib.parse

import pytest
import s3
from processes import Python, free_port, wait_until
from truth import last_allocation

import gpuviz
from gpuviz.formats.object_store import Store, urls_for_arrow
from gpuviz.formats.read.download import Download
from gpuviz.recording.upload.uploader import Upload
from gpuviz.session.status import process_statuses
from gpuviz.units import MIB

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
IDLE = """
import pathlib, time, torch
kept = torch.ones(1000)
print(flush=True)
while not pathlib.Path("stop").exists():
    time.sleep(0.1)
"""


def stored(url):
    return Store(url).listing(also_under=".parts")


def states(session):
    with gpuviz.api.run_of(session).reading() as run:
        return [status.state for status in process_statuses(run)]


def is_joined(url):
    return (names := stored(url)) and not any(name.startswith(".parts/") for name in names)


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
    assert stored(url)  # The first parts were stored while the job ran.
    wait_until(lambda: is_joined(url))
    (name,) = stored(url)
    assert killed_at - last_allocation(url) < 3e9
    assert states(gpuviz.open(url)) == ["killed"]
    assert s3.SECRET.encode() not in Store(url).reader(name).read()
    assert gpuviz.open(f"{url}/{name}").report()["devices"][0]["events"] > 50
    wait_until(lambda: not list((cpu.folder / "recordings").glob("2*")))


def test_the_job_never_waits_for_an_outage_and_nothing_is_lost(counting, url, server, cpu):
    server[0].send_signal(signal.SIGSTOP)
    try:
        time.sleep(30)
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
    wait_until(lambda: is_joined(url) and len(stored(url)) == 2)
    reports = [gpuviz.open(f"{url}/{name}").report() for name in stored(url)]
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


def test_a_busy_rank_and_an_idle_one_keep_to_their_requests_and_keys(cpu, url, server):
    (cpu.folder / "busy.py").write_text(COUNTS)
    (cpu.folder / "idle.py").write_text(IDLE)
    with s3.Counter(server[1]) as busy, s3.Counter(server[1]) as idle:
        jobs = []
        for rank, (script, counter) in enumerate({"busy.py": busy, "idle.py": idle}.items()):
            names = {"RANK": str(rank), "WORLD_SIZE": "2", "AWS_ENDPOINT_URL": counter.url}
            jobs.append(cpu.start("-m", "gpuviz", "run", "-o", url, script, **names))
        try:
            for job in jobs:
                job.stdout.readline()
            time.sleep(8)  # The idle rank uploads the last of its work.
            began, seen, session = time.monotonic(), set(), gpuviz.open(url, follow=True)
            while time.monotonic() < began + 90:
                seen |= {tuple(states(session)), tuple(states(gpuviz.open(url, follow=True)))}
                time.sleep(2)
            ended = time.monotonic()
        finally:
            (cpu.folder / "stop").touch()
        for job in jobs:
            job.communicate(timeout=60)
        wait_until(lambda: is_joined(url))
    assert seen == {("running", "running")}
    for counter, least, most in ((busy, 8, 15), (idle, 2, 3)):
        times = [request.time for request in counter.requests if began < request.time < ended]
        in_a_minute = max(sum(first <= each < first + 60 for each in times) for first in times)
        print(f"{in_a_minute} requests in the worst minute")
        assert least <= in_a_minute <= most
    written = [
        {each.target for each in counter.requests if each.method in ("PUT", "DELETE")} for counter in (busy, idle)
    ]
    assert all("/rank0-" in key for key in written[0]) and all("/rank1-" in key for key in written[1])


def test_a_fast_writer_that_is_trimmed_takes_one_request_for_each_upload_or_part(tmp_path, url, server, monkeypatch):
    choose, file = random.Random(0), tmp_path / "a.gpuviz"
    download = Download(url)
    with s3.Counter(server[1]) as counter:
        monkeypatch.setenv("AWS_ENDPOINT_URL", counter.url)
        upload = Upload(Store(url), file)
        for turn in range(30):
            if turn == 20:
                (new := tmp_path / "new").write_bytes(choose.randbytes(20 * MIB))
                new.replace(file)
            with file.open("ab") as output:
                output.write(choose.randbytes(int(5 * MIB * choose.random() ** 4) + 1))
            counter.requests.clear()
            upload.send_new_bytes()
            upload.delete_outdated()
            assert len(counter.requests) == 1 or (turn == 20 and len(counter.requests) <= 4 + 5), counter.requests
            assert all(upload.name in each.target for each in counter.requests if each.method == "PUT")
            download.update(recordings_only=True)
            assert (download.path / upload.name).read_bytes() == file.read_bytes()
        assert not any("/1/" in name for name in stored(url))
        upload.finish()
        assert list(stored(url)) == [upload.name] and Store(url).reader(upload.name).read() == file.read_bytes()
    download.remove()


@pytest.mark.parametrize("sizes", [(60_000, 10_000, 100), (100, 200)])
def test_a_tail_that_is_overwritten_between_two_requests_is_never_misread(tmp_path, url, monkeypatch, sizes):
    choose, file, reader = random.Random(0), tmp_path / "a.gpuviz", Store.reader
    upload, (first, *later) = Upload(Store(url), file), sizes

    def grow(size):
        with file.open("ab") as output:
            output.write(choose.randbytes(size))
        upload.send_new_bytes()

    def then_overwritten(store, name):
        opened = reader(store, name)
        while later:
            grow(later.pop(0))
        return opened

    grow(first)
    monkeypatch.setattr(Store, "reader", then_overwritten)
    (download := Download(url)).fetch()
    assert file.read_bytes().startswith((download.path / upload.name).read_bytes())
    download.update(recordings_only=True)
    assert (download.path / upload.name).read_bytes() == file.read_bytes()
    download.remove()


def test_a_profile_gives_the_endpoint(tmp_path, url, server, monkeypatch):
    endpoint = server[1]["AWS_ENDPOINT_URL"]
    (config := tmp_path / "config").write_text(f"[default]\nendpoint_url = {endpoint}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    (for_arrow,) = urls_for_arrow(url)
    assert f"endpoint_override={urllib.parse.quote_plus(endpoint)}" in for_arrow  # Nothing may go to AWS.
    assert "ready" in stored("s3://runs")
