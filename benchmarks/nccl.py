"""Collectives on real NCCL ranks, beside torch.profiler: their number, their times, and what watching costs.

torchrun --standalone --nproc-per-node 2 benchmarks/nccl.py
"""

import contextlib
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

import gpuviz

RANK = int(os.environ.get("RANK", 0))


def start() -> None:
    """With too few GPUs the ranks share one. NCCL allows that if it takes them for different hosts."""
    shared = torch.cuda.device_count() < int(os.environ["WORLD_SIZE"])
    if shared:
        os.environ.update(NCCL_HOSTID=f"rank{RANK}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(device := torch.device("cuda", 0 if shared else RANK))
    dist.init_process_group("nccl", device_id=device)


def distributed_model(kind: str, width: int, layers: int, bucket_mib: int | None = None) -> torch.nn.Module:
    torch.manual_seed(0)
    model: torch.nn.Module = torch.nn.Sequential(*[torch.nn.Linear(width, width) for _ in range(layers)]).cuda()
    if kind == "fsdp":
        from torch.distributed.fsdp import fully_shard

        for part in (*model.children(), model):
            fully_shard(part)
    else:
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=bucket_mib)
        if kind == "ddp-hook":
            model.register_comm_hook(None, fp16_compress_hook)
    return model


def trainer(kind: str) -> Callable[[int], list[float]]:
    model = distributed_model(kind, width=1024, layers=4, bucket_mib=5)
    optimizer = torch.optim.AdamW(model.parameters())

    def train(steps: int) -> list[float]:
        losses = []
        for _ in range(steps):
            loss = model(torch.randn(512, 1024, device="cuda")).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            torch.cuda.synchronize()
            losses.append(loss.item())
        return losses

    return train


def against_profiler(kind: str) -> dict[str, float]:
    """Errors are medians, in milliseconds."""
    train = trainer(kind)
    with tempfile.TemporaryDirectory() as folder, gpuviz.record(Path(folder, "run.gpuviz")) as session:
        train(3)
        with torch.profiler.profile() as profile:
            began = time.time_ns()
            train(10)
        profile.export_chrome_trace(f"{folder}/trace.json")
        trace = json.loads(Path(folder, "trace.json").read_text())
        ours = sorted(session.collectives(start=began).to_pylist(), key=lambda row: row["started_at"])
    kernels = [event for event in trace["traceEvents"] if event.get("cat") == "kernel" and "nccl" in event["name"]]
    pairs = list(zip(ours, sorted(kernels, key=lambda kernel: kernel["ts"]), strict=False))
    starts = [abs(row["started_at"] - trace["baseTimeNanoseconds"] - kernel["ts"] * 1e3) for row, kernel in pairs]
    lengths = [abs(row["ended_at"] - row["started_at"] - kernel["dur"] * 1e3) for row, kernel in pairs]
    counts = {"gpuviz": len(ours), "profiler": len(kernels), "estimated": sum(row["estimated"] for row in ours)}
    return counts | {"start error": statistics.median(starts) / 1e6, "length error": statistics.median(lengths) / 1e6}


def call_time(group: dist.ProcessGroup, async_op: bool) -> float:
    """The median time that the caller spends in one, in microseconds."""
    tensor, times = torch.ones(256, device="cuda"), []
    for _ in range(12):
        for _ in range(8):
            began = time.perf_counter()
            dist.all_reduce(tensor, group=group, async_op=async_op)
            times.append(time.perf_counter() - began)
        torch.cuda.synchronize()
    return statistics.median(times) * 1e6


def cost(async_op: bool) -> str:
    """A group each, since NCCL's timing stays on in a group that has been watched."""
    groups, times = [dist.new_group(), dist.new_group()], [list[float](), list[float]()]
    with tempfile.TemporaryDirectory() as folder:
        for watched in (False, True) * 10:
            with gpuviz.record(Path(folder, "run.gpuviz"), overwrite=True) if watched else contextlib.nullcontext():
                times[watched].append(call_time(groups[watched], async_op))
    off, on = map(statistics.median, times)
    return f"{'Asynchronous' if async_op else 'Blocking'} all_reduce: {off:.1f} µs a call, gpuviz +{on - off:.1f} µs"


if __name__ == "__main__":
    start()
    lines = [f"{torch.cuda.get_device_name()}, torch {torch.__version__}", cost(False), cost(True)]
    lines += [f"{kind}: {against_profiler(kind)}" for kind in ("ddp", "ddp-hook", "fsdp")]
    if RANK == 0:
        print(*lines, sep="\n")
    dist.destroy_process_group()
