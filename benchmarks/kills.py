"""How much of a recording is lost when a busy job is killed at a random moment.

python benchmarks/kills.py [--kills N]
"""

import argparse
import os
import random
import signal
import statistics
import tempfile
import time
from pathlib import Path

import torch

import gpuviz
from gpuviz.units import SECOND


def seconds_lost(path: Path, lifetime: float) -> float:
    ready, tell = os.pipe()
    if not (child := os.fork()):
        gpuviz.record(path, cpu=True)
        os.write(tell, b".")
        while True:
            [torch.empty(size) for size in range(1, 100)]
            time.sleep(0.001)
    os.close(tell)
    os.read(ready, 1)
    os.close(ready)
    time.sleep(lifetime)
    killed_at = time.time_ns()
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    return (killed_at - max(gpuviz.open(path).allocations()["allocated_at"].drop_null().to_pylist())) / SECOND


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    choose, kills = random.Random(0), parser.parse_args().kills
    with tempfile.TemporaryDirectory() as folder:
        lost = [seconds_lost(Path(folder, f"{number}.gpuviz"), choose.uniform(1, 2.5)) for number in range(kills)]
    print(f"{kills} kills lost a median of {statistics.median(lost):.2f} s, and {max(lost):.2f} s at most")


if __name__ == "__main__":
    main()
