"""Jobs that wait for their input, on real CPU tensors and real DataLoader workers."""

import inspect
import time

import pytest
from screen import frame_of

import gpuviz
from gpuviz.analysis.timing.findings import slow_steps
from gpuviz.units import MILLISECOND as MS
from gpuviz.views.screen import Screen


def train(epochs=1, batches=10, start_ms=0, load_ms=0, every=1, logs=False, **options):
    import torch

    class Slow(torch.nn.Module):
        def forward(self, x, milliseconds):
            x = x * 2
            time.sleep(milliseconds / 1000)
            return x + 1

    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return batches

        def __getitem__(self, index):
            return slow(torch.ones(64), load_ms * (index % every == every - 1))

    model, slow = torch.nn.Linear(64, 64), Slow()
    optimizer = torch.optim.SGD(model.parameters())
    loader = torch.utils.data.DataLoader(Data(), worker_init_fn=lambda _: time.sleep(start_ms / 1000), **options)
    with gpuviz.record("a.gpuviz"):
        for _ in range(epochs):
            for x in loader:  # loader
                slow(model(x), 25).sum().backward()
                if logs:
                    model.weight.norm().item()
                    time.sleep(0.2)  # logging
                    model.bias.norm().item()
                optimizer.step()


def train_with(options):
    train(**options)


def run(cpu, **options):
    cpu.call(train_with, options)
    session = gpuviz.open(cpu.folder / "a.gpuviz")
    report = session.report()
    return session, report["typical_step"], [each for each in report["findings"] if each["kind"] == "slow_step"]


def line_of(tag):
    lines, first = inspect.getsourcelines(train)
    return first + next(n for n, text in enumerate(lines) if text.rstrip().endswith(f"# {tag}"))


def test_a_transform_is_loading_and_no_forward_pass(cpu):
    session, step, (hint,) = run(cpu, load_ms=200)
    assert step["between"] >= step["loading"] >= 200 * MS and 25 * MS <= step["forward"] < 150 * MS
    assert (hint["cause"], hint["site"]["line"]) == ("data", line_of("loader"))
    assert "Raise num_workers from 0" in hint["message"]

    # The same job, on a host that has a hundredth of its memory free.
    host = session._run.traces[0].notes.host
    host.rows["free"] = host.rows["limit"] // 100
    (hint,) = slow_steps(session._run)
    assert "Do not add workers, since host memory is short" in hint.message and "num_workers" not in hint.message


def test_logging_after_backward_is_no_forward_pass_and_its_line_is_named(cpu):
    _, step, (hint,) = run(cpu, logs=True)
    assert step["between"] >= 200 * MS and step["forward"] < 150 * MS
    assert hint["site"]["line"] == line_of("logging") and "num_workers" not in hint["message"]


def test_a_stall_at_every_twelfth_batch_is_judged_by_the_whole_run(cpu):
    session, step, (hint,) = run(cpu, batches=48, load_ms=1500, every=12)
    assert step["loading"] < step["length"] / 2
    assert hint["cause"] == "data" and "in bursts" in hint["notes"][0]
    (screen := Screen(session._run, ["steps"])).draw()
    steps = session.steps().to_pylist()[1:]
    share = sum(step["loading"] for step in steps) / (steps[-1]["ended_at"] - steps[0]["started_at"])
    assert frame_of(screen, "steps")["loading_share"] == pytest.approx(share) and share > 0.5


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_that_restart_at_each_epoch_and_the_cure(cpu, persistent):
    _, _, hints = run(cpu, epochs=4, batches=6, start_ms=500, num_workers=1, persistent_workers=persistent)
    assert [(h["cause"], h["site"]["line"]) for h in hints] == ([] if persistent else [("restarts", line_of("loader"))])
    assert persistent or ("3 times" in hints[0]["message"] and "persistent_workers=True" in hints[0]["message"])


def start_workers_slowly():
    import os

    os.register_at_fork(before=lambda: time.sleep(0.3))
    train(epochs=3, batches=2, num_workers=1, multiprocessing_context="fork")


def test_the_time_to_start_workers_is_loading(cpu):
    cpu.call(start_workers_slowly)
    steps = gpuviz.open(cpu.folder / "a.gpuviz").steps().to_pylist()
    assert min(steps[2]["loading"], steps[4]["loading"]) >= 300 * MS


def test_a_pause_holds_the_typical_step(cpu):
    session, step, _ = run(cpu, batches=12)
    screen = Screen(session._run, ["steps"])
    early = session.steps().to_pylist()[1]
    screen.focus.set(paused_at=early["ended_at"])
    screen.draw()
    assert frame_of(screen, "steps")["typical"]["length"] * 1e9 == pytest.approx(
        early["ended_at"] - early["started_at"]
    )


def serve():
    import torch

    model, head = torch.nn.Linear(64, 64), torch.nn.Softmax(0)
    with gpuviz.record("a.gpuviz"), torch.no_grad():
        for size in range(1, 9):
            head(model(torch.ones(size, 64)))
            time.sleep(0.03)


def test_a_server_has_a_step_for_each_call_and_no_hint(cpu):
    cpu.call(serve)
    session = gpuviz.open(cpu.folder / "a.gpuviz")
    steps = session.steps().to_pylist()
    assert [step["step"] for step in steps] == list(range(8)) and not session.report()["findings"]
    assert all(step["forward"] > 0 and step["between"] >= 30 * MS and step["backward"] == 0 for step in steps[:-1])
