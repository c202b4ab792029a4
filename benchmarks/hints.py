"""Scores the findings about an idle GPU and host memory, on the jobs in timed_jobs. It needs a GPU of its own.

    python benchmarks/hints.py FOLDER [--score-only] [--jobs NAME ...]

A language model wrote the jobs and their labels without seeing gpuviz. It marked each fault's lines with a comment.
The label "no leak" says nothing of a job's speed.
A job with an entry in timed_jobs/advised.json runs again with those edits, which follow gpuviz's advice.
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
EDITS = json.loads((JOBS / "advised.json").read_text())
WARM_UP_STEPS = 4


def write_advised(folder: Path, name: str) -> Path:
    source = (JOBS / f"{name}.py").read_text()
    for old, new in EDITS[name].items():
        if source.count(old) != 1:
            raise SystemExit(f"{name}.py does not have {old!r} exactly once")
        source = source.replace(old, new)
    (script := folder / f"{name}_advised.py").write_text(source)
    return script


def run(folder: Path, script: Path) -> None:
    """All jobs import their libraries together, and then take turns on the GPU."""
    import torch
    import torchvision  # noqa: F401

    if "transformers" in script.read_text():
        import transformers.modeling_utils  # noqa: F401
    fcntl.flock(os.open(folder / "lock", os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX)
    with gpuviz.record(folder / f"{script.stem}.gpuviz", overwrite=True):
        runpy.run_path(str(script), run_name="__main__")
        torch.cuda.synchronize()


def findings_in(recording: Path) -> list[dict]:
    findings = gpuviz.open(recording).report()["findings"]
    return [each for each in findings if each["kind"] in ("slow_step", "leak", "host_oom")]


def mean_step_ms(recording: Path) -> float:
    ends = gpuviz.open(recording).steps()["ended_at"].to_pylist()[WARM_UP_STEPS - 1 :]
    return (ends[-1] - ends[0]) / (len(ends) - 1) / 1e6


def compare_with_advised(folder: Path, name: str) -> None:
    before, after = folder / f"{name}.gpuviz", folder / f"{name}_advised.gpuviz"
    left = ", ".join(each["cause"] or each["kind"] for each in findings_in(after)) or "none"
    print(f"{name}: the advice takes a step from {mean_step_ms(before):.0f} to {mean_step_ms(after):.0f} ms")
    print(f"       findings left: {left}")


def score(folder: Path, name: str) -> bool:
    found = findings_in(folder / f"{name}.gpuviz")
    lines = (JOBS / f"{name}.py").read_text().splitlines()
    right = [each for each in found if LABELS[name] in (each["kind"], each["cause"])]
    sites = [each["site"] for each in right if each["site"] and each["site"]["file"].endswith(f"{name}.py")]
    has_line = any("# the fault" in lines[site["line"] - 1] for site in sites)
    has_no_leak = all(each["kind"] == "slow_step" for each in found)
    is_right = {"healthy": not found, "no leak": has_no_leak}.get(LABELS[name], bool(right))
    print(f"{'ok  ' if is_right else 'MISS'} {name} ({LABELS[name]}){', at a marked line' * has_line}")
    print(*(f"       {each['cause']}: {each['message']}\n" for each in found), sep="", end="")
    return is_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--score-only", action="store_true", help="judge the recordings that are in the folder")
    parser.add_argument("--jobs", nargs="+", default=list(LABELS), choices=list(LABELS))
    parser.add_argument("--script", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    if options.script:
        return run(options.folder, options.script)
    advised = [name for name in options.jobs if name in EDITS]
    if not options.score_only:
        command = [sys.executable, __file__, str(options.folder), "--script"]
        scripts = [JOBS / f"{name}.py" for name in options.jobs]
        scripts += [write_advised(options.folder, name) for name in advised]
        for job in [subprocess.Popen([*command, script], stdout=subprocess.DEVNULL) for script in scripts]:
            job.wait()
    for name in advised:
        compare_with_advised(options.folder, name)
    return print(f"{sum(score(options.folder, name) for name in options.jobs)} of {len(options.jobs)} are right")


if __name__ == "__main__":
    main()
