"""Copies and waits, as torch makes them on the stand-in runtime and on a real GPU."""

import ctypes
import json
import os
import threading
import time
from collections import Counter
from importlib.metadata import version
from pathlib import Path

import pytest
import standin
from truth import MIB, next_line

import gpuviz


def sums(rows, *keys):
    calls, size = Counter(), Counter()
    for row in rows:
        calls[key := tuple(row[name] for name in keys)] += row["calls"]
        size[key] += row["bytes"]
    return {key: (calls[key], size[key]) for key in calls}


def copy_in_every_way():
    import torch

    pageable, pinned, lines = torch.zeros(MIB), torch.zeros(2 * MIB, pin_memory=True), {}
    other = torch.empty(MIB, device="cuda")
    with gpuviz.record("a.gpuviz"):
        for _ in range(3):
            lines["pageable"] = next_line()
            values = pageable.to("cuda")
            lines["pinned"] = next_line()
            pinned[MIB // 2 :].to("cuda", non_blocking=True)
            other.copy_(values)  # This one stays on the GPU.
            standin.launch(30)
            lines["item"] = next_line()
            [values[index].item() for index in range(5)]
            lines["cpu"] = next_line()
            values.cpu()
            lines["synchronize"] = next_line()
            torch.cuda.synchronize(), torch.cuda.current_stream().record_event().synchronize()
            gpuviz.step()
        lines["after"] = next_line()
        values.cpu()
    values.cpu()
    return lines


def test_each_line_has_its_calls_bytes_and_kind_of_memory(cuda):
    at = cuda.call(copy_in_every_way)
    session = gpuviz.open(cuda.folder / "a.gpuviz")
    rows, steps = session.transfers().to_pylist(), session.steps().to_pylist()
    in_a_step = {
        (at["pageable"], "to_device", False): (1, 4 * MIB),
        (at["pageable"], "wait", None): (1, 0),
        (at["pinned"], "to_device", True): (1, 6 * MIB),
        (at["item"], "to_host", True): (5, 20),
        (at["item"], "wait", None): (5, 0),
        (at["cpu"], "to_host", False): (1, 4 * MIB),
        (at["cpu"], "wait", None): (1, 0),
        (at["synchronize"], "wait", None): (2, 0),
    }
    after = {(None, at["after"], "to_host", False): (1, 4 * MIB), (None, at["after"], "wait", None): (1, 0)}
    expected = {(step, *key): value for step in range(3) for key, value in in_a_step.items()} | after
    assert sums(rows, "step", "line", "kind", "pinned") == expected and len(rows) == len(expected)
    assert {row["file"] for row in rows} == {__file__}
    assert steps[0]["blocked"] is None
    for step in steps[1:]:
        own = sum(row["blocked"] for row in rows if row["step"] == step["step"])
        assert step["blocked"] == pytest.approx(own, rel=0.001) and own <= step["ended_at"] - step["started_at"]
    # On a loaded machine, the kernel may have run for a while before the host waits.
    assert max(rows, key=lambda row: row["blocked"])["line"] == at["item"]
    second = session.transfers(start=steps[0]["ended_at"] + 1, end=steps[1]["ended_at"])
    assert set(second["step"].to_pylist()) == {1}
    session.export(copy := cuda.folder / "copy.gpuviz", redact=True)
    assert sums(gpuviz.open(copy).transfers().to_pylist(), "step", "line", "kind", "pinned") == expected


def train_beside_the_profiler():
    import torch

    model = torch.nn.Sequential(torch.nn.Embedding(1000, 64), torch.nn.Linear(64, 64), torch.nn.BatchNorm1d(64)).cuda()
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler()
    loader = torch.utils.data.DataLoader(torch.randint(1000, (20_000,)), batch_size=4000, pin_memory=True)
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities) as profile, gpuviz.record("a.gpuviz"):
        for tokens in loader:
            output = model(tokens.to("cuda", non_blocking=True)) * torch.rand(4000, 64).cuda()
            scaler.scale(output[output > 0].mean() + torch.tensor(1.0, device="cuda")).backward()
            scaler.step(optimizer)
            scaler.update()
            [p.grad.norm().item() for p in model.parameters()], output.tolist(), tokens.cuda().unique()
            torch.cuda.current_stream().record_event().synchronize()
    profile.export_chrome_trace("trace.json")
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    copies = [(each["name"], each["args"]["bytes"]) for each in events if each.get("cat") == "gpu_memcpy"]
    # The profiler itself synchronises the device.
    return copies, sum(each["name"] in ("cudaStreamSynchronize", "cudaEventSynchronize") for each in events)


