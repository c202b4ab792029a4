"""Jobs for real NCCL ranks under torchrun. Each asserts for itself."""

import contextlib
import json
import pathlib
import sys
import time

import nccl
import step_parts
import torch
import torch.distributed as dist
from nccl import RANK

import gpuviz


def as_many_as_the_profiler_sees(kind):
    found = nccl.against_profiler(kind)
    assert found["gpuviz"] == found["profiler"] > 0 == found["estimated"], found


def parts_as_the_profiler_sees(kind):
    found = step_parts.against_profiler(kind)
    assert all(abs(a - b) <= (0.1 if name == "exposed" else 0.05) for name, (a, b) in found.items()), found


def write_history(kind, watched):
    with gpuviz.record() if watched == "on" else contextlib.nullcontext():
        torch.cuda.memory._record_memory_history(context=None)
        losses = nccl.trainer(kind)(6)
        entries = torch.cuda.memory._snapshot()["device_traces"][torch.cuda.current_device()]
    sizes = [entry["size"] for entry in entries if entry["action"] == "alloc"]
    pathlib.Path(f"{watched}-{RANK}.json").write_text(json.dumps([losses, sizes]))


def odd_calls():
    x, other = torch.ones(1 << 16, device="cuda"), 1 - RANK
    with gpuviz.record("run") as session:
        dist.all_to_all_single(torch.empty(2 + 8 * RANK, device="cuda"), x[:6], [1 + 4 * RANK] * 2, [1, 5])
        messages = [dist.P2POp(dist.isend, x, other), dist.P2POp(dist.irecv, x.clone(), other)]
        for work in dist.batch_isend_irecv(messages):
            work.wait()
        (dist.send if RANK else dist.recv)(x, other)
        with dist._coalescing_manager(device=x.device):
            dist.all_reduce(x), dist.all_reduce(x.clone())
        pending = dist.all_reduce(x, async_op=True)
        pending.wait()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            dist.all_reduce(x)
            time.sleep(0.1)  # a query of any event would now spoil the capture
        graph.replay()
        dist.barrier()
        torch.cuda.synchronize()
        rows, findings = session.collectives(rank=RANK).to_pylist(), session.report()["findings"]
    single = "send" if RANK else "recv"
    expected = ["all_to_all", "send", "recv", single, *["all_reduce"] * 4, "barrier"]
    assert [row["operation"] for row in rows] == expected, rows
    assert [row["captured"] for row in rows].index(True) == 6 and not findings, (rows, findings)
    assert all(row["captured"] or row["issued_at"] <= row["started_at"] <= row["ended_at"] for row in rows), rows
    assert [row["source"] for row in rows if row["estimated"]] == [rows[7]["source"]] == ["replay"], rows
    graph.reset()


def hang_then_abort():
    group, x = dist.new_group(), torch.ones(1 << 18, device="cuda")
    dist.all_reduce(x, group=group)
    torch.cuda.synchronize()
    if RANK == 0:
        dist.all_reduce(x, group=group, async_op=True)
    time.sleep(12)
    dist.distributed_c10d._abort_process_group(group)


def straggle():
    train = nccl.trainer("ddp")
    for _ in range(12):
        time.sleep(0.08 * RANK)
        train(1)


if __name__ == "__main__":
    nccl.start()
    globals()[sys.argv[1]](*sys.argv[2:])
    dist.destroy_process_group()
