"""Whether a child that is forked beside busy threads ever hangs, as a DataLoader's worker could.

python benchmarks/forks.py [--forks N] [--per-job N]

The risk is highest while the tracker is still learning a model, so each job is a new process that forks a few times.
"""

import argparse
import os
import signal
import tempfile
import threading
from pathlib import Path

import torch

import gpuviz


def work(model: torch.nn.Module) -> None:
    while True:
        model(torch.ones(4)).sum().backward()


def job(model: torch.nn.Module, folder: str, forks: int) -> int:
    """Returns how many children hung."""
    gpuviz.record(Path(folder, "run.gpuviz"), cpu=True, overwrite=True)
    for _ in range(3):
        threading.Thread(target=work, args=(model,), daemon=True).start()
    hung = 0
    for _ in range(forks):
        if not (child := os.fork()):
            signal.alarm(20)
            torch.empty(2)
            os._exit(0)
        hung += os.waitpid(child, 0)[1] != 0
    return hung


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--forks", type=int, default=2000)
    parser.add_argument("--per-job", type=int, default=4)
    options = parser.parse_args()
    torch.set_num_threads(1)
    model, hung, jobs = torch.nn.Linear(4, 4), 0, options.forks // options.per_job
    model(torch.ones(4))
    gpuviz.record  # noqa: B018 (loads gpuviz's modules once, for every job)
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(jobs):
            if not (process := os.fork()):
                os._exit(job(model, folder, options.per_job))
            hung += os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])
    print(f"{hung} of {jobs * options.per_job} children hung")


if __name__ == "__main__":
    main()