@pytest.mark.gpu
def test_counts_and_bytes_equal_the_profilers(gpu):
    copies, waits = gpu.call(train_beside_the_profiler)
    kinds = {"HtoD": "to_device", "DtoH": "to_host"}
    seen = [
        {"kind": kinds[way], "pinned": "Pinned" in name, "calls": 1, "bytes": size}
        for name, size in copies
        if (way := name.split()[1]) in kinds
    ]
    expected = sums(seen, "kind", "pinned") | {("wait", None): (waits, 0)}
    print(expected)
    assert len(expected) == 5
    assert sums(gpuviz.open(gpu.folder / "a.gpuviz").transfers().to_pylist(), "kind", "pinned") == expected


def wait_on_other_threads():
    import torch

    lines = {}

    def prefetch():
        standin.launch(50)
        lines["prefetch"] = next_line()
        torch.cuda.synchronize()

    def hook(gradient):
        lines["hook"] = next_line()
        torch.cuda.synchronize()

    weight, gradient = torch.empty(8, requires_grad=True), torch.empty(8, device="cuda")
    with gpuviz.record("a.gpuviz"):
        for _ in range(2):
            (thread := threading.Thread(target=prefetch)).start()
            thread.join()
            lines["forward"] = next_line()
            output = weight.to("cuda")
            output.register_hook(hook)
            output.backward(gradient)
            gpuviz.step()
    return lines


def test_a_backward_pass_blocks_the_step_and_a_background_thread_does_not(cuda):
    at = cuda.call(wait_on_other_threads)
    session = gpuviz.open(cuda.folder / "a.gpuviz")
    rows = [row for row in session.transfers().to_pylist() if row["step"] == 1]
    assert sums(rows, "line", "kind") == {
        (at["prefetch"], "wait"): (1, 0),
        (at["forward"], "to_host"): (1, 32),
        (at["forward"], "to_device"): (1, 32),
        (at["forward"], "wait"): (2, 0),
        (at["hook"], "wait"): (1, 0),
    }
    in_the_loop = sum(row["blocked"] for row in rows if row["line"] != at["prefetch"])
    assert session.steps()["blocked"][1].as_py() == pytest.approx(in_the_loop, rel=0.001, abs=10)


def capture_fork_and_save():
    import torch

    from gpuviz.trials.saved_storages import SavedStorages

    pinned, values = torch.ones(256, pin_memory=True), torch.empty(256, device="cuda")
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with gpuviz.record("a.gpuviz"):
        with torch.cuda.stream(stream):
            graph.capture_begin()
            values.copy_(pinned, non_blocking=True)
            graph.capture_end()
            graph.replay()
            values[:7].copy_(pinned[:7], non_blocking=True)
        if not (child := os.fork()):
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        SavedStorages(torch, [values.untyped_storage()]).restore(0, values.untyped_storage())
        stream.synchronize()
    assert standin.is_in_use() or values.sum().item() == 256


def test_captured_copies_and_gpuvizs_own_are_not_counted(cuda):
    cuda.call(capture_fork_and_save)
    rows = gpuviz.open(cuda.folder / "a.gpuviz").transfers().to_pylist()
    waits = 1 + version("torch").startswith(("2.12.", "2.13."))  # Their `capture_begin` synchronises a stream.
    assert sums(rows, "kind", "pinned") == {("to_device", True): (1, 28), ("wait", None): (waits, 0)}


