"""The parts of a profiler trace's steps come from its own spans, or are null."""

import json

import pytest

import gpuviz
from gpuviz.analysis.timing.steps import PARTS
from gpuviz.units import MILLISECOND as MS

START_US = 4e12


def steps_of(path, *, backward_thread, with_kernels=True, correlated=True):
    """The host launches a step in 100 ms, after 20 ms of loading. The GPU takes 190 forward and 800 backward."""
    events = []

    def span(name, category, start, length, tid=7, **args):
        times = {"ts": START_US + start * 1000, "dur": length * 1000}
        events.append({"ph": "X", "cat": category, "name": name, "pid": 7, "tid": tid, **times, "args": args})

    def kernel(launched, start, length):
        if with_kernels:
            span("cudaLaunchKernel", "cuda_runtime", launched, 0.01, correlation=len(events))
            span("a_kernel", "kernel", start, length, 0, **({"correlation": len(events) - 1} if correlated else {}))

    for step in range(8):
        at, node = step * 1020, {"Sequence number": step}
        span("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", "user_annotation", at, 20)
        span("aten::to", "cpu_op", at + 5, 1, **node)  # It announces the number that the next operator takes.
        span("aten::mm", "cpu_op", at + 20, 30, **node)
        kernel(at + 21, at + 21, 189)
        scalar = {"Device Type": 0, "Device Id": -1, "Addr": 4096, "Bytes": 8, "Total Allocated": 8}
        events.append({"ph": "i", "name": "[memory]", "tid": 7, "ts": START_US + (at + 22) * 1000, "args": scalar})
        span("autograd::engine::evaluate_function: MmBackward0", "cpu_op", at + 50, 60, backward_thread, **node)
        kernel(at + 51, at + 210, 800)
        span("Optimizer.step#SGD.step", "user_annotation", at + 110, 10)
        kernel(at + 111, at + 1010, 10)
    path.write_text(json.dumps({"baseTimeNanoseconds": 1_750_000_000 * 10**9, "traceEvents": events}))
    return gpuviz.open(path).steps().to_pylist()


def in_ms(step):
    return [step[name] / MS for name in ("loading", *PARTS)]


def test_a_gpus_parts_are_the_times_of_their_kernels(tmp_path):
    steps = steps_of(tmp_path / "a.json", backward_thread=8)
    assert [in_ms(step) for step in steps[1:]] == [[20, 20, 190, 800, 10]] * 7
    assert steps[0]["ended_at"] - steps[0]["started_at"] == 1000 * MS


def test_a_cpus_parts_are_its_spans(tmp_path):
    assert in_ms(steps_of(tmp_path / "a.json", backward_thread=7, with_kernels=False)[3]) == [20, 920, 30, 60, 10]


@pytest.mark.parametrize("options", [{"with_kernels": False}, {"correlated": False}])
def test_without_its_kernels_a_gpus_parts_are_null(tmp_path, options):
    steps = steps_of(tmp_path / "a.json", backward_thread=8, **options)
    assert {step[name] for step in steps for name in ("loading", *PARTS)} == {None}
    assert [(step["ended_at"] - step["started_at"]) // MS for step in steps] == [115, *[1020] * 7]


def profile_training():
    import time

    import torch

    model = torch.nn.Linear(64, 64)
    optimizer = torch.optim.SGD(model.parameters())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for x in torch.utils.data.DataLoader(range(8), collate_fn=lambda _: time.sleep(0.15) or torch.ones(64)):
            (y := model(x)).register_hook(lambda gradient: time.sleep(0.02))
            y.sum().backward()
            optimizer.step()
    profile.export_chrome_trace("a.json")


def test_a_real_trace_shows_its_loading_and_its_backward_pass(cpu):
    cpu.call(profile_training)
    report = gpuviz.open(cpu.folder / "a.json").report()
    assert report["typical_step"]["loading"] >= 150 * MS > report["typical_step"]["backward"] >= 20 * MS
    assert [each["cause"] for each in report["findings"]] == ["data"]
