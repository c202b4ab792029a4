"""A leak is found at its true size whatever other loops and cells the recording holds."""

import pytest
from truth import MIB

import gpuviz


def validate(torch, model, history):
    for _ in range(30):
        x = torch.randn(512, 512)
        history.append(model(x).mean())


def train(torch, model, after_step=lambda step: None, steps=8):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(steps):
        model(torch.randn(8, 512)).sum().backward()
        optimizer.step()
        after_step(step)


def leak_in(setting):
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.ReLU(), torch.nn.Linear(512, 1))
    with gpuviz.record() as session:
        if setting == "after another loop":
            data = [torch.randn(256, 512) * 2 for _ in range(10)]  # noqa: F841
        if setting == "after training":
            train(torch, model)
        for _ in range(2 if setting == "twice" else 1):
            validate(torch, model, history := [])
        if setting == "before another loop":
            sums = [(torch.ones(9, 9) * 2).sum().item() for _ in range(50)]  # noqa: F841
        if setting == "before training":
            train(torch, model)
    return session.report()["findings"], len(history)


@pytest.mark.parametrize(
    "setting", ["alone", "after another loop", "before another loop", "after training", "before training", "twice"]
)
def test_other_loops_change_nothing(cpu, setting):
    (leak,), _ = cpu.call(leak_in, setting)
    assert (leak["kind"], leak["cause"], leak["severity"]) == ("leak", "autograd_graph", "problem")
    assert leak["bytes"] == pytest.approx(2 * MIB, rel=0.01)


def leak_now_and_then():
    import torch

    kept = []
    with gpuviz.record() as session:
        train(torch, torch.nn.Linear(512, 1), lambda step: step % 10 or kept.append(torch.empty(4 * MIB)), steps=65)
    return session.report()["findings"]


def test_the_true_period(cpu):
    (leak,) = cpu.call(leak_now_and_then)
    assert "leaks 16 MiB every 10 steps" in leak["message"]


def keep_one_token():
    import torch

    model, features = torch.nn.Linear(256, 256), []
    with gpuviz.record() as session, torch.no_grad():
        for _ in range(20):
            features.append(model(torch.randn(8, 197, 256))[:, 0])  # noqa: PERF401
    return session.report()["findings"]


def test_a_kept_view(cpu):
    (leak,) = cpu.call(keep_one_token)
    assert leak["cause"] == "view" and "a view of 8 KiB" in leak["message"] and ".clone()" in leak["message"]


def run_cells(cells):
    from IPython.core.interactiveshell import InteractiveShell

    shell, problems = InteractiveShell.instance(), []
    shell.run_cell("import torch, gpuviz\nsession = gpuviz.record()", store_history=True)
    for cell in cells:
        shell.run_cell(cell, store_history=True)
        findings = shell.user_ns["session"].report()["findings"]
        problems.append([(each["kind"], each["bytes"]) for each in findings if each["severity"] == "problem"])
    return problems


LOOP = "history = []\nfor _ in range(12):\n    x = torch.ones(512, 512)\n    history.append((x * 2){})"


def test_a_cell_run_again_has_one_leak_and_none_once_it_is_mended(cpu):
    cells = [
        "data = [torch.ones(99) for _ in range(40)]",
        LOOP.format(""),
        LOOP.format(""),
        LOOP.format(".sum().item()"),
    ]
    assert cpu.call(run_cells, cells) == [[], [["leak", MIB]], [["leak", MIB]], []]


TRAINING = """
model, history = torch.nn.Linear(512, 512), []
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(12):
    output = model(torch.ones(512, 512))
    output.sum().backward()
    optimizer.step()
    history.append(output.detach())
"""


def test_a_leak_in_training_is_no_problem_once_it_is_freed(cpu):
    cells = [TRAINING, "del history[0]", "del history"]
    assert cpu.call(run_cells, cells) == [[["leak", MIB]], [["leak", MIB]], []]


def test_an_oom_is_no_problem_once_its_line_has_run(fake_gpus):
    cell = "x = torch.empty({} << 30, dtype=torch.uint8, device='cuda')"
    cells = [cell.format(1000), "y = torch.empty(5, device='cuda')", cell.format(1)]
    assert fake_gpus.call(run_cells, cells) == [[["oom", 1000 << 30]], [["oom", 1000 << 30]], []]
