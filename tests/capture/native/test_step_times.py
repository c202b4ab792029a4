"""A GPU's step times, against events that the job records itself. The host runs ahead of the device throughout."""

import contextlib
import ctypes
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import standin

import gpuviz
from gpuviz.analysis.timing.steps import PARTS
from gpuviz.units import MILLISECOND as MS

pytestmark = pytest.mark.whole_gpu

STEPS = 10


def train(data_ms=0, passes=1, optimizers=1, closure=False, where="default"):
    """Returns the true nanoseconds in each part of each step."""
    import torch

    slow = standin.operator_taking(forward_ms=10, backward_ms=20)

    class Model(torch.nn.Module):
        def forward(self):
            return slow(torch.empty(256, device="cuda", requires_grad=True))

    class SlowSGD(torch.optim.SGD):
        def step(self, closure=None):
            closure and closure()
            timed("optimizer", lambda: standin.launch(5))

    def timed(part, work):
        (began := torch.cuda.Event(enable_timing=True)).record()
        result = work()
        (ended := torch.cuda.Event(enable_timing=True)).record()
        events[-1].append((part, began, ended))
        return result

    def both_passes():
        loss = timed("forward", model)
        timed("backward", lambda: loss.backward(torch.empty(256, device="cuda")))

    def load():
        if data_ms:
            torch.cuda.synchronize()
            time.sleep(data_ms / 1000)

    events, model = [], Model()
    updaters = [SlowSGD([torch.nn.Parameter(torch.empty(1))]) for _ in range(optimizers)]
    with gpuviz.record("a.gpuviz"), contextlib.ExitStack() as stack:
        if where == "side stream":
            stack.enter_context(torch.cuda.stream(torch.cuda.Stream()))
        elif where == "private pool":
            stack.enter_context(torch.cuda.use_mem_pool(torch.cuda.MemPool()))
        for _ in range(STEPS):
            events.append([])
            for _ in range(0 if closure else passes):
                timed("between", load)
                both_passes()
            for updater in updaters:
                updater.step(both_passes if closure else None)
        torch.cuda.synchronize()
    return [{p: sum(a.elapsed_time(b) for name, a, b in step if name == p) * MS for p in PARTS} for step in events]


JOBS = {
    "never synchronising": {},
    "waiting for data": {"data_ms": 60},
    "accumulating": {"data_ms": 10, "passes": 3},
    "two optimizers": {"optimizers": 2},
    "a closure": {"closure": True},
    "a MemPool": {"where": "private pool"},
}


def run(python, **options):
    truth = python.call(
        train, *({"data_ms": 0, "passes": 1, "optimizers": 1, "closure": False, "where": ""} | options).values()
    )
    return truth, gpuviz.open(python.folder / "a.gpuviz")


