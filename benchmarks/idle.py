"""Checks the hints about an idle GPU, and what recording copies and waits costs. It needs a GPU of its own.

    python benchmarks/idle.py [--out FOLDER] [--seconds S] [--overhead-seconds S] [NAME ...]

Each faulty job must get a hint that names its line, and the job with that hint applied must be faster. Healthy jobs
must get none. All jobs start up together, and then take turns on the GPU.
"""

import argparse
import contextlib
import fcntl
import gc
import json
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gpuviz

HERE = Path(__file__).resolve().parent
# The cause of each fault's hint, and a part of the line that it must name.
FAULTS = {
    "item": ("waits", "p.grad.norm().item()"),
    "pageable": ("pageable", "images.to("),
    "slow": ("data", "time.sleep("),
}
VARIANTS = ("good", "one_item", "launch_bound", *FAULTS, *(f"{name}_fixed" for name in FAULTS))
SCRIPTS = ("sasrec_next_item", "patchtst_weather_forecast", "nerf_scene_fit", "ppo_from_pixels", "meshgraphnet_flow")
WARM_UP_STEPS, WAITS = 3, 500


class SlowBatches:
    """Each batch takes 100 ms to read."""

    def __init__(self, batch):
        self.batch = batch

    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        time.sleep(0.1)
        return self.batch


def train_resnet(variant):
    import torch
    import torchvision

    shape = (8, 3, 64, 64) if variant == "launch_bound" else (256, 3, 224, 224)
    batch = torch.empty(shape).uniform_()
    if variant != "pageable":
        batch = batch.pin_memory()
    batches = iter(lambda: batch, None)
    if variant == "slow":
        batches = SlowBatches(batch)
    elif variant == "slow_fixed":  # The workers only wait, since this machine's memory is not what is measured.
        batches = (batch for _ in torch.utils.data.DataLoader(SlowBatches(0), batch_size=None, num_workers=6))
    model = torchvision.models.resnet34().cuda().to(memory_format=torch.channels_last)
    optimizer, labels = torch.optim.AdamW(model.parameters()), torch.zeros(len(batch), dtype=torch.long, device="cuda")
    weights = list(model.parameters())
    for images in batches:
        inputs = images.to("cuda", non_blocking=True)
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(inputs.to(memory_format=torch.channels_last)), labels)
        loss.backward()
        if variant == "item":
            log = [(p.grad.norm().item(), p.grad.max().item(), p.norm().item(), p.std().item()) for p in weights]
        elif variant == "item_fixed":
            log = [(p.grad.norm().detach(), p.grad.max().detach(), p.norm().detach(), p.std().detach()) for p in weights]  # fmt: skip # noqa: E501
            log = torch.stack([value for values in log for value in values]).tolist()
        optimizer.step()
        optimizer.zero_grad()
        if variant in ("one_item", "launch_bound"):
            loss.item()


