"""Predictions for FSDP2, against rank 0 of real runs that paste the lines which come with them."""

import contextlib
import gc
import os

import pytest
import standin
from processes import Python

import gpuviz
from gpuviz import api
from gpuviz.analysis.prediction.advice.layer_lines import lines_to_shard
from gpuviz.analysis.prediction.step.baseline import baseline_of
from gpuviz.views.state import forecasts

pytestmark = [pytest.mark.xdist_group("sharding"), pytest.mark.slow]
# The model, the batch, and the passes in each step. With a small batch, FSDP's own buffers make the peak.
JOBS = {"small": ("Language", 1, 1), "large": ("Language", 16, 1), "tied, accumulating": ("Translator", 2, 2)}
WIDTH = 256


def lines_for(path, gpus):
    (trace,) = api.run_of(gpuviz.open(path)).traces
    return lines_to_shard(baseline_of(trace, 0).likely, gpus)


def train(job, name, ranks=0, lines=None, limit=None):
    import models
    import torch
    import torch.distributed as dist

    kind, batch, passes = JOBS[job]
    gc.collect(), torch._C._cuda_clearCublasWorkspaces(), torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1] if limit else 1.0)
    if ranks:  # The other ranks do not exist.
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=ranks)
    with contextlib.suppress(torch.OutOfMemoryError), gpuviz.record(f"{job}-{name}.gpuviz"):
        model = getattr(models, kind)(WIDTH)
        if lines:
            exec("\n".join(lines), {"torch": torch, "model": model})
        else:
            model.cuda()
            model = torch.nn.parallel.DistributedDataParallel(model, init_sync=False) if ranks else model
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            for _ in range(passes):
                tokens = torch.zeros(batch, 64, dtype=torch.long, device="cuda")
                model(*[tokens] * (1 + (kind == "Translator"))).logsumexp(-1).sum().backward()
            optimizer.step(), optimizer.zero_grad()
    if ranks:
        dist.destroy_process_group()
    return torch.cuda.max_memory_allocated()


def train_in_each_way(job):
    os.environ["LOCAL_RANK"] = "0"
    peak = train(job, "plain")
    if job == "small":
        train(job, "ddp", ranks=1), train(job, "oom", limit=peak * 0.8), train(job, "unloaded", limit=24 << 20)
    lines = lines_for(f"{job}-plain.gpuviz", 4)
    return {ranks: train(job, f"fsdp{ranks}", ranks, lines) for ranks in ((1, 2, 4) if job == "small" else (4,))}


@pytest.fixture(scope="module")
def python(tmp_path_factory, standin_library, built_hooks):
    return Python(tmp_path_factory.mktemp("sharding"), standin.environment(standin_library, devices=3), device="cuda")


@pytest.fixture(scope="module")
def peaks(python):
    return {job: python.call(train_in_each_way, job) for job in JOBS}


@pytest.fixture
def small(python, peaks):
    return lambda name: gpuviz.open(python.folder / f"small-{name}.gpuviz")


@pytest.mark.parametrize(
    ("job", "start", "gpus"),
    [
        *((job, "plain", 4) for job in JOBS),
        *(("small", start, 2) for start in ("plain", "ddp", "oom", "fsdp1", "fsdp4")),
        ("small", "fsdp2", 4),
    ],
)
def test_the_predicted_peak_is_that_of_the_real_run(python, peaks, job, start, gpus):
    predicted, true = gpuviz.open(python.folder / f"{job}-{start}.gpuviz").what_if(gpus=gpus), peaks[job][str(gpus)]
    assert predicted["peak_allocated"] == pytest.approx(true, rel=0.03)
    assert predicted["low"] <= true <= predicted["high"] and predicted["change"] == f"FSDP2 on {gpus} GPUs"


def test_another_optimizer_keeps_state_for_the_shards_alone(small):
    predicted, true = (small(name).what_if(gpus=4, optimizer="sgd")["peak_allocated"] for name in ("plain", "fsdp4"))
    assert predicted == pytest.approx(true, rel=0.03) and true < small("fsdp4").what_if(gpus=4)["peak_allocated"]


def test_a_model_that_did_not_load_gets_a_floor(small, peaks):
    few, many = (small("unloaded").what_if(gpus=gpus, capacity="1GiB") for gpus in (2, 4))
    assert many["peak_allocated"] < few["peak_allocated"] < peaks["small"]["2"] and few["verdict"] == "unknown"
    assert any("Training with AdamW would add" in note for note in few["notes"])


def test_the_command_prints_the_lines_and_a_sharded_job_needs_only_the_launch(python, peaks):
    printed = python.run("-m", "gpuviz", "what-if", "small-ddp.gpuviz", "--gpus", 4)
    assert "for layer in model.get_submodule('blocks').children():" in printed and "--nproc-per-node 4" in printed
    assert lines_for(python.folder / "small-fsdp2.gpuviz", 8) == ["# Start it with: torchrun --nproc-per-node 8 SCRIPT"]


def test_the_menu_offers_it_and_says_how_to_ask_for_another_size(small):
    (trace,), expected = api.run_of(small("plain")).traces, small("plain").what_if(gpus=4)
    assert forecasts.forecast(trace, 0, "shard over 4 GPUs").peak_allocated == (expected["low"], expected["high"])
    assert "sizes=" in forecasts.forecast(trace, 0, "another length or size")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *(({"gpus": gpus}, "positive whole number") for gpus in (0, 2.5, True, "2")),
        ({"gpus": 2, "optimizer": "adamw8bit"}, "bitsandbytes"),
    ],
)
def test_what_cannot_be_answered_says_why(small, options, cause):
    with pytest.raises(gpuviz.GpuvizError, match=cause):
        small("plain").what_if(**options)
