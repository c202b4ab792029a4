"""Opens generated runs of 10,000 collectives a rank, and gets their verdict. Needs no GPU and no torch."""

import tempfile
import time
from pathlib import Path

from generated import MS, data_parallel

import gpuviz


def seconds_to_verdict(ranks: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        data_parallel(Path(folder), ranks, 10_000, late={ranks // 3: 40 * MS}, skew=7 * MS)
        began = time.perf_counter()
        (finding,) = gpuviz.open(folder).report()["findings"]
        seconds = time.perf_counter() - began
    print(f"{ranks:,} ranks: {seconds:.2f} s. {finding['message']}")
    return seconds


if __name__ == "__main__":
    few, many = seconds_to_verdict(102), seconds_to_verdict(1024)
    print(f"Ten times the ranks take {many / few:.1f} times as long")
