"""Checks that a job whose inputs grow is warned before it runs out, and that the size it is told is the true limit.

    python benchmarks/near_limit.py [--at-once N] [JOB ...]

Each job runs in its own process under a limit of 3 GiB, and asks for its findings after each step. The true limit is
the first size that runs out, in steps of 2%. It exits with 1 if a job is not warned, or is told a size over 10% off.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import gpuviz

CAPACITY, GROWTH, TOLERANCE = 3 << 30, 1.02, 0.1


def language_model(torch, attention, batch, *, trains=True, passes=1):
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        vocab_size=8000, hidden_size=512, intermediate_size=1536, num_hidden_layers=4, num_attention_heads=8
    )
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention, dtype=torch.bfloat16).cuda()
    optimizer = torch.optim.AdamW(model.train(trains).parameters())

    def step(length):
        for _ in range(passes):
            ids = torch.zeros(batch, length, dtype=torch.long, device="cuda")
            with torch.set_grad_enabled(trains):
                loss = model(ids, labels=ids, use_cache=False).loss
            if trains:
                loss.backward()
        if trains:
            optimizer.step()
            optimizer.zero_grad()

    return step


def over_floats(torch, shape, layers):
    model = torch.nn.Sequential(*layers).cuda()
    optimizer = torch.optim.AdamW(model.parameters())

    def step(size):
        model(torch.zeros(shape(size), device="cuda")).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def frames(torch):
    layers = [layer for _ in range(8) for layer in (torch.nn.Linear(2048, 2048), torch.nn.GELU())]
    return over_floats(torch, lambda size: (8, size, 2048), layers)


def images(torch):
    layers = [layer for n in range(6) for layer in (torch.nn.Conv2d(32 if n else 3, 32, 3, padding=1), torch.nn.GELU())]
    return over_floats(torch, lambda side: (4, 3, side, side), layers)


# Each job's step, and the size that it starts from.
JOBS = {
    "eager": (lambda torch: language_model(torch, "eager", 2), 900),
    "sdpa": (lambda torch: language_model(torch, "sdpa", 8), 900),
    "accumulating": (lambda torch: language_model(torch, "eager", 1, passes=2), 1400),
    "inference": (lambda torch: language_model(torch, "eager", 4, trains=False), 1400),
    "frames": (frames, 1000),
    "images": (images, 350),
}


def run(name: str) -> dict:
    import torch

    torch.cuda.set_per_process_memory_fraction(CAPACITY / torch.cuda.get_device_properties(0).total_memory)
    torch.backends.cuda.enable_cudnn_sdp(False)  # It takes long to plan each new length.
    torch.backends.cudnn.enabled = "Stand-in" not in torch.cuda.get_device_name()
    (make, size), warnings = JOBS[name], []
    with tempfile.TemporaryDirectory() as folder, gpuviz.record(f"{folder}/job.gpuviz") as session:
        step = make(torch)
        while True:
            try:
                step(size)
            except torch.OutOfMemoryError:
                break
            warnings += [each for each in session.report()["findings"] if each["kind"] == "near_limit"]
            size = round(size * GROWTH)
    return {"limit": 12 * size**2 if name == "images" else size, "warnings": warnings}


def judge(name: str) -> bool:
    done = subprocess.run([sys.executable, __file__, "--inside", name], capture_output=True, text=True, check=False)
    if done.returncode:
        print(f"{name}: failed\n{done.stderr[-2000:]}")
        return False
    result = json.loads(done.stdout.splitlines()[-1])
    limit, warnings = result["limit"], result["warnings"]
    errors = [each["input_limit"] / limit - 1 for each in warnings]
    if not errors:
        print(f"{name}: ran out at {limit:,} with no warning")
        return False
    told = f"warned in {len(errors)} steps before, {min(errors):+.1%} to {max(errors):+.1%} off"
    print(f"{name}: ran out at {limit:,}; {told}. First: {warnings[0]['message']}")
    return max(map(abs, errors)) <= TOLERANCE


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--at-once", type=int, default=len(JOBS))
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    options, began = parser.parse_args(), time.monotonic()
    if options.inside:
        print(json.dumps(run(options.inside)))
        sys.exit()
    with ThreadPoolExecutor(options.at_once) as pool:
        passed = list(pool.map(judge, options.jobs or JOBS))
    print(f"{sum(passed)} of {len(passed)} within {TOLERANCE:.0%}, in {time.monotonic() - began:.0f} s")
    sys.exit(not all(passed))
