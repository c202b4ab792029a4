"""Predictions for another length or side, from two recordings, against real runs at that size."""

import json

import pytest
from processes import Python

import gpuviz

pytestmark = pytest.mark.xdist_group("any_size")
SIZES = {"attention": (64, 128, 256), "volume": (8, 12, 24), "recurrent": (50, 100, 200)}


def record_each_size():
    import torch
    from torch import nn

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv = nn.Linear(32, 96)

        def forward(self, x):
            query, key, value = self.qkv(x).chunk(3, -1)
            return ((query @ key.mT).softmax(-1) @ value)[:, 1:].tanh()

    class Recurrent(nn.RNNCell):
        def forward(self, frames):
            state = None
            for frame in frames:
                state = super().forward(frame, state)
            return state

    jobs = {
        "attention": (Attention, lambda n: (8, n, 32)),
        "volume": (lambda: nn.Sequential(nn.Linear(4, 32), nn.GELU(), nn.Linear(32, 4)), lambda n: (n, n, n, 4)),
        "recurrent": (lambda: Recurrent(4, 64), lambda n: (n, 32, 4)),
    }
    for job, (build, shape) in jobs.items():
        for size in SIZES[job]:
            with gpuviz.record(f"{job}-{size}.gpuviz"):
                optimizer = torch.optim.AdamW((model := build()).parameters())
                for _ in range(3 if size == SIZES[job][0] else 2):
                    model(torch.randn(shape(size))).sum().backward()
                    optimizer.step(), optimizer.zero_grad()


@pytest.fixture(scope="module")
def python(tmp_path_factory, built_tracker):
    python = Python(tmp_path_factory.mktemp("sizes"), {"CUDA_VISIBLE_DEVICES": ""})
    python.call(record_each_size)
    return python


def opened(python, job, size):
    return gpuviz.open(python.folder / f"{job}-{size}.gpuviz")


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (2, 1, 0)])
@pytest.mark.parametrize("job", SIZES)
def test_the_peak_at_a_third_size(python, job, order):
    sizes = tuple(SIZES[job][n] for n in order)
    this, also, wanted = (opened(python, job, size) for size in sizes)
    predicted, true = this.what_if(also=also, sizes=sizes), wanted.report()["devices"][0]["peak_allocated"]
    assert predicted["peak_allocated"] == pytest.approx(true, rel=0.03)
    assert predicted["low"] <= true <= predicted["high"]


def test_the_command_combines_it_with_the_batch_and_promises_no_fit(python):
    command = ["-m", "gpuviz", "what-if", "attention-64.gpuviz", "--also", "attention-128.gpuviz", "--json"]
    (answer,) = json.loads(python.run(*command, "--sizes", 64, 128, 256, "--batch-scale", 2, "--capacity", "1GiB"))
    expected = opened(python, "attention", 256).what_if(batch_scale=2)
    assert answer["peak_allocated"] == pytest.approx(expected["peak_allocated"], rel=0.03)
    assert (answer["change"], answer["verdict"]) == ("a size of 256 and 2 times the batch", "should fit")


@pytest.mark.parametrize(
    ("also", "sizes", "cause"),
    [
        (None, (64, 128, 256), "needs also"),
        (("attention", 128), (64, 64, 256), "another size"),
        (("attention", 128), (64, 128), "three numbers"),
        (("attention", 128), "abc", "three numbers"),
        (("attention", 128), (64, 128, float("nan")), "positive number"),
        (("attention", 128), (128, 64, 256), "opposite direction"),
        (("attention", 64), (64, 128, 256), "same sizes"),
        (("recurrent", 100), (64, 100, 256), "the same job"),
    ],
)
def test_what_cannot_be_answered_says_why(python, also, sizes, cause):
    with pytest.raises(gpuviz.GpuvizError, match=cause):
        opened(python, "attention", 64).what_if(also=also and opened(python, *also), sizes=sizes)
