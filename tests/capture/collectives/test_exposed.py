"""Exposed communication through PyTorch's real NCCL backend, DDP and FSDP2, on the stand-in runtime's streams."""

import statistics

import pytest
import standin

import gpuviz
from gpuviz.units import MILLISECOND as MS

COLLECTIVE_MS, STEPS, LAYERS = 20, 8, 3
FORWARD_MS, BACKWARD_MS = 4, 8


def layers():
    import torch

    class Slow(torch.autograd.Function):
        @staticmethod
        def forward(context, x, weight):
            context.shape = weight.shape
            result = torch.empty_like(x)
            standin.launch(FORWARD_MS)
            return result

        @staticmethod
        def backward(context, gradient):
            results = torch.empty_like(gradient), gradient.new_empty(context.shape)
            standin.launch(BACKWARD_MS)
            return results

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.empty(1 << 19, device="cuda"))

        def forward(self, x):
            return Slow.apply(x, self.weight)

    return torch.nn.Sequential(*(Layer() for _ in range(LAYERS)))


def by_hand(job):
    import torch
    import torch.distributed as dist

    standin.join_nccl_group(COLLECTIVE_MS)
    model, x, side = layers()[0], torch.empty(256, device="cuda"), torch.cuda.Stream()
    gloo = dist.ProcessGroup(dist.HashStore(), 0, 1)
    gloo._register_backend(torch.device("cpu"), gloo.BackendType.GLOO, dist.ProcessGroupGloo(dist.HashStore(), 0, 1))

    def on_side_stream(work):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            work()

    def beside_compute(milliseconds):
        pending = dist.all_reduce(x, async_op=True)
        standin.launch(milliseconds)
        return pending

    def from_side_stream(wait):
        on_side_stream(lambda: dist.all_reduce(x))
        standin.launch(5)
        wait()

    def then_a_wait_for_a_copy():
        beside_compute(25).wait()
        on_side_stream(lambda: standin.launch(30))
        torch.cuda.current_stream().wait_stream(side)

    def then_a_call_on_the_host():
        beside_compute(8).wait()
        torch.cuda.synchronize()
        gloo.allreduce([torch.ones(1)]).wait()

    step = {
        "hidden": lambda: beside_compute(25).wait(),
        "partly hidden": lambda: beside_compute(8).wait(),
        "one blocking and one hidden": lambda: (dist.all_reduce(x), beside_compute(25).wait()),
        "on a side stream": lambda: from_side_stream(lambda: torch.cuda.current_stream().wait_stream(side)),
        "the host waits for the stream": lambda: from_side_stream(side.synchronize),
        "the host waits for an event": lambda: from_side_stream(lambda: side.record_event().synchronize()),
        "the host waits for the device": lambda: from_side_stream(torch.cuda.synchronize),
        "a wait for something else": then_a_wait_for_a_copy,
        "beside a call that no device timed": then_a_call_on_the_host,
    }[job]
    with gpuviz.record("a.gpuviz"):
        for _ in range(STEPS):
            model(x)
            step()
            gpuviz.step()
        torch.cuda.synchronize()
    dist.destroy_process_group()


@pytest.fixture
def rank(fake_gpus, built_hooks):
    return fake_gpus


def later_steps(python):
    """The first step is left out, since a wait is seen only from the step after its first use."""
    assert not python.notices
    first, *later = gpuviz.open(python.folder / "a.gpuviz").steps().to_pylist()
    assert len(later) == STEPS - 1 and first["exposed"] is None
    return later


EXPOSED_MS = {
    "hidden": 0,
    "partly hidden": 12,
    "one blocking and one hidden": 20,
    "on a side stream": 15,
    "the host waits for the stream": 15,
    "the host waits for an event": 15,
    "the host waits for the device": 15,
    "a wait for something else": 0,
}


@pytest.mark.parametrize("job", EXPOSED_MS)
def test_only_the_time_that_compute_waits_for_a_collective_is_exposed(rank, job):
    rank.call(by_hand, job)
    exposed = statistics.median(int(step["exposed"]) for step in later_steps(rank))
    assert exposed == pytest.approx(EXPOSED_MS[job] * MS, abs=2 * MS)


def test_it_is_null_where_the_host_may_have_waited_unseen(rank):
    rank.call(by_hand, "beside a call that no device timed")
    assert {step["exposed"] for step in later_steps(rank)} == {None}


def train(kind):
    import torch
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard

    standin.join_nccl_group(COLLECTIVE_MS)
    model = layers()
    if kind == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1, init_sync=False)
    else:
        for part in (*model, model):
            fully_shard(part)
    optimizer = torch.optim.SGD(model.parameters(), foreach=False)
    with gpuviz.record("a.gpuviz"):
        for _ in range(STEPS):
            model(torch.empty(256, device="cuda")).backward(torch.empty(256, device="cuda"))
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.synchronize()
    dist.destroy_process_group()


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_what_a_step_takes_beyond_its_compute_is_exposed(rank, kind):
    rank.call(train, kind)
    steps = later_steps(rank)  # A step in which the job lost its core also has idle time, so the least is taken.
    computing = min(step["ended_at"] - step["started_at"] - step["exposed"] for step in steps)
    assert computing == pytest.approx(LAYERS * (FORWARD_MS + BACKWARD_MS) * MS, abs=2 * MS)
    assert all(step["exposed"] < step["communication"] for step in steps)
    (hint,) = gpuviz.open(rank.folder / "a.gpuviz").report()["findings"]
    assert hint["cause"] == "communication"
