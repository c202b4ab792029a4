"""What `session.metrics()` costs as a recording grows, and how long the summary holds up a job's exit."""

import tempfile
import time

import numpy as np
import torch
from models import training_step

import gpuviz
from gpuviz.recording.job_log.exit_summary import print_summary
from gpuviz.session.run import Run

ROUNDS, STEPS = 3, 200


def main(folder: str) -> None:
    with gpuviz.record(folder) as session:
        step = training_step("language", 32)[0]
        step(2)
        session.metrics()
        for _ in range(ROUNDS):
            times = []
            for _ in range(STEPS):
                step(2)
                began = time.perf_counter()
                session.metrics()
                times.append((time.perf_counter() - began) * 1e6)
            median, high = np.percentile(times, [50, 95])
            events = session.report()["devices"][0]["events"]
            print(f"after {events:,} events, metrics() takes {median:.0f} µs, and {high:.0f} at the 95th percentile")
    began = time.perf_counter()
    print_summary(lambda: Run.open(session._run.path), None)
    print(f"the summary takes {time.perf_counter() - began:.2f} s")


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
