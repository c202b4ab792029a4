"""Whether a recording keeps up with the fastest possible job, and how large a training job's file gets.

python benchmarks/throughput.py
"""

import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import workloads

import gpuviz


def record(name: str, step: Callable[[], object]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        with gpuviz.record(file := Path(folder, "run.gpuviz")) as session:
            workloads.time_steps(step, 5)
        (device,) = session.report()["devices"]
        size = file.stat().st_size / device["events"]
    print(f"{name} for 5 s: {device['events']:,} events, {device['dropped']} dropped, {size:.2f} bytes an event")


if __name__ == "__main__":
    record("A tight torch.empty loop", lambda: torch.empty(256, device=workloads.DEVICE))
    record("Training GPT-2", workloads.gpt2())
