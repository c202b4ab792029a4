"""Gradients that are reduced in every micro-batch, on real gloo ranks. The hint's lines are pasted in and run."""

import os
import pathlib
import textwrap

import pytest
from screen import frame_of

import gpuviz
from gpuviz.views.screen import Screen

PASSES, STEPS = 4, 7
PLAIN = "loss = model(x).square().mean(); loss.backward()"
MISPLACED = f"""
loss = model(x).square().mean()
with contextlib.nullcontext() if i == {PASSES - 1} else model.no_sync():
    loss.backward()
"""


def rank_trains(rank, store, wrapper, micro_batch):
    import contextlib
    import time

    import torch
    import torch.distributed as dist
    from torch.distributed import fsdp

    dist.init_process_group("gloo", store.as_uri(), world_size=2, rank=rank)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(768, 768), torch.nn.Linear(768, 768))
    if wrapper == "DDP":
        model = torch.nn.parallel.DistributedDataParallel(model)
    elif wrapper == "FSDP":
        model = fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    else:
        fsdp.fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    optimizer, code = torch.optim.SGD(model.parameters(), 0.1), compile(micro_batch, "job.py", "exec")
    for _ in range(STEPS):
        time.sleep(0.01)
        for i in range(PASSES):
            exec(code, {"model": model, "x": torch.ones(2, 768) * (i + rank) / 9, "i": i, "contextlib": contextlib})
        optimizer.step()
        optimizer.zero_grad()
    weight = next(model.parameters()).detach()
    store.with_name(f"weights-{rank}").write_text(str(getattr(weight, "to_local", weight.clone)().abs().sum().item()))
    dist.destroy_process_group()


def train(folder, wrapper, micro_batch):
    import torch

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with gpuviz.record(f"{folder}/"):
        arguments = pathlib.Path(f"{folder}-store").absolute(), wrapper, micro_batch
        torch.multiprocessing.start_processes(rank_trains, arguments, 2, start_method="fork")
    return float(pathlib.Path("weights-0").read_text())


def hints(session):
    # On a busy machine a rank may really be late, and the report then names only that.
    from gpuviz.analysis.timing.findings import slow_steps

    return [each for each in slow_steps(session._run) if each.cause == "reductions"]


def reductions(session):
    calls = session.collectives(rank=0).to_pylist()
    return sum(call["operation"].startswith(("all_reduce", "reduce_scatter")) for call in calls)


@pytest.mark.parametrize(
    ("wrapper", "micro_batch"),
    [("DDP", MISPLACED), *(pytest.param(name, PLAIN, marks=pytest.mark.slow) for name in ("FSDP", "FSDP2"))],
    ids=["DDP", "FSDP", "FSDP2"],
)
def test_the_pasted_lines_reduce_once_and_train_the_same(cpu, built_hooks, wrapper, micro_batch):
    weights = cpu.call(train, "before", wrapper, micro_batch)
    (hint,) = hints(before := gpuviz.open(cpu.folder / "before"))
    assert hint.message.startswith(f"{wrapper} reduces the same gradients {PASSES} times")
    assert hint.owner.site.file == "job.py"
    lines = textwrap.dedent("\n".join(note for note in hint.notes if note.startswith(" ")))
    fixed = f"{lines}\n{'    ' * lines.endswith(':')}{PLAIN}"
    assert cpu.call(train, "after", wrapper, fixed) == pytest.approx(weights, rel=1e-5)
    assert not hints(after := gpuviz.open(cpu.folder / "after"))
    assert reductions(after) < reductions(before) / (PASSES - 1)

    screen = Screen(after._run, ["steps"])
    screen.focus.set(panes={"steps": 1})
    screen.draw()
    shown = frame_of(screen, "steps")["ranks"]
    assert [step["rank"] for step in shown] == [0, 1]
    assert shown[0]["backward"] * 1e9 == pytest.approx(after.report()["typical_step"]["backward"])
