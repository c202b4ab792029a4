"""A failed or leaking job says what held its memory, to someone who reads its recording later."""

import pytest

import gpuviz

LEAKS = """
import torch

class Trainer:
    def __init__(self):
        self.outputs = ["start"]

trainer, history = Trainer(), []
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters())
for step in range(30):
    batch = torch.ones(100_000)
    {keep}
    model(torch.ones(4)).sum().backward()
    optimizer.step()
"""


def about_memory(session):
    """On a busy machine the job's steps can really be slow, and rightly get a hint."""
    return [each for each in session.report()["findings"] if each["kind"] != "slow_step"]


@pytest.mark.parametrize(
    ("keep", "holder"),
    [
        ("history.append(batch)", "all 30 items of history"),
        ("trainer.outputs.append({'x': batch})", "30 of 31 items of trainer.outputs"),
        ("history.append(batch[:2])", "all 30 items of history (a view of 8 B that keeps 391 KiB)"),
    ],
)
def test_a_leaks_holder_is_saved_at_exit(cpu, keep, holder):
    (cpu.folder / "job.py").write_text(LEAKS.format(keep=keep))
    cpu.run("-m", "gpuviz", "run", "-o", "a.gpuviz", "job.py")
    session = gpuviz.open(cpu.folder / "a.gpuviz")
    (leak,) = about_memory(session)
    assert f"It is held by {holder}, and by batch." in leak["message"]
    (shared,) = about_memory(gpuviz.open(session.export(cpu.folder / "b.gpuviz", redact=True)))
    assert "held by" not in shared["message"]


def run_out_in_a_function():
    import gc
    import weakref

    import torch

    def evaluate():
        logits = [torch.empty(100 << 20, dtype=torch.uint8, device="cuda") for _ in range(3)]
        watchers.append(weakref.ref(logits[0]))
        torch.empty(1 << 50, dtype=torch.uint8, device="cuda")

    watchers = []
    gc.disable()
    try:
        with gpuviz.record("a.gpuviz"):
            evaluate()
    except torch.OutOfMemoryError:
        pass
    return watchers[0]() is None


def test_holders_at_a_fatal_oom_reach_the_log_and_the_file_and_keep_nothing_alive(cuda):
    assert cuda.call(run_out_in_a_function)
    expected = "300 MiB of uint8 [104857600], held by all 3 items of logits, a local of evaluate()"
    (finding,) = gpuviz.open(cuda.folder / "a.gpuviz").report()["findings"]
    assert expected in cuda.stderr and any(note.endswith(expected) for note in finding["notes"])


def run_out_in_a_model():
    import torch

    class Block(torch.nn.Module):
        def forward(self, x):
            hidden = x.exp()
            return torch.empty(1 << 50, device="cuda") + hidden

    model = torch.nn.Sequential(torch.nn.Sigmoid(), torch.nn.Identity(), Block())
    with pytest.raises(torch.OutOfMemoryError), gpuviz.record("a.gpuviz"):
        model(torch.empty(1 << 24, device="cuda", requires_grad=True))


def test_an_oom_in_a_model_names_one_graph_and_not_torchs_own_variables(cuda):
    cuda.call(run_out_in_a_model)
    (finding,) = gpuviz.open(cuda.folder / "a.gpuviz").report()["findings"]
    holders = [note.partition("held by ")[2] for note in finding["notes"] if "held by" in note]
    assert any(each.startswith("x, a local of forward()") for each in holders)
    assert all(each.count("autograd graph") <= 1 and "_call_impl" not in each for each in holders)
