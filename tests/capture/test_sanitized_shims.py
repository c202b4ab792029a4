"""Both shims whole, under AddressSanitizer and UBSan, for the logic that cannot be compiled without torch."""

import subprocess

import pytest

import gpuviz

pytestmark = [pytest.mark.release, pytest.mark.timeout(900)]

JOB = """
import ctypes, threading, gpuviz, torch, torch.distributed as dist

def train():
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 8))
    optimizer = torch.optim.Adam(model.parameters())
    for length in range(1, 30):
        model(torch.ones(length, 8)).view(-1).sum().backward()
        dist.all_reduce(model[0].weight.grad, async_op=True).wait()
        optimizer.step()

for name in ("first.gpuviz", "second.gpuviz"):
    with gpuviz.record(name):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        threads = [threading.Thread(target=train) for _ in range(3)]
        for thread in threads:
            thread.start()
        train()
        ctypes.PyDLL(None).sleep(2)  # This holds the GIL, so the native thread writes the events.
        for thread in threads:
            thread.join()
        dist.destroy_process_group()
"""


def test_a_threaded_job_with_collectives(cpu, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUVIZ_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CXX", "g++ -g1 -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all")
    for make in ("native.build import build as make", "collectives.library import path as make"):
        cpu.run("-c", f"import torch; from gpuviz.capture.{make}; make(torch)")
    # AddressSanitizer must come first, and must find the C++ library when it starts.
    names = ("libasan.so", "libstdc++.so")
    preload = " ".join(subprocess.check_output(["g++", f"-print-file-name={n}"], text=True).strip() for n in names)
    cpu.run("-c", JOB, LD_PRELOAD=preload, ASAN_OPTIONS="detect_leaks=0", GLOO_SOCKET_IFNAME="lo")
    assert not cpu.notices, cpu.stderr
    for name in ("first.gpuviz", "second.gpuviz"):
        session = gpuviz.open(tmp_path / name)
        assert len(session.collectives()) == 4 * 29 and len(session.allocations()) > 1000