@pytest.mark.parametrize("job", JOBS)
def test_the_parts_are_the_devices_and_add_up(cuda, job):
    truth, session = run(cuda, **JOBS[job])
    steps = session.steps().to_pylist()
    assert len(steps) == STEPS
    for part in PARTS:  # The median ignores a step in which the job lost its core between two events.
        errors = sorted(abs(step[part] - true[part]) for step, true in zip(steps, truth, strict=True))
        assert errors[STEPS // 2] < 2 * MS
    for step, following in zip(steps, [*steps[1:], None], strict=True):
        assert sum(step[part] for part in PARTS) == step["ended_at"] - step["started_at"]
        assert not following or following["started_at"] == step["ended_at"]
    hints = [each["cause"] for each in session.report()["findings"] if each["kind"] == "slow_step"]
    assert hints == (["data"] if job == "waiting for data" else [])


def test_where_events_on_the_default_stream_could_mislead_the_parts_are_null(cuda, monkeypatch):
    monkeypatch.setenv("GPUVIZ_DEBUG", "1")
    steps = run(cuda, where="side stream")[1].steps().to_pylist()
    assert len(steps) == STEPS and {step[part] for step in steps for part in PARTS} == {None}
    assert any("a step was not timed" in line and "runs on a side stream" in line for line in cuda.notices)


def small_step():
    import torch

    model = torch.nn.Linear(8, 8, device="cuda")
    optimizer, x = torch.optim.SGD(model.parameters()), torch.empty(8, device="cuda")

    def step():
        model(x).backward(torch.empty(8, device="cuda"))
        standin.launch(2)
        optimizer.step()

    return step


def use_the_allocator_during_each_event():
    """Returns, for each event, whether another thread could take the allocator's lock meanwhile."""
    import torch

    from gpuviz.capture.native.tracker import load_tracker

    def take_the_lock():
        if threading.current_thread() is threading.main_thread():
            could.append(not wait([pool.submit(tracker.reserved_and_retries, 0)], timeout=20).not_done)
        return 0

    step, tracker, could = small_step(), load_tracker(torch), []
    torch.autograd.set_multithreading_enabled(False)
    with gpuviz.record(), ThreadPoolExecutor(1) as pool, standin.before_each_record(take_the_lock):
        step()
    return could


def test_no_event_is_recorded_under_the_allocators_lock(fake_gpus):
    assert fake_gpus.call(use_the_allocator_during_each_event) == [True] * 5


def fail_to_record_events(jobs_error):
    import torch

    class Model(torch.nn.Module):
        def forward(self):
            return torch.empty(256, device="cuda")

    runtime, model, invalid_handle = ctypes.CDLL(None), Model(), 400
    with gpuviz.record():
        model()
        gpuviz.step()
        with standin.before_each_record(lambda: invalid_handle):
            runtime.standin_set_last_error(jobs_error)
            model()
            gpuviz.step()
            return runtime.cudaGetLastError()


@pytest.mark.parametrize(("jobs_error", "cause"), [(0, "would not record an event"), (9, "had a CUDA error pending")])
def test_the_job_finds_its_own_cuda_error_and_none_of_ours(fake_gpus, monkeypatch, jobs_error, cause):
    monkeypatch.setenv("GPUVIZ_DEBUG", "1")
    assert fake_gpus.call(fail_to_record_events, jobs_error) == jobs_error
    assert cause in fake_gpus.stderr


def train_without_shapes():
    import torch

    step = small_step()
    with gpuviz.record("a.gpuviz", shapes=False):
        for _ in range(3):
            step()
            torch.cuda.synchronize()


def test_steps_are_timed_without_shapes(fake_gpus):
    fake_gpus.call(train_without_shapes)
    session = gpuviz.open(fake_gpus.folder / "a.gpuviz")
    assert [step["backward"] is None for step in session.steps().to_pylist()] == [False] * 3
    assert set(session.allocations()["operator"].to_pylist()) == {None}


def step_inside_backward_too():
    import torch

    model = torch.nn.Linear(8, 8, bias=False, device="cuda")
    optimizer, x = torch.optim.SGD(model.parameters()), torch.empty(8, device="cuda")
    with gpuviz.record("a.gpuviz"):
        for _ in range(2):
            model(x).backward(x)
            optimizer.step()
        model.weight.register_post_accumulate_grad_hook(lambda weight: optimizer.step())
        for _ in range(3):
            model(x).backward(x)


def test_an_optimizer_that_steps_inside_backward_is_seen(cuda):
    cuda.call(step_inside_backward_too)
    assert gpuviz.open(cuda.folder / "a.gpuviz").steps().num_rows == 5


def many_short_steps():
    import torch

    class Model(torch.nn.Module):
        def forward(self):
            return torch.empty(256, device="cuda")

    with gpuviz.record("a.gpuviz"):
        (model := Model())()  # CUDA can take longer to start than the loop lasts.
        until = time.monotonic() + 1
        while time.monotonic() < until:
            model()
            gpuviz.step()
            time.sleep(0.0001)


def test_very_short_steps_are_only_sampled(cuda):
    cuda.call(many_short_steps)
    forward = gpuviz.open(cuda.folder / "a.gpuviz").steps()["forward"]
    assert 3 <= len(forward) - forward.null_count < len(forward) / 2
