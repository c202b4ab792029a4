"""`session.metrics()`."""

import time

import pytest
from processes import wait_until
from truth import MIB

import gpuviz


def watch_the_metrics(device):
    import torch

    with gpuviz.record("a.gpuviz") as session:
        kept = [torch.empty(2 * MIB, dtype=torch.uint8, device=device)]
        first = session.metrics()
        for count in range(2, 12):
            kept.append(torch.empty(2 * MIB, dtype=torch.uint8, device=device))
            assert session.metrics()["allocated"] == session.metrics()["peak_allocated"] == count * 2 * MIB
            time.sleep(0.02)
            gpuviz.step()
        assert device == "cpu" or session.metrics()["reserved"] == torch.cuda.memory_reserved()
        wait_until(lambda: session.metrics()["findings"])
    return first, session.metrics()


@pytest.mark.parametrize("python", ["cpu", "fake_gpus", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_memory_is_that_of_the_moment_and_the_rest_follows(python, request):
    python = request.getfixturevalue(python)
    first, last = python.call(watch_the_metrics, python.device)
    assert (first["allocated"], first["findings"]) == (2 * MIB, 0) and "step_time" not in first
    assert last["peak_allocated"] == 22 * MIB and last["step_time"] >= 2e7
    assert last["findings"] == len(gpuviz.open(python.folder / "a.gpuviz").report()["findings"])
    assert gpuviz.open(python.folder / "a.gpuviz").metrics() == last


def watch_after_a_slow_first_search():
    import torch

    from gpuviz.recording import live_metrics

    search = live_metrics.findings

    def search_slowly_once(run):
        """It takes as long as a full garbage collection does in a large job."""
        live_metrics.findings, until = search, time.thread_time() + 0.5
        while time.thread_time() < until:
            pass
        return search(run)

    live_metrics.findings = search_slowly_once
    with gpuviz.record("a.gpuviz") as session:
        before, kept = session.metrics()["findings"], []
        for _ in range(10):
            kept.append(torch.empty(2 * MIB, dtype=torch.uint8))
            gpuviz.step()
        return before, wait_until(lambda: session.metrics()["findings"])


def test_one_slow_search_for_findings_does_not_put_off_the_next_for_minutes(cpu):
    assert cpu.call(watch_after_a_slow_first_search) == [0, 1]
