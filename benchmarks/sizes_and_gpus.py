"""Predictions for twice the length or side, and for FSDP2 on two and four GPUs, against real runs.

    python benchmarks/sizes_and_gpus.py [--at-once N] [--keep FOLDER] [--only sizes|gpus]

Each run is a process of its own, and the ranks share one GPU. The truth is torch's own peak.
"""

import argparse
import contextlib
import json
import os
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import scalable_models
import torch
import torch.distributed as dist
import torch.distributed.fsdp

import gpuviz

STEPS, TIMEOUT_S = 2, 55
SIZES_WITHIN, GPUS_WITHIN = 0.03, 0.05
RANKS = (2, 4)


def train(job, size, how):
    """`how` is "plain", "ddp" or "fsdp". Returns the model."""
    torch.manual_seed(0)
    model, layers, loss = job.build()
    if how == "fsdp":
        for part in (*layers, model):
            dist.fsdp.fully_shard(part)
    else:
        model.cuda()
    wrapped = torch.nn.parallel.DistributedDataParallel(model, init_sync=False) if how == "ddp" else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    for _ in range(STEPS):
        loss(wrapped, size).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.cuda.synchronize()
    return wrapped


class Run:
    def __init__(self, folder, job, size, how="plain", ranks=1):
        self.job, self.size, self.how, self.ranks = job, size, how, ranks
        self.stem = Path(folder) / f"{job.name}-{size}-{how}-{ranks}"

    def on_rank(self, rank, alone):
        """With `alone`, the other ranks do not exist, which only the stand-in runtime allows."""
        torch.set_num_threads(1)
        with gpuviz.record(f"{self.stem}.gpuviz") if not rank else contextlib.nullcontext():
            if self.how != "plain":
                # NCCL lets ranks share a GPU if it takes them for different hosts.
                os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
                torch.cuda.set_device(0)
                store = dist.HashStore() if alone else dist.FileStore(f"{self.stem}.store", self.ranks)
                dist.init_process_group("nccl", store=store, rank=rank, world_size=self.ranks)
            self.model = train(self.job, self.size, self.how)  # It outlives the recording, as a script's does.
        peaks = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        if not rank:
            Path(f"{self.stem}.json").write_text(json.dumps(peaks))
        if self.how != "plain" and not alone:
            dist.barrier()
            dist.destroy_process_group()

    def start(self, alone):
        """Forks save each run the import of torch. This process never touches CUDA."""
        for rank in range(1 if alone else self.ranks):
            if pid := os.fork():
                yield pid
                continue
            try:
                signal.alarm(TIMEOUT_S)
                self.on_rank(rank, alone)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)

    @property
    def session(self):
        return gpuviz.open(f"{self.stem}.gpuviz")


def run_all(runs, at_once, alone):
    running = set()
    for run in sorted(runs, key=lambda run: -run.ranks):
        while running and len(running) + (1 if alone else run.ranks) > at_once:
            running.discard(os.wait()[0])
        running.update(run.start(alone))
    while running:
        running.discard(os.wait()[0])


def is_close(label, start, question, truth, within):
    try:
        allocated, reserved = json.loads(Path(f"{truth.stem}.json").read_text())
        predicted = start.session.what_if(**question())
    except (OSError, gpuviz.GpuvizError) as error:
        print(f"{label:<44} FAILED: {error}")
        return False
    error, is_inside = predicted["peak_allocated"] / allocated - 1, predicted["low"] <= allocated <= predicted["high"]
    print(
        f"{label:<44} {allocated >> 20:>6} MiB  allocated {error:+.2%}  reserved "
        f"{predicted['peak_reserved'] / reserved - 1:+.2%}{'' if is_inside else '  OUTSIDE THE RANGE'}"
        f"{'' if abs(error) <= within else '  MISSED'}"
    )
    return abs(error) <= within


def for_sizes(folder, job):
    """The runs, and the comparisons to make of them."""
    half, own, twice = (Run(folder, job, size) for size in (job.size // 2, job.size, job.size * 2))

    def question():
        return {"also": half.session, "sizes": (own.size, half.size, twice.size)}

    return [half, own, twice], [(f"{job.name}: {own.size} to {twice.size}", own, question, twice, SIZES_WITHIN)]


def for_gpus(folder, job, ddp_ranks):
    plain, sharded = Run(folder, job, job.size), {ranks: Run(folder, job, job.size, "fsdp", ranks) for ranks in RANKS}
    others = [Run(folder, job, job.size, "ddp", ddp_ranks), Run(folder, job, job.size, "fsdp", 1)] if ddp_ranks else []
    starts = [plain, *others, *sharded.values()]
    return starts, [
        (f"{job.name}: {start.how} on {start.ranks} to fsdp on {n}", start, lambda n=n: {"gpus": n}, truth, GPUS_WITHIN)
        for start in starts
        for n, truth in sharded.items()
        if start is not truth
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--at-once", type=int, default=16, help="the most processes")
    parser.add_argument("--keep", type=Path, help="leave the recordings in this folder, and use those that are there")
    parser.add_argument("--only", choices=("sizes", "gpus"))
    parser.add_argument("--stand-in", action="store_true", help="run only rank 0, and without cuDNN")
    options, began = parser.parse_args(), time.perf_counter()
    torch.backends.cudnn.enabled = not options.stand_in
    torch.backends.cuda.enable_cudnn_sdp(not options.stand_in)
    with tempfile.TemporaryDirectory() as temporary:
        (folder := options.keep or Path(temporary)).mkdir(exist_ok=True)
        plans = [for_sizes(folder, job) for job in scalable_models.BY_SIZE if options.only != "gpus"]
        for number, job in enumerate(scalable_models.BY_GPUS if options.only != "sizes" else ()):
            plans.append(for_gpus(folder, job, ddp_ranks=0 if number else 1 if options.stand_in else 2))
        runs = [run for runs, _ in plans for run in runs if not Path(f"{run.stem}.json").exists()]
        run_all(runs, options.at_once, options.stand_in)
        met = [is_close(*comparison) for _, comparisons in plans for comparison in comparisons]
    print(f"{sum(met)} of {len(met)} are within their target ({time.perf_counter() - began:.0f} s)")
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
