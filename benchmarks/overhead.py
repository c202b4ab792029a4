"""What watching costs a job, beside PyTorch's recorder and Stormlog, against processes that never load any of them.

python benchmarks/overhead.py [--seconds S] [--copies N] [--modes MODE ...] [--workloads NAME ...]

Each mode has its own Jupyter kernels. They take turns, one step each and in random order, so that a machine's changing
speed affects them all alike. There are three phases: before anything is loaded, while it watches, and after it has
stopped. Two identical processes can differ by a few percent for good, so each kernel's time against the control kernels
is divided by that same ratio from the first phase.
"""

import argparse
import json
import random
import time
from multiprocessing.connection import Listener
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from ipykernels import Kernel
from workloads import ALLOCATIONS_PER_STEP, COLLECT_GARBAGE

from gpuviz.capture.native import build

CONTROL = "never loaded"
RECORD = "import gpuviz; workloads.check_shapes_in_own_time(kernels); session = gpuviz.record()"
# The code that starts each mode, and the code that stops it.
MODES = {
    CONTROL: ("", ""),
    "gpuviz": (RECORD, "session.stop()"),
    "widget": (
        f"{RECORD}; widget = gpuviz.show(session); widget.key",
        "widget.close(); session.stop()",
    ),
    "empty tracker": ("import ctypes; ctypes.CDLL(empty_tracker).attach(); None", ""),
    "recorder": (
        'torch.cuda.memory._record_memory_history(stacks="python", max_entries=10**6)',
        "torch.cuda.memory._record_memory_history(None)",
    ),
    "Stormlog": (
        "from stormlog.tracker import MemoryTracker; tracker = MemoryTracker(); tracker.start_tracking(); None",
        "tracker.stop_tracking(); None",
    ),
}
SHARES_OF_TIME = {"allocation": 0.08, "gpt2": 0.24, "generate": 0.28, "lora": 0.4}
WARM_UP_ROUNDS = dict.fromkeys(SHARES_OF_TIME, 3)
# A recording watches its first 100,000 operators, which is 50 steps of the allocation workload.
LEARNING_ROUNDS = dict.fromkeys(SHARES_OF_TIME, 7) | {"allocation": 60}
Phase = dict[str, list[list[float]]]  # For each workload, each round's time in each kernel.


def everywhere(kernels: list[Kernel], code: list[str]) -> list[object]:
    requests = [kernel.start(own) for kernel, own in zip(kernels, code, strict=True)]
    return [kernel.result(request) for kernel, request in zip(kernels, requests, strict=True)]


def take_turns(kernels: list[Kernel], workloads: list[str], seconds: float, warm_up: dict[str, int]) -> Phase:
    requests, jobs = [], []
    with Listener() as listener:
        for kernel in kernels:
            requests.append(kernel.start(f"workloads.serve(steps, {listener.address!r})"))
            jobs.append(listener.accept())

    def one_round(name: str) -> list[float]:
        times = {}
        for job in random.sample(jobs, len(jobs)):
            job.send(name)
            times[job] = job.recv()
        for kernel in kernels:
            kernel.acknowledge_frames()
        return [times[job] for job in jobs]

    phase: Phase = {name: [] for name in workloads}
    for name, rounds in phase.items():
        # A recording learns each stack and shape once, and a widget builds its screen once. That is not what is timed.
        for _ in range(warm_up[name]):
            one_round(name)
        while any(kernel.widget and kernel.frames < 4 for kernel in kernels):
            one_round(name)
        # What was learnt or imported brings the next full collection forward, and one of those outweighs many steps.
        for job in jobs:
            job.send(COLLECT_GARBAGE)
        for job in jobs:
            job.recv()
        end = time.monotonic() + seconds * SHARES_OF_TIME[name] / sum(map(SHARES_OF_TIME.get, workloads))
        while time.monotonic() < end:
            rounds.append(one_round(name))
    for kernel, job, request in zip(kernels, jobs, requests, strict=True):
        job.send(None)
        kernel.result(request)
    return phase


