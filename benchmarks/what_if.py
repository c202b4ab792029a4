"""The allocator model against real runs on a GPU: two workloads, each run under every setting. Also its speed.

python benchmarks/what_if.py
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gpuviz

SETTINGS = [
    "",
    "expandable_segments:True",
    "max_split_size_mb:128",
    "roundup_power2_divisions:4",
    "garbage_collection_threshold:0.4",
]
LIMIT = 6 << 30  # on the process, since garbage collection needs one


def convolutions() -> None:
    """Training on images whose size changes."""
    import torch
    from torch import nn

    widths = [3, 64, 128, 256, 512]
    stages = (
        nn.Sequential(nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU(), nn.Conv2d(b, b, 3, 1, 1), nn.ReLU())
        for a, b in zip(widths, widths[1:], strict=False)
    )
    model = nn.Sequential(*stages).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for side in random.Random(0).choices(range(128, 384, 32), k=16):
        model(torch.randn(32, 3, side, side, device="cuda")).mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def decoding() -> None:
    """Inference with a cache of keys that grows by torch.cat, for prompts of several lengths."""
    import torch

    layers = [torch.nn.Linear(2048, 2048, device="cuda", dtype=torch.half) for _ in range(12)]
    with torch.no_grad():
        for length in random.Random(1).choices(range(100, 1500), k=5):
            caches = [layer(torch.randn(16, length, 2048, device="cuda", dtype=torch.half)) for layer in layers]
            x = caches[-1][:, -1:].clone()
            for _ in range(40):
                for index, layer in enumerate(layers):
                    keys = caches[index] = torch.cat([caches[index], layer(x)], 1)
                    x = (x @ keys.mT).softmax(-1) @ keys


def record(workload: str, path: str) -> None:
    import torch

    torch.cuda.set_per_process_memory_fraction(LIMIT / torch.cuda.mem_get_info()[1])
    with gpuviz.record(path):
        globals()[workload]()
    print(torch.cuda.max_memory_reserved())


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for workload in ("convolutions", "decoding"):
            files = [Path(folder, f"{workload}-{index}.gpuviz") for index in range(len(SETTINGS))]
            jobs = [
                subprocess.Popen(
                    [sys.executable, __file__, workload, file],
                    env=os.environ | {"PYTORCH_CUDA_ALLOC_CONF": conf},
                    stdout=subprocess.PIPE,
                )
                for conf, file in zip(SETTINGS, files, strict=True)
            ]
            truths, session = [int(job.communicate()[0]) for job in jobs], gpuviz.open(files[0])
            print(f"{workload}, predicted from the default run:")
            for conf, truth in zip(SETTINGS, truths, strict=True):
                predicted = session.what_if(conf)["peak_reserved"]
                print(f"  {conf or 'default':34}{truth >> 20:>7,} MiB reserved, error {predicted / truth - 1:+.2%}")
        events, began = session.report()["devices"][0]["events"], time.perf_counter()
        for _ in range(20):
            session.what_if("")
        print(f"{20 * events / (time.perf_counter() - began) / 1e6:.1f} million events a second, reading included")


if __name__ == "__main__":
    record(*sys.argv[1:]) if sys.argv[1:] else main()