def take_turn(folder, name, names):
    """Wait until every job has warmed up or ended, and then for the GPU. It is held until the process ends."""
    (folder / f"{name}.ready").touch()
    while not all((folder / f"{other}.ready").exists() for other in names):
        time.sleep(0.2)
    fcntl.flock(os.open(folder / "lock", os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX)


def timed_job(folder, name, names, seconds):
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    ends = []

    def after_step(*call):
        if len(ends) == WARM_UP_STEPS:
            torch.cuda.synchronize()
            take_turn(folder, name, names)
        ends.append(time.perf_counter())
        if len(ends) > WARM_UP_STEPS + 10 and ends[-1] - ends[WARM_UP_STEPS] > seconds:
            raise SystemExit

    register_optimizer_step_post_hook(after_step)
    with gpuviz.record(folder / f"{name}.gpuviz", overwrite=True):
        with contextlib.suppress(SystemExit):
            if name in VARIANTS:
                train_resnet(name)
            sys.path.insert(0, str(HERE / "jobs"))
            sys.argv = [name, "--steps", "200"]
            runpy.run_path(str(HERE / "jobs" / f"{name}.py"), run_name="__main__")
        torch.cuda.synchronize()
        step = (time.perf_counter() - ends[WARM_UP_STEPS]) / (len(ends) - WARM_UP_STEPS - 1)
        gc.freeze()  # The other jobs need not wait for a search of this one's heap.
    return {"step_ms": step * 1e3}


def overhead(folder, names, seconds):
    """A step of little else but waits, in short recordings with and without the switch, in the order ABBA."""
    import torch

    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(10))).cuda()
    optimizer, inputs = torch.optim.SGD(model.parameters(), lr=0), torch.ones(8, 64, device="cuda")
    weights = list(model.parameters()) * (WAITS // 20)

    def steps(count):
        began = time.perf_counter()
        for _ in range(count):
            model(inputs).sum().backward()
            [p.grad.norm().item() for p in weights]
            optimizer.step()
        return (time.perf_counter() - began) / count

    def recorded(off):
        os.environ["GPUVIZ_OFF"] = off
        with gpuviz.record(folder / f"overhead-{off or 'on'}.gpuviz", overwrite=True, shapes=False):
            steps(2)
            return steps(10)

    recorded("")
    gc.freeze()
    take_turn(folder, "overhead", names)
    pairs, began = [], time.perf_counter()
    while len(pairs) < 2 or time.perf_counter() - began < seconds:
        times = {off: recorded(off) for off in ("", "transfers")[:: 1 if len(pairs) % 2 else -1]}
        pairs.append((times[""], times["transfers"]))
    ratios = [on / off for on, off in pairs]
    error = statistics.stdev(ratios) / len(ratios) ** 0.5
    step = statistics.mean(off for _, off in pairs)
    return {"step_ms": step * 1e3, "ratio": statistics.mean(ratios), "error": error, "pairs": pairs}


def judge(folder, name, results):
    session = gpuviz.open(folder / f"{name}.gpuviz")
    hints = [each for each in session.report()["findings"] if each["kind"] == "slow_step"]
    steps = session.steps().to_pylist()[WARM_UP_STEPS + 1 :]
    busy = [step["gpu_busy"] for step in steps if step["gpu_busy"] is not None]
    passed = not hints
    if name in FAULTS:
        cause, text = FAULTS[name]
        lines = Path(__file__).read_text().splitlines()
        named = [lines[each["site"]["line"] - 1] for each in hints if each["cause"] == cause and each["site"]]
        fixed = results.get(f"{name}_fixed", {"step_ms": 0})["step_ms"]
        passed = len(hints) == 1 and any(text in line for line in named) and fixed < results[name]["step_ms"]
    utilisation = f"{statistics.median(busy):.0%}" if busy else "unknown"
    print(f"{'ok  ' if passed else 'FAIL'} {name}: {results[name]['step_ms']:.1f} ms, GPU busy {utilisation}")
    for hint in hints:
        print(f"       {hint['cause']}: {hint['message']}", *hint["notes"], sep="\n         ")
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*VARIANTS, *SCRIPTS, "overhead"])
    parser.add_argument("--out", type=Path, default=None)
    parser.add_argument("--seconds", type=float, default=2, help="for each job")
    parser.add_argument("--overhead-seconds", type=float, default=90)
    parser.add_argument("--job", help=argparse.SUPPRESS)
    options = parser.parse_args()
    folder, names = options.out or Path(tempfile.mkdtemp()), options.names
    if name := options.job:
        try:
            if name == "overhead":
                result = overhead(folder, names, options.overhead_seconds)
            else:
                result = timed_job(folder, name, names, options.seconds)
        finally:
            (folder / f"{name}.ready").touch()
        (folder / f"{name}.json").write_text(json.dumps(result))
        os._exit(0)  # The next job gets the GPU at once.
    folder.mkdir(parents=True, exist_ok=True)
    for stale in (*folder.glob("*.ready"), *folder.glob("*.json")):
        stale.unlink()
    command = [sys.executable, __file__, *sys.argv[1:], "--out", str(folder), "--job"]
    jobs = [subprocess.Popen([*command, name], stdout=subprocess.DEVNULL) for name in names]
    passed = not any([job.wait() for job in jobs])  # noqa: C419 (each is waited for)
    results = {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}
    if cost := results.pop("overhead", None):
        print(
            f"{WAITS} waits in a step of {cost['step_ms']:.1f} ms: {cost['ratio']:.4f}x ± {cost['error']:.4f} "
            f"(standard error of {len(cost['pairs'])} pairs)"
        )
    return not all([passed, *(judge(folder, name, results) for name in results)])


if __name__ == "__main__":
    sys.exit(main())