def build_empty_tracker() -> Path:
    def compile_it(torch: ModuleType, scratch: Path, library: Path) -> str:
        compiling, linking = build.torch_flags(torch)
        return build.run_compiler([*compiling, source, "-o", library, *linking])

    return build.cached(torch, "empty tracker", [source := Path(__file__).with_name("empty_tracker.cpp")], compile_it)


def against_controls(rounds: list[list[float]], modes: np.ndarray, mode: str) -> tuple[float, float]:
    """The mean logarithm of a mode's time over the controls' time, and its standard error.

    It is a mean because a median would leave out the few steps that a profiler's own thread interrupts.
    """
    times = np.log(rounds)
    by_round = times[:, modes == mode].mean(axis=1) - times[:, modes == CONTROL].mean(axis=1)
    return by_round.mean(), by_round.std() / np.sqrt(len(by_round))


def summarise(phases: dict[str, Phase], modes: np.ndarray) -> None:
    for workload, before in phases["before"].items():
        base = np.median(before) * (1e6 / ALLOCATIONS_PER_STEP if workload == "allocation" else 1e3)
        unit = "µs" if workload == "allocation" else "ms"
        print(f"{workload}: {base:.2f} {unit}, {len(before)} rounds in a phase, ± one standard error")
        for mode in dict.fromkeys(modes[modes != CONTROL]):
            bias, bias_error = against_controls(before, modes, mode)
            costs = []
            for phase in list(phases)[1:]:
                mean, error = against_controls(phases[phase][workload], modes, mode)
                ratio, error = np.exp(mean - bias), np.hypot(error, bias_error)
                added = f"{(ratio - 1) * base:+.2f} ± {error * base:.2f} µs"
                costs.append(f"{phase} {added if workload == 'allocation' else f'x{ratio:.3f} ± {error:.3f}'}")
            print(f"  {mode:<14}", ", ".join(costs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=100, help="for each phase")
    parser.add_argument("--copies", type=int, default=2, help="kernels for each mode whose cost is small")
    parser.add_argument("--modes", nargs="+", default=list(MODES)[1:], choices=list(MODES)[1:])
    parser.add_argument("--workloads", nargs="+", default=list(SHARES_OF_TIME), choices=list(SHARES_OF_TIME))
    parser.add_argument("--no-stopped", action="store_true", help="leave out the third phase")
    parser.add_argument("--save", type=Path, help="write every time to this JSON file")
    options = parser.parse_args()
    copies = {CONTROL: options.copies + 1, "recorder": 1, "Stormlog": 1}
    modes = [mode for mode in (CONTROL, *options.modes) for _ in range(copies.get(mode, options.copies))]
    kernels = [Kernel() for _ in modes]
    try:
        setup = f"import torch, workloads; kernels = {len(kernels)}; steps = workloads.prepare({options.workloads})"
        if "empty tracker" in modes:
            setup += f"; empty_tracker = {str(build_empty_tracker())!r}"
        print(*everywhere(kernels, [f"{setup}; workloads.describe_machine()"] * len(kernels))[:1])
        phases = {"before": take_turns(kernels, options.workloads, options.seconds, WARM_UP_ROUNDS)}
        for kernel, key in zip(kernels, everywhere(kernels, [MODES[mode][0] for mode in modes]), strict=True):
            if isinstance(key, str):
                kernel.open_widget(key)
        phases["watching"] = take_turns(kernels, options.workloads, options.seconds, LEARNING_ROUNDS)
        if not options.no_stopped:
            everywhere(kernels, [MODES[mode][1] for mode in modes])
            phases["stopped"] = take_turns(kernels, options.workloads, options.seconds / 2, WARM_UP_ROUNDS)
    finally:
        for kernel in kernels:
            kernel.close()
    if options.save:
        options.save.write_text(json.dumps({"modes": modes, "phases": phases}))
    summarise(phases, np.array(modes))
    print("Frames that each widget sent:", [kernel.frames for kernel in kernels if kernel.widget])


if __name__ == "__main__":
    main()
