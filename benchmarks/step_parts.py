"""A step's parts and its exposed communication on real NCCL ranks, beside what torch.profiler shows of the same steps.

torchrun --standalone --nproc-per-node 2 benchmarks/step_parts.py
"""

import json
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import nccl
import numpy as np
import torch
import torch.distributed as dist
from torch.profiler import record_function

import gpuviz
from gpuviz.analysis.intervals import Intervals, merged, overlap
from gpuviz.analysis.timing.steps import PARTS

STEPS, WARM_UP = 8, 4
Event = dict[str, Any]


def trainer(kind: str) -> Callable[[], None]:
    """The batch is large enough for the GPU, and not the host, to set the pace."""
    model = nccl.distributed_model(kind, width=2048, layers=8)
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> None:
        with record_function("between"):
            optimizer.zero_grad()
            batch = torch.randn(16384, 2048, device="cuda")
        with record_function("forward"):
            loss = model(batch).square().mean()
        with record_function("backward"):
            loss.backward()
        with record_function("optimizer"):
            optimizer.step()

    return step


def _intervals(events: list[Event]) -> Intervals:
    starts, lengths = (np.array([event[name] * 1000 for event in events], np.int64) for name in ("ts", "dur"))
    return merged(starts, starts + lengths)


def profiled_steps(events: list[Event]) -> list[dict[str, int]]:
    """Each step but the first, in nanoseconds. A part ends with the last kernel that was launched in it.

    Exposed time is that in which an NCCL kernel runs and no other does, as in Holistic Trace Analysis.
    """
    kernels = [event for event in events if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
    launches = [event for event in events if event.get("cat") in ("cuda_runtime", "cuda_driver")]
    launched_at = {event["args"]["correlation"]: event["ts"] for event in launches}
    ranges = [event for event in events if event.get("cat") == "user_annotation" and event["name"] in PARTS]

    def done_by(time: float) -> int:
        before = [kernel for kernel in kernels if launched_at.get(kernel["args"]["correlation"], time) < time]
        return int(_intervals(before).ends[-1])

    ends = np.array(sorted(done_by(each["ts"] + each["dur"]) for each in ranges)).reshape(-1, len(PARTS))
    spans, parts = Intervals(ends[:-1, -1], ends[1:, -1]), np.diff(np.column_stack([ends[:-1, -1], ends[1:]]))
    computing = [kernel for kernel in kernels if "nccl" not in kernel["name"]]
    exposed = overlap(spans, *_intervals(kernels)) - overlap(spans, *_intervals(computing))
    return [dict(zip((*PARTS, "exposed"), row, strict=True)) for row in np.column_stack([parts, exposed]).tolist()]


def against_profiler(kind: str) -> dict[str, tuple[float, float]]:
    """For each figure, its median share of the step's length: gpuviz's, and then the profiler's."""
    step = trainer(kind)
    with tempfile.TemporaryDirectory() as folder, gpuviz.record(Path(folder, "run.gpuviz")) as session:
        for _ in range(WARM_UP):
            step()
        with torch.profiler.profile() as profile:
            for _ in range(STEPS + 1):
                step()
            torch.cuda.synchronize()
        profile.export_chrome_trace(f"{folder}/trace.json")
        theirs = profiled_steps(json.loads(Path(folder, "trace.json").read_text())["traceEvents"])
        ours = session.steps().to_pylist()[-STEPS:]
    length = statistics.median(sum(each[part] for part in PARTS) for each in theirs)

    def share(steps: list[dict[str, int]], name: str) -> float:
        return round(statistics.median(each[name] for each in steps) / length, 3)

    return {name: (share(ours, name), share(theirs, name)) for name in (*PARTS, "exposed")}


if __name__ == "__main__":
    nccl.start()
    lines = [f"{torch.cuda.get_device_name()}, torch {torch.__version__}; shares of a step, (gpuviz, profiler)"]
    lines += [f"{kind}: {against_profiler(kind)}" for kind in ("ddp", "fsdp")]
    if nccl.RANK == 0:
        print(*lines, sep="\n")
    dist.destroy_process_group()
