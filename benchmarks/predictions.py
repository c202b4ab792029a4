"""Predictions against real runs: another batch, checkpointing, another optimizer, an OOM's first fix, and `fit`.

    python benchmarks/predictions.py [--width N] [--jobs NAME ...] [--keep FOLDER]

With no GPU it measures CPU tensors, and leaves out the OOMs, since nothing then refuses a request.
"""

import argparse
import contextlib
import gc
import tempfile
import time
from pathlib import Path

import allocator_settings
import models
import torch

import gpuviz

BATCH, STEPS = 3, 3
GENERATION = "generation"  # Only the batch can change in this job.
# The recording to predict from, the arguments of what_if, and those of the run that checks it.
CHANGES = {
    "5x, from two": ({}, {"batch_scale": 5, "also": 2 * BATCH}, {"batch": 5 * BATCH}),
    "5x, from one": ({}, {"batch_scale": 5}, {"batch": 5 * BATCH}),
    "5x, no shapes": ({"shapes": False}, {"batch_scale": 5}, {"batch": 5 * BATCH}),
    "checkpointing": ({"batch": 5 * BATCH}, {"checkpoint": True}, {"batch": 5 * BATCH, "checkpointed": True}),
    "sgd": ({}, {"optimizer": "sgd"}, {"optimizer": "sgd"}),
    "fused": ({}, {"optimizer": "fused"}, {"optimizer": "fused"}),
    "adafactor": ({}, {"optimizer": "adafactor"}, {"optimizer": "adafactor"}),
    "accumulating, 5x": ({"accumulate": 2}, {"batch_scale": 5}, {"batch": 5 * BATCH, "accumulate": 2}),
}


class Runs:
    def __init__(self, folder, job, width):
        self._folder, self._job, self._width, self._done = Path(folder), job, width, {}
        self.pattern = ""

    def build(self, **options):
        if self._job == GENERATION:
            return models.generation_step(self._width)
        step, self.pattern = models.training_step(self._job, self._width, **options)
        return step

    def session(self, batch=BATCH, shapes=None, limit=None, warm=False, **options):
        """A `warm` job has first run a step at a small batch, as it has in a search within one process."""
        if (key := (batch, shapes, limit, warm, *sorted(options.items()))) not in self._done:
            path = self._folder / f"{self._job}-{len(self._done)}.gpuviz"
            with limited_to(limit), contextlib.suppress(torch.OutOfMemoryError), gpuviz.record(path, shapes=shapes):
                step = self.build(**options)
                if warm:
                    step(2)
                    torch.cuda.empty_cache()
                for _ in range(STEPS):
                    step(batch)
            self._done[key] = gpuviz.open(path)
        return self._done[key]

    def truth(self, **options):
        return self.session(**options).report()["devices"][0]

    def compare(self, change):
        """The prediction, and the totals of the real run."""
        start, asked, checked = CHANGES[change]
        session, asked = self.session(**start), dict(asked)
        asked |= {"also": self.session(asked["also"])} if "also" in asked else {}
        asked |= {"checkpoint": self.pattern} if "checkpoint" in asked else {}
        return session.what_if(**asked), self.truth(**checked)


@contextlib.contextmanager
def limited_to(limit):
    gc.collect()
    if models.DEVICE == "cuda":
        torch._C._cuda_clearCublasWorkspaces()  # Then each run starts as a new process would.
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1] if limit else 1.0)
    yield


def follow_the_first_fix(runs, share):
    """Returns the true peak, the finding at that share of it, and the totals of a run with the first fix, if any."""
    needed = runs.truth(batch=8 * BATCH)["peak_allocated"]
    limit = int(needed * share)
    oom = runs.session(8 * BATCH, limit=limit).report()["findings"][0]
    if not (fix := next(iter(oom["fixes"]), None)) or fix["optimizer"] not in (None, *models.OPTIMIZERS):
        return needed, oom, None
    options = {"checkpointed": bool(fix["checkpoint"]), "accumulate": fix["accumulate"] or 1}
    allocator_settings.change(fix["conf"] or "expandable_segments:False")
    batch = int(8 * BATCH * (fix["batch_scale"] or 1))
    again = runs.truth(batch=batch, limit=limit, optimizer=fix["optimizer"] or "adamw", **options)
    allocator_settings.change("expandable_segments:False")
    return needed, oom, again


def describe_the_first_fix(needed, oom, again):
    outcome = "not tried, as it needs bitsandbytes" if not again else "ran out" if again["ooms"] else "ran"
    advice = f"{oom['fixes'][0]['change']}: {outcome}" if oom["fixes"] else "no fix"
    return f"needs {'at least ' * oom['needs_is_floor']}{oom['needs'] / needed:.1%} of the truth; {advice}"


def fit_beside_a_search(runs):
    """The search doubles the batch and then bisects, as Lightning's Tuner does."""
    capacity = runs.truth(batch=10 * BATCH)["peak_allocated"]

    def fits(batch):
        totals = runs.truth(batch=batch, limit=capacity, warm=True)
        return not totals["ooms"] and totals["peak_allocated"] <= capacity

    began, low, high, tries = time.perf_counter(), 1, None, 0
    while high is None or high - low > 1:
        middle, tries = 2 * low if high is None else (low + high) // 2, tries + 1
        low, high = (middle, high) if fits(middle) else (low, middle)
    searched, began = time.perf_counter() - began, time.perf_counter()
    with limited_to(capacity):
        found = gpuviz.fit(runs.build(), capacity=capacity)
    ratio = (time.perf_counter() - began) / searched
    line = f"{found['batch']} in {found['runs']} runs; a search finds {low} in {tries}; x{ratio:.2f} of its time."
    return " ".join([line, *found["notes"]])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=512 if models.DEVICE == "cuda" else 96)
    parser.add_argument("--jobs", nargs="+", default=(jobs := [*models.JOBS, GENERATION]), choices=jobs)
    parser.add_argument("--keep", type=Path, help="leave the recordings in this folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for job in options.jobs:
            runs = Runs(options.keep or folder, job, options.width)
            print(job)
            for change in (name for name in CHANGES if job != GENERATION or name.startswith("5x")):
                predicted, true = runs.compare(change)
                errors = [
                    f"{key} {predicted[key] / true[key] - 1:+.2%}"
                    for key in ("peak_allocated", "peak_reserved")
                    if true[key]
                ]
                inside = predicted["low"] <= true["peak_allocated"] <= predicted["high"]
                print(f"  {change:<18}", *errors, "" if inside else "OUTSIDE THE RANGE", sep="  ")
            for share in (0.4, 0.7, 0.93) if models.DEVICE == "cuda" else ():
                print(f"  {f'OOM at {share:.0%}':<18} ", describe_the_first_fix(*follow_the_first_fix(runs, share)))
            print(f"  {'fit':<18} ", fit_beside_a_search(runs))


if __name__ == "__main__":
    main()
