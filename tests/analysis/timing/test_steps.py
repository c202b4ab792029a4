"""Steps whose parts take known times, on real CPU tensors and real gloo ranks."""

import time

import pytest
import traces
from screen import frame_of

import gpuviz
from gpuviz.analysis.timing.steps import PARTS
from gpuviz.api import report_text
from gpuviz.session.tables.step_rows import Step
from gpuviz.units import MILLISECOND as MS
from gpuviz.views.screen import Screen


def train(data_ms, passes=1, optimizers=1, marks_steps=False):
    """Returns the true nanoseconds in each part of each step, by the job's own clock."""
    import torch

    class Slow(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            time.sleep(0.010)
            return x * 2

        @staticmethod
        def backward(context, gradient):
            time.sleep(0.020)
            return gradient * 2

    class SlowSGD(torch.optim.SGD):
        def step(self):
            time.sleep(0.005)

    truth, model = [], torch.nn.Linear(64, 64)
    updaters = [SlowSGD(model.parameters()) for _ in range(optimizers)]

    def timed(part, work):
        began = time.time_ns()
        result = work()
        truth[-1][part] += time.time_ns() - began
        return result

    with gpuviz.record("a.gpuviz"):
        for step in range(12):
            truth.append(dict.fromkeys(PARTS, 0))
            for _ in range(passes):
                timed("between", lambda: time.sleep(data_ms / 1000))
                x = torch.ones(8 + step, 64)
                timed("backward", timed("forward", lambda: Slow.apply(model(x)).sum()).backward)  # noqa: B023
            timed("optimizer", lambda: [updater.step() for updater in updaters])
            if marks_steps:
                gpuviz.step()
    return truth


@pytest.mark.parametrize("job", [(15,), (15, 3), (15, 1, 2), (15, 1, 1, True)])
def test_the_parts_are_the_jobs_own_and_add_up(cpu, job):
    truth = cpu.call(train, *job)
    session = gpuviz.open(cpu.folder / "a.gpuviz")
    steps = session.steps().to_pylist()
    assert len(steps) == len(truth)
    for part in PARTS:  # The median ignores a step in which the job lost its core between two readings of the clock.
        errors = sorted(abs(step[part] - true[part]) for step, true in zip(steps[1:], truth[1:], strict=True))
        assert errors[len(errors) // 2] < 3 * MS
    for step in steps:
        assert sum(step[part] for part in PARTS) == step["ended_at"] - step["started_at"]
        assert (step["communication"], step["waiting"], step["exposed"]) == (0, 0, 0)
    assert max(step["peak_allocated"] for step in steps) == session.report()["devices"][0]["peak_allocated"]
    assert steps[2]["peak_allocated"] < steps[-1]["peak_allocated"]
    middle = (steps[5]["started_at"] + steps[5]["ended_at"]) // 2
    assert session.steps(start=middle, end=middle).to_pylist()[0]["forward"] == steps[5]["forward"]


def test_slow_data_is_a_hint_and_is_drawn(cpu):
    cpu.call(train, 120)
    session = gpuviz.open(cpu.folder / "a.gpuviz")
    (finding,) = session.report()["findings"]
    assert (finding["kind"], finding["cause"], finding["severity"]) == ("slow_step", "data", "hint")
    assert "ms between steps, " in report_text(session) and session.report()["typical_step"]["between"] >= 120 * MS
    (screen := Screen(session._run, ["steps"])).draw()
    drawn = frame_of(screen, "steps")["steps"]["backward"] * 1e9
    assert drawn == pytest.approx(session.steps()["backward"].to_pylist())


def infer(device):
    import torch

    with gpuviz.record("a.gpuviz"):
        for _ in range(10):
            torch.empty(1 << 20, device=device)
            gpuviz.step()
    gpuviz.step()


@pytest.mark.parametrize("mode", ["native", "history"])
def test_a_loop_with_no_optimizer_and_a_gpu_whose_times_are_unknown(fake_gpus, mode):
    fake_gpus.call(infer, "cuda", GPUVIZ_CAPTURE=mode)
    steps = gpuviz.open(fake_gpus.folder / "a.gpuviz").steps().to_pylist()
    assert [step["step"] for step in steps] == list(range(10))
    assert {(step["peak_allocated"], step["forward"], step["between"]) for step in steps} == {(4 << 20, None, None)}


def test_chunks_change_no_peak(tmp_path, small_chunks, monkeypatch):
    ends = [traces.START + n * 7 * MS for n in range(1, 30)]
    monkeypatch.setattr(traces, "names", lambda names=traces.names: names() + [Step(end, end - 1) for end in ends])
    times, by_owner = traces.levels(traces.write(tmp_path / "a.gpuviz", traces.random_rows(4, 6000)))
    for step in gpuviz.open(tmp_path / "a.gpuviz").steps().to_pylist():
        first, last = times.searchsorted([step["started_at"], step["ended_at"]], "right")
        assert step["peak_allocated"] == by_owner[max(first - 1, 0) : last].sum(axis=1).max()


def train_in_a_closure():
    import torch

    def closure():
        kept.append(torch.ones(1 << 16))
        optimizer.zero_grad()
        model(torch.ones(8, 64)).sum().backward()

    with gpuviz.record("a.gpuviz"):
        model, kept = torch.nn.Linear(64, 64), []
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(10):
            optimizer.step(closure)


def test_a_step_that_runs_inside_the_optimizers_as_under_lightning(cpu):
    cpu.call(train_in_a_closure)
    session = gpuviz.open(cpu.folder / "a.gpuviz")
    assert all(step[part] > 0 for step in session.steps().to_pylist()[1:] for part in PARTS)
    assert [(each["kind"], each["bytes"]) for each in session.report()["findings"]] == [("leak", 4 << 16)]
    saved = session.report()["devices"][0]["peak_allocated"] - session.what_if(optimizer="sgd")["peak_allocated"]
    assert 2 <= saved / (65 * 64 * 4) <= 4.1  # Adam's two moments, and up to two temporaries.
