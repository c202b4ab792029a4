"""What a thread leaves behind in the recorded process once it has ended."""

import os
import threading
from pathlib import Path

import pytest
from truth import MIB

import gpuviz


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def run_on_threads(count, work):
    for _ in range(count):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()


def serve_requests():
    import torch

    weight = torch.ones(64, requires_grad=True)

    def request():
        weight + 1

    with gpuviz.record():
        run_on_threads(2, request)
        before = resident()
        run_on_threads(500, request)
        return resident() - before


def test_short_threads_give_their_memory_back(cpu):
    assert cpu.call(serve_requests) < 30 * MIB


def run_backward_after_the_forward_thread_has_ended():
    import torch
    from training_jobs import DEVICE

    weight, losses = torch.ones(1000, device=DEVICE, requires_grad=True), []

    def forward():
        losses.append(torch.ones_like(weight).mul(weight).sum())

    with gpuviz.record() as session:
        run_on_threads(100, forward)
        losses[-1].backward()
    rows = [row for row in session.allocations().to_pylist() if row["phase"] == "backward" and row["requested"] == 4000]
    return sorted({row["function"] for row in rows})


def test_a_graph_keeps_its_lines_when_its_thread_ends(computing):
    assert computing.call(run_backward_after_the_forward_thread_has_ended) == ["forward"]


def allocate_on_ever_more_threads():
    import torch

    def request():
        for _ in range(1000):  # Each has its own turn, and so its own origin.
            torch.empty(1)

    with gpuviz.record() as session:
        run_on_threads(60, request)
    with gpuviz.api.run_of(session).reading() as run:
        origins = len(run.traces[0].notes.origins)
    return origins, session.allocations()["thread"].to_pylist()


def test_what_is_kept_about_threads_is_bounded_and_no_block_is_lost(cpu):
    origins, threads = cpu.call(allocate_on_ever_more_threads)
    assert origins < 20_000 and len(threads) == 60_000
    assert threads[0] is not None and threads[-1] is None


def end_threads_across_recordings_and_forks():
    import torch

    weight, stopping = torch.ones(64, requires_grad=True), threading.Event()

    def churn():
        while not stopping.is_set():
            run_on_threads(1, lambda: weight.view(8, 8) + 1)

    churning = threading.Thread(target=churn)
    churning.start()
    statuses = []
    for _ in range(5):
        with gpuviz.record():
            run_on_threads(70, lambda: weight + 1)
            child = os.fork()
            if not child:
                # The other thread may have held torch's lock on `weight` at the fork, with or without gpuviz.
                run_on_threads(2, lambda: torch.ones(64, requires_grad=True).view(8, 8))
                os._exit(0)
            statuses.append(os.waitpid(child, 0)[1])
    stopping.set()
    churning.join()
    return statuses


@pytest.mark.release
def test_threads_may_end_while_recordings_start_and_stop_and_the_job_forks(cpu):
    assert cpu.call(end_threads_across_recordings_and_forks) == [0] * 5
