"""gpuviz holds few of the job's file descriptors, and never uses one that has become the job's."""

import os
import resource
import time
import zipfile
from pathlib import Path

import pytest
import traces
from truth import empty

import gpuviz
from gpuviz.core import Action

RANKS = 300


@pytest.fixture
def many_ranks(tmp_path):
    rows = [(1, Action.SEGMENT_ALLOC, 1 << 40, 512, 0), (2, Action.ALLOC, 1 << 40, 512, 1)]
    with zipfile.ZipFile(tmp_path / "ranks.zip", "w") as archive:
        for rank in range(RANKS):
            traces.write(file := tmp_path / f"ranks/{rank}.gpuviz", rows, rank=rank)
            archive.write(file, file.name)


def read_and_record_under_a_low_limit():
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    sessions = [gpuviz.open("ranks"), gpuviz.open("ranks", follow=True), gpuviz.open("ranks.zip")]
    found = [(len(session.allocations()), session.report()["warnings"]) for session in sessions]
    with gpuviz.record("ranks") as session:
        session.report()
        own = [os.open(os.devnull, os.O_RDONLY) for _ in range(70)]
    return found, len(own)


def test_more_files_than_descriptors(cpu, many_ranks):
    assert cpu.call(read_and_record_under_a_low_limit) == [[[RANKS, []]] * 3, 70] and not cpu.notices


def close_everything_and_take_the_numbers():
    with gpuviz.record("run.gpuviz") as session:
        empty(100, "cpu")
        session.report()
        ours = [int(link.name) for link in Path("/proc/self/fd").iterdir() if link.resolve().name == "run.gpuviz"]
        os.closerange(3, 4096)
        for number in ours:
            os.dup2(os.open(f"own{number}", os.O_RDWR | os.O_CREAT), number)
        empty(200, "cpu")
        time.sleep(2.2)  # That is long enough for two heartbeats.
    sizes = gpuviz.open("run.gpuviz").allocations()["requested"].to_pylist()
    return [os.fstat(number).st_size for number in ours], sizes, len(session.allocations())


def test_recording_goes_on_after_the_job_closes_our_descriptors(cpu):
    assert cpu.call(close_everything_and_take_the_numbers) == [[0, 0], [100, 200], 2] and not cpu.notices
