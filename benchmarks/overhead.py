"""What watching costs a job, beside PyTorch's recorder and Stormlog, against processes that never load any of them.

python benchmarks/overhead.py [--rounds N] [--seconds S] [--copies N] [--modes MODE ...] [--workloads NAME ...]

Each mode has its own Jupyter kernels, which take turns so that only one runs at a time. There are three phases: before
anything is loaded, while it watches, and after it has stopped. Two identical processes can differ by a few percent, and
a machine's speed drifts. So each time is divided by the control kernels' time in the same round, and then by that same
ratio from the first phase.
"""

import argparse
import json
import random
import statistics
from pathlib import Path

from kernels import Kernel

CONTROL = "never loaded"
# The code that starts each mode, and the code that stops it.
MODES = {
    CONTROL: ("", ""),
    "gpuviz": ("import gpuviz; session = gpuviz.record()", "session.stop()"),
    "widget": (
        "import gpuviz; session = gpuviz.record(); widget = gpuviz.show(session); widget.key",
        "widget.close(); session.stop()",
    ),
    "recorder": (
        'torch.cuda.memory._record_memory_history(stacks="python", max_entries=10**6)',
        "torch.cuda.memory._record_memory_history(None)",
    ),
    "Stormlog": (
        "from stormlog.tracker import MemoryTracker; tracker = MemoryTracker(); tracker.start_tracking(); None",
        "tracker.stop_tracking(); None",
    ),
}
Round = list[dict[str, float]]  # Each kernel's time for each workload.


def everywhere(kernels: list[Kernel], code: list[str]) -> list[object]:
    requests = [kernel.start(own) for kernel, own in zip(kernels, code, strict=True)]
    return [kernel.result(request) for kernel, request in zip(kernels, requests, strict=True)]


def take_turns(kernels: list[Kernel], rounds: int, seconds: float) -> list[Round]:
    everywhere(kernels, ["work.time(1)"] * len(kernels))  # A recording names each stack once, when it first sees it.
    found = []
    for _ in range(rounds):
        times = {kernel: kernel.run(f"work.time({seconds})") for kernel in random.sample(kernels, len(kernels))}
        found.append([times[kernel] for kernel in kernels])
    return found


def relative(rounds: list[Round], modes: list[str], index: int, workload: str) -> float:
    """One kernel's time as a multiple of the other control kernels' time."""
    controls = [i for i, mode in enumerate(modes) if mode == CONTROL and i != index]
    return statistics.median(
        times[index][workload] / statistics.mean(times[i][workload] for i in controls) for times in rounds
    )


def cost(ratio: float, base: float, workload: str) -> str:
    return f"{(ratio - 1) * base * 1e6:+.2f} µs" if workload == "allocation" else f"x{ratio:.3f}"


def summarise(phases: dict[str, list[Round]], modes: list[str]) -> None:
    for workload in phases["before"][0][0]:
        base = statistics.median(times[workload] for each in phases["before"] for times in each)
        print(f"{workload}: {base * 1e6:.2f} µs" if workload == "allocation" else f"{workload}: {base * 1e3:.1f} ms")
        for mode in dict.fromkeys(modes):
            for phase in list(phases)[1:]:
                ratios = [
                    relative(phases[phase], modes, index, workload) / relative(phases["before"], modes, index, workload)
                    for index in range(len(modes))
                    if modes[index] == mode
                ]
                mean, *each = (cost(ratio, base, workload) for ratio in (statistics.mean(ratios), *ratios))
                print(f"  {mode:<13}{phase:<9}{mean}  ({', '.join(each)})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=0.4, help="for each workload in each turn")
    parser.add_argument("--copies", type=int, default=2, help="kernels for each of gpuviz's modes")
    parser.add_argument("--modes", nargs="+", default=list(MODES)[1:], choices=list(MODES)[1:])
    parser.add_argument("--workloads", nargs="*", default=["gpt2", "generate", "lora"])
    parser.add_argument("--save", type=Path, help="write every time to this JSON file")
    options = parser.parse_args()
    copies = {CONTROL: options.copies + 1, "gpuviz": options.copies, "widget": options.copies}
    modes = [mode for mode in (CONTROL, *options.modes) for _ in range(copies.get(mode, 1))]
    kernels = [Kernel() for _ in modes]
    try:
        everywhere(
            kernels, [f"import torch, workloads; work = workloads.Workloads({options.workloads})"] * len(kernels)
        )
        print(kernels[0].run("torch.cuda.is_available() and torch.cuda.get_device_name(), str(torch.__version__)"))
        phases = {"before": take_turns(kernels, options.rounds, options.seconds)}
        for kernel, key in zip(kernels, everywhere(kernels, [MODES[mode][0] for mode in modes]), strict=True):
            if isinstance(key, str):
                kernel.open_widget(key)
                while kernel.frames < 4:  # The screen is built once, which is not what is being timed.
                    kernel.run("work.time(0.2)")
        phases["watching"] = take_turns(kernels, options.rounds, options.seconds)
        everywhere(kernels, [MODES[mode][1] for mode in modes])
        phases["stopped"] = take_turns(kernels, -(-options.rounds // 2), options.seconds)
    finally:
        for kernel in kernels:
            kernel.close()
    if options.save:
        options.save.write_text(json.dumps({"modes": modes, "phases": phases}))
    summarise(phases, modes)
    print("Frames that each widget sent:", [kernel.frames for kernel in kernels if kernel.widget])


if __name__ == "__main__":
    main()
