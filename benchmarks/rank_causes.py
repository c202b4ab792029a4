"""Scores the findings about late and stuck ranks, on the gloo jobs in rank_jobs. It needs two idle cores.

    python benchmarks/rank_causes.py FOLDER [--score-only]

A language model wrote the jobs and their labels without seeing gpuviz.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import gpuviz

JOBS = Path(__file__).resolve().with_name("rank_jobs")
LABELS = json.loads((JOBS / "labels.json").read_text())
KINDS = ("straggler", "slow_step", "stall", "hang", "mismatch")
# A straggler's cause is in its advice.
ADVICE = {
    "imbalance": ("as many input elements", "receives the most data"),
    "slow_data": ("longer for its DataLoader", "loads data"),
    "between_steps": ("outside the DataLoader", "logging or saving"),
}


def run(folder: Path, name: str) -> None:
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    command = [sys.executable, "-m", "gpuviz", "run", "-o", str(folder / name), "--", *launch, str(JOBS / f"{name}.py")]
    with (folder / f"{name}.log").open("w") as log:
        subprocess.run(command, stdout=log, stderr=log)


def has_cause(finding: dict[str, Any], label: str) -> bool:
    if finding["kind"] != "straggler":
        return finding["cause"] == label or (label == "hang" and finding["kind"] in ("hang", "mismatch"))
    if any(words in finding["message"] for words in ADVICE["imbalance"]):
        return label == "imbalance"
    if label == "slow_compute":
        return finding.get("part") in ("forward", "backward")
    return any(words in finding["message"] for words in ADVICE.get(label, ()))


def score(folder: Path, name: str) -> bool:
    label, guilty = LABELS[name]["label"], LABELS[name]["ranks"]
    found = [each for each in gpuviz.open(folder / name).report()["findings"] if each["kind"] in KINDS]
    # Other hints list the ranks that they were seen on, and blame none.
    blamed = {rank for f in found if f["kind"] != "slow_step" or f["cause"] == "imbalance" for rank in f["ranks"]}
    is_explained = not found if label == "healthy" else any(has_cause(each, label) for each in found)
    is_right = is_explained and blamed == set(guilty)
    print(f"{'ok  ' if is_right else 'MISS'} {name} ({label}): blamed {sorted(blamed)}, and the guilty are {guilty}")
    print(*(f"       {each['kind']}, {each['cause']}: {each['message']}\n" for each in found), sep="", end="")
    return is_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--score-only", action="store_true", help="judge the recordings that are in the folder")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in [] if options.score_only else LABELS:
        run(options.folder, name)
    print(f"{sum(score(options.folder, name) for name in LABELS)} of {len(LABELS)} are right")


if __name__ == "__main__":
    main()
