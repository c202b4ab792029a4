"""Scores the findings about an idle GPU and host memory, on the jobs in timed_jobs. It needs a GPU of its own.

    python benchmarks/hints.py FOLDER [--score-only]

A language model wrote the jobs and their labels without seeing gpuviz. It marked each fault's lines with a comment.
"""

import argparse
import fcntl
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import gpuviz

JOBS = Path(__file__).resolve().with_name("timed_jobs")
LABELS = json.loads((JOBS / "labels.json").read_text())


def run(folder: Path, name: str) -> None:
    """All jobs import their libraries together, and then take turns on the GPU."""
    import torch
    import torchvision  # noqa: F401

    if "transformers" in (script := JOBS / f"{name}.py").read_text():
        import transformers.modeling_utils  # noqa: F401
    fcntl.flock(os.open(folder / "lock", os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX)
    with gpuviz.record(folder / f"{name}.gpuviz", overwrite=True):
        runpy.run_path(str(script), run_name="__main__")
        torch.cuda.synchronize()


def score(folder: Path, name: str) -> bool:
    findings = gpuviz.open(folder / f"{name}.gpuviz").report()["findings"]
    found = [each for each in findings if each["kind"] in ("slow_step", "leak", "host_oom")]
    lines = (JOBS / f"{name}.py").read_text().splitlines()
    right = [each for each in found if LABELS[name] in (each["kind"], each["cause"])]
    sites = [each["site"] for each in right if each["site"] and each["site"]["file"].endswith(f"{name}.py")]
    has_line = any("# the fault" in lines[site["line"] - 1] for site in sites)
    is_right = not found if LABELS[name] == "healthy" else bool(right)
    print(f"{'ok  ' if is_right else 'MISS'} {name} ({LABELS[name]}){', at a marked line' * has_line}")
    print(*(f"       {each['cause']}: {each['message']}\n" for each in found), sep="", end="")
    return is_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--score-only", action="store_true", help="judge the recordings that are in the folder")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    if options.job:
        return run(options.folder, options.job)
    if not options.score_only:
        command = [sys.executable, __file__, str(options.folder), "--job"]
        for job in [subprocess.Popen([*command, name], stdout=subprocess.DEVNULL) for name in LABELS]:
            job.wait()
    return print(f"{sum(score(options.folder, name) for name in LABELS)} of {len(LABELS)} are right")


if __name__ == "__main__":
    main()
