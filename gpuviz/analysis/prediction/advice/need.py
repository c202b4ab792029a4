"""The memory that a failed step needs, in figures and in words that say how certain the figures are."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpuviz.analysis.attribution.roles import ROLES
from gpuviz.analysis.finding import Details, at_place
from gpuviz.analysis.prediction.allocator.limits import Limit
from gpuviz.analysis.prediction.recorded import coarse
from gpuviz.analysis.prediction.step.baseline import Baseline, Basis
from gpuviz.session.trace import Trace
from gpuviz.units import format_size, format_sizes, listed

from .difference import what_changed
from .fix import Fix

_WORTH_MOVING = 0.02  # A share of the capacity.
_WORTH_SAYING = 1.03  # The likely need is shown beside the lower bound if it is this many times as large.


def measure_command(trace: Trace, *, in_a_cell: bool) -> str:
    """The `measure` command for this job. It has no arguments, since they may be secret and are not recorded."""
    if in_a_cell:
        return "put %%gpuviz measure at the top of the cell"
    program = shlex.quote(Path(trace.header.get("program") or "train.py").name)
    launcher = f"torchrun --nproc-per-node {trace.world_size}" if trace.world_size > 1 else "python"
    return f"run it with its usual arguments as: gpuviz measure -- {launcher} {program}"


class Need(NamedTuple):
    step: Baseline
    limit: Limit
    least: int
    likely: int

    @property
    def is_lower_bound(self) -> bool:
        return self.step.basis in (Basis.ESTIMATE, Basis.LOWER_BOUND)

    @property
    def sentence(self) -> str:
        who = "the job" if self.step.is_one_request else "this step"
        bound = "at least " if self.is_lower_bound else "about " * (self.step.basis is not Basis.MEASURED)
        least, likely, capacity = format_sizes(self.least, self.likely, self.limit.bytes)
        probably = f" (probably {likely})" if self.likely > self.least * _WORTH_SAYING else ""
        return f"{who} needs {bound}{least}{probably}, and the capacity is {capacity}."

    @property
    def what_to_do(self) -> str:
        """The advice for a step that has no fix."""
        if self.is_lower_bound and not self.step.is_one_request and "measured" not in self.step.likely.trace.notes.info:
            return "Measure the step to find the changes that make it fit."
        if self.step.is_one_request and not self.step.explanation:
            return "Free what you no longer need, or compute this tensor in chunks."
        size = format_size(self.likely)
        return f"No change that gpuviz knows makes it fit; use a smaller model or input, or a GPU with over {size}."

    @property
    def _idle_models(self) -> Iterator[str]:
        """Name frozen models that could move to the CPU. Only a complete step can show that a model is not used."""
        workload = self.step.likely
        ran = {workload.models[n].lineage[0] for n in np.unique(workload.blocks["module"])}
        for model in workload.models.roots if not self.is_lower_bound else ():
            size = sum(each.bytes for each in model.all_weights if each.is_here)
            if model not in ran and not model.trains and size > self.limit.bytes * _WORTH_MOVING:
                yield f"A frozen {model.kind} has not run recently. Moving it to the CPU frees {format_size(size)}."

    @property
    def _unused(self) -> Iterator[str]:
        workload = self.step.likely
        if names := [each.name for each in workload.unused]:
            blocks = workload.blocks[workload.blocks["is_unused"]]
            where = at_place(workload.owner(blocks["owner"][blocks["requested"].argmax()]))
            held = f"{format_size(self.step.unused)} that was allocated{where} is held by {listed(names)}"
            yield f"{held}, which this step does not use. That is not part of what the step needs."

    def notes(self, fixes: list[Fix], *, in_a_cell: bool) -> list[str]:
        """What the figures rest on, and what they leave out."""
        step, trace = self.step, self.step.likely.trace
        is_suspected = step.variation and not step.variation.is_seen
        varying = (
            "The DataLoader has its own collate_fn, and inputs may vary" if is_suspected else "Inputs vary in size"
        )
        batch = step.batch and f"The batch is {step.batch.size:,}, from {step.batch.source}."
        command = measure_command(trace, in_a_cell=in_a_cell)
        lines = {
            f"{varying}. The fixes allow for an input {step.headroom:.2g} times the largest.": step.variation and fixes,
            f"{varying}, so a later input may need more memory.": step.variation and not fixes and not step.growth,
            batch or "The job's own batch size is not known.": any(fix.change.scale != 1 for fix in fixes),
            f"{step.explanation[:1].upper()}{step.explanation[1:]}.": step.explanation,
            coarse.NOTE: step.likely.models.is_coarse and not step.is_one_request,
            f"For the exact need, {command}": self.is_lower_bound and "measured" not in trace.notes.info,
        }
        changed = what_changed(step) if step.basis is not Basis.MEASURED else []
        return [*changed, *self._unused, *self._idle_models, *filter(lines.get, lines)]

    def details(self, fixes: list[Fix]) -> Details:
        workload = self.step.likely
        live = workload.blocks[
            workload.live_at(workload.needed(self.step.first).position) & ~workload.blocks["is_unused"]
        ]
        sizes = np.bincount(live["role"].clip(0), live["requested"], len(ROLES)).astype(int)
        return Details(
            unused=self.step.unused + (self.step.left_over.bytes if self.step.left_over else 0),
            parts=[{"role": ROLES[role], "bytes": int(sizes[role])} for role in np.argsort(-sizes) if sizes[role]],
            basis=self.step.basis.value,
            needs=self.least,
            needs_is_floor=self.is_lower_bound or bool(self.step.growth),
            fixes=[fix.as_data() for fix in fixes],
            limit=self.limit.bytes,
            conf=str(fixes[0].prediction.settings) if fixes and not fixes[0].prediction.change else None,
        )


def fix_notes(fixes: list[Fix], *, said: str) -> list[str]:
    """Each fix's sentence and lines, except a sentence that is already in `said`."""
    sentences = ([fix.sentence] * (fix.sentence not in said) for fix in fixes)
    notes = (
        [*first, *(f"  {line}" for line in fix.lines), *fix.caveats]
        for first, fix in zip(sentences, fixes, strict=True)
    )
    return [line for lines in notes for line in lines]
