"""Opens generated runs of many ranks, and gets their verdict. Needs no GPU and no torch.

Each run is judged in a new process that may hold 1,024 files open. Pass a folder to keep the runs for the next time.
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from generated import MS, data_parallel, hung

import gpuviz

RUNS = {
    "102 ranks of 10,000 calls": lambda folder: data_parallel(folder, 102, 10_000, {34: 40 * MS}, skew=7 * MS),
    "1,024 ranks of 10,000 calls": lambda folder: data_parallel(folder, 1024, 10_000, {341: 40 * MS}, skew=7 * MS),
    "16,384 ranks of 100 calls, hung": lambda folder: hung(folder, 16_384, steps=50, stuck=5461),
}


def judge(folder: Path) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    opener, began, cpu_before = gpuviz.open, time.perf_counter(), time.process_time()
    (finding,) = opener(folder).report()["findings"]
    seconds, cpu = time.perf_counter() - began, time.process_time() - cpu_before
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{folder.name}: {seconds:.2f} s, {cpu:.2f} s of CPU, {peak:.2f} GiB\n  {finding['message']}")


def main(parent: Path) -> None:
    for name, write in RUNS.items():
        if not (parent / name).exists():
            write(parent / name)
        subprocess.run([sys.executable, __file__, "--judge", parent / name], check=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--judge"]:
        judge(Path(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(sys.argv[1] if sys.argv[1:] else scratch))
