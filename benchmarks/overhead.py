"""What watching costs a job, beside PyTorch's recorder and Stormlog, against processes that never load any of them.

python benchmarks/overhead.py [--error E] [--seconds S] [--copies N] [--modes MODE ...] [--workloads NAME ...]

Each mode has its own Jupyter kernels. They take turns, one step each and in random order, so that a machine's changing
speed affects them all alike. There are three phases: before anything is loaded, while it watches, and after it has
stopped. Two identical processes can differ by a few percent for good, so each kernel's time against the control kernels
is divided by that same ratio from the first phase. A workload runs until its standard error is small enough.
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
WORKLOADS = ("gpt2", "generate", "lora", "resnet", "allocation")
WARM_UP_ROUNDS = dict.fromkeys(WORKLOADS, 3)
# A recording learns stacks and shapes in its first steps, so those are reported apart.
LEARNING_ROUNDS = dict.fromkeys(WORKLOADS, 60) | {"resnet": 10}
FEWEST_ROUNDS = 15
Rounds = list[list[float]]  # Each round's time in each kernel.
Phase = dict[str, Rounds]


def everywhere(kernels: list[Kernel], code: list[str]) -> list[object]:
    requests = [kernel.start(own) for kernel, own in zip(kernels, code, strict=True)]
    return [kernel.result(request) for kernel, request in zip(kernels, requests, strict=True)]


def take_turns(
    kernels: list[Kernel], modes: np.ndarray, options: argparse.Namespace, warm_up: dict[str, int]
) -> list[Phase]:
    """The rounds of the warm-up, and those after it."""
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

    def is_precise(rounds: Rounds) -> bool:
        """A ratio combines the errors of two phases."""
        errors = (against_controls(rounds, modes, mode)[1] for mode in options.modes)
        return len(rounds) >= FEWEST_ROUNDS and max(errors) <= options.error / np.sqrt(2)

    first: Phase = {}
    phase: Phase = {name: [] for name in options.workloads}
    for name, rounds in phase.items():
        first[name] = [one_round(name) for _ in range(warm_up[name])]
        while any(kernel.widget and kernel.frames < 4 for kernel in kernels):  # A widget builds its screen once.
            one_round(name)
        # What was learnt or imported brings the next full collection forward, and one of those outweighs many steps.
        for job in jobs:
            job.send(COLLECT_GARBAGE)
        for job in jobs:
            job.recv()
        end = time.monotonic() + options.seconds
        while not rounds or (time.monotonic() < end and not is_precise(rounds)):
            rounds.append(one_round(name))
    for kernel, job, request in zip(kernels, jobs, requests, strict=True):
        job.send(None)
        kernel.result(request)
    return [first, phase]


def build_empty_tracker() -> Path:
    def compile_it(torch: ModuleType, scratch: Path, library: Path) -> str:
        compiling, linking = build.torch_flags(torch)
        return build.run_compiler([*compiling, source, "-o", library, *linking])

    return build.cached(torch, "empty tracker", [source := Path(__file__).with_name("empty_tracker.cpp")], compile_it)


def against_controls(rounds: Rounds, modes: np.ndarray, mode: str) -> tuple[float, float]:
    """The mean logarithm of a mode's time over the controls' time, and its standard error.

    It is a mean because a median would leave out the few steps that a profiler's own thread interrupts.
    """
    times = np.log(rounds)
    by_round = times[:, modes == mode].mean(axis=1) - times[:, modes == CONTROL].mean(axis=1)
    return by_round.mean(), by_round.std() / np.sqrt(len(by_round))


def added_at_first(first: Rounds, later: Rounds, modes: np.ndarray, mode: str, before: Rounds) -> str:
    """The time that a mode added to its first steps in all. The error comes from the later steps' noise."""
    times, (bias, bias_error) = np.array(first), against_controls(before, modes, mode)
    usual = times[:, modes == CONTROL].mean(axis=1).sum() * np.exp(bias)
    error = np.hypot(against_controls(later, modes, mode)[1] * np.sqrt(len(later) / len(first)), bias_error) * usual
    return f"first {len(first)} steps {times[:, modes == mode].mean(axis=1).sum() - usual:+.2f} ± {error:.2f} s"


def summarise(phases: dict[str, Phase], first: Phase, modes: np.ndarray) -> None:
    for workload, before in phases["before"].items():
        base = np.median(before) * (1e6 / ALLOCATIONS_PER_STEP if workload == "allocation" else 1e3)
        unit = "µs" if workload == "allocation" else "ms"
        print(f"{workload}: {base:.2f} {unit}, {len(before)} rounds in a phase, ± one standard error")
        for mode in dict.fromkeys(modes[modes != CONTROL]):
            bias, bias_error = against_controls(before, modes, mode)
            costs = []
            for phase in list(phases)[1:]:
                mean, error = against_controls(phases[phase][workload], modes, mode)
                ratio = np.exp(mean - bias)
                error = ratio * np.hypot(error, bias_error)  # The errors are those of logarithms.
                added = f"{(ratio - 1) * base:+.2f} ± {error * base:.2f} µs"
                costs.append(f"{phase} {added if workload == 'allocation' else f'x{ratio:.3f} ± {error:.3f}'}")
            costs.append(added_at_first(first[workload], phases["watching"][workload], modes, mode, before))
            print(f"  {mode:<14}", ", ".join(costs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--error", type=float, default=0.01, help="the standard error to reach, as a share of a ratio")
    parser.add_argument("--seconds", type=float, default=120, help="at most, for each workload in each phase")
    parser.add_argument("--copies", type=int, default=1, help="kernels for each mode whose cost is small")
    parser.add_argument("--modes", nargs="+", default=list(MODES)[1:], choices=list(MODES)[1:])
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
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
        phases = {"before": take_turns(kernels, np.array(modes), options, WARM_UP_ROUNDS)[1]}
        for kernel, key in zip(kernels, everywhere(kernels, [MODES[mode][0] for mode in modes]), strict=True):
            if isinstance(key, str):
                kernel.open_widget(key)
        first, phases["watching"] = take_turns(kernels, np.array(modes), options, LEARNING_ROUNDS)
        if not options.no_stopped:
            everywhere(kernels, [MODES[mode][1] for mode in modes])
            phases["stopped"] = take_turns(kernels, np.array(modes), options, WARM_UP_ROUNDS)[1]
    finally:
        for kernel in kernels:
            kernel.close()
    if options.save:
        options.save.write_text(json.dumps({"modes": modes, "phases": phases, "first": first}))
    summarise(phases, first, np.array(modes))
    print("Frames that each widget sent:", [kernel.frames for kernel in kernels if kernel.widget])


if __name__ == "__main__":
    main()