def copy_among_errors():
    import torch

    runtime, launch_failure, invalid_value = ctypes.CDLL(None), 719, 1
    source, values = torch.ones(4), torch.empty(4, device="cuda")
    with gpuviz.record("a.gpuviz"):
        runtime.standin_fail_pointer_queries(invalid_value)
        values.copy_(source, non_blocking=True)
        assert runtime.cudaPeekAtLastError() == 0
        runtime.standin_set_last_error(launch_failure)
        values.copy_(source, non_blocking=True)
        assert runtime.cudaGetLastError() == launch_failure


def test_the_jobs_pending_error_is_neither_replaced_nor_added_to(fake_gpus):
    fake_gpus.call(copy_among_errors)
    rows = gpuviz.open(fake_gpus.folder / "a.gpuviz").transfers().to_pylist()
    assert sums(rows, "kind", "pinned") == {("to_device", None): (2, 32)}


def flood():
    import torch

    values, scope = torch.empty(4, device="cuda"), {}
    exec("def step(values):\n" + "    values.cpu()\n" * 25, scope)
    began = time.monotonic()
    with gpuviz.record("a.gpuviz"):
        for _ in range(600):
            scope["step"](values)
            gpuviz.step()
    return time.monotonic() - began


def test_a_flood_is_summed_over_steps_and_its_totals_stay_exact(fake_gpus):
    seconds = fake_gpus.call(flood)
    session = gpuviz.open(fake_gpus.folder / "a.gpuviz")
    rows = session.transfers().to_pylist()
    assert sums(rows, "line", "kind") == {
        (line, kind): (600, size) for line in range(2, 27) for kind, size in (("to_host", 600 * 16), ("wait", 0))
    }
    assert 10_000 <= len(rows) <= 10_100 + 100 * seconds
    assert {row["calls"] for row in rows if row["step"] is not None} == {1}
    assert None not in session.steps()["blocked"].to_pylist()[1:]


def report_utilisation():
    import torch

    values = torch.empty(4, device="cuda")
    standin.set_utilisation(40)
    with gpuviz.record("a.gpuviz") as session:
        for _ in range(12):
            time.sleep(0.05)
            values.cpu()
            gpuviz.step()
        time.sleep(0.15)
        session.report()


@pytest.mark.parametrize("off", ["", "transfers", "driver_queries"])
def test_steps_have_the_drivers_utilisation_and_each_column_its_switch(fake_gpus, monkeypatch, off):
    monkeypatch.setenv("GPUVIZ_OFF", off)
    fake_gpus.call(report_utilisation)
    session = gpuviz.open(fake_gpus.folder / "a.gpuviz")
    steps = session.steps().to_pylist()[1:]
    assert steps[-1]["gpu_busy"] == (None if off == "driver_queries" else 0.4)
    assert {step["blocked"] is None for step in steps} == {off == "transfers"}
    assert session.transfers().num_rows == (0 if off == "transfers" else 24)


def train_with_a_pageable_batch():
    import torch

    ctypes.CDLL(None).standin_set_pageable_rate(5)
    standin.set_utilisation(30, is_shared=True)
    batch = torch.empty(40 * MIB)
    with gpuviz.record("a.gpuviz"):
        for _ in range(20):
            line = next_line()
            batch.to("cuda")
            gpuviz.step()
    return line


def test_a_recorded_job_gets_the_hint_with_its_own_line(fake_gpus):
    line = fake_gpus.call(train_with_a_pageable_batch)
    (hint,) = gpuviz.open(fake_gpus.folder / "a.gpuviz").report()["findings"]
    assert (hint["cause"], hint["site"]["line"]) == ("pageable", line)
    assert '  batch.to("cuda", non_blocking=True)' in hint["notes"] and "1 other process," in hint["notes"][-1]
