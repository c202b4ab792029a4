"""What a step that is too large needs, in figures and in words that follow from its basis."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import NamedTuple

from gpuviz.analysis.finding import Details
from gpuviz.analysis.prediction.allocator.limits import Limit
from gpuviz.analysis.prediction.recorded import coarse
from gpuviz.analysis.prediction.step.baseline import Baseline, Basis
from gpuviz.session.trace import Trace
from gpuviz.units import format_size

from .fix import Fix

_WORTH_SAYING = 1.03  # The likely figure is given beside the floor if it is this many times as much.


def measure_command(trace: Trace, *, in_a_cell: bool) -> str:
    """A recording does not hold the job's arguments, since they may be secret."""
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
    def is_floor(self) -> bool:
        return self.step.basis in (Basis.ESTIMATE, Basis.FLOOR)

    @property
    def sentence(self) -> str:
        who = "the job" if self.step.is_one_request else "this step"
        bound = "at least " if self.is_floor else "about " * (self.step.basis is not Basis.MEASURED)
        least, likely, room = map(format_size, (self.least, self.likely, self.limit.bytes))
        if least == room:
            return f"{who} needs {'more than' if self.is_floor else 'all of'} the {room} that it has."
        probably = f" (probably {likely})" if self.likely > self.least * _WORTH_SAYING else ""
        return f"{who} needs {bound}{least}{probably}, and has {room}."

    @property
    def larger_input(self) -> str | None:
        """Says how this step's input compares with those before it, if it is the largest."""
        step, calls = self.step, self.step.likely.calls
        if not (found := step.variation) or not found.largest_before or found.largest != step.call:
            return None
        if step.basis is Basis.MEASURED:
            return None
        ratio = calls["elements"][step.call] / calls["elements"][found.largest_before]
        forms = [each.form for call in (step.call, found.largest_before) for each in step.likely.inputs_of(call)[:1]]
        is_shown = len(set(forms)) == 2 and not step.likely.models.is_coarse
        sizes = f"{forms[0]}, against {forms[1]}" if is_shown else f"by {ratio - 1:.0%}"
        return f"This input is larger than any before it ({sizes})."

    def notes(self, fixes: list[Fix], *, in_a_cell: bool) -> list[str]:
        """What the figures rest on, and what they leave out."""
        step, trace = self.step, self.step.likely.trace
        is_suspected = step.variation and not step.variation.is_seen
        varying = "The DataLoader has its own collate_fn, so inputs may vary" if is_suspected else "Inputs vary in size"
        batch = step.batch and f"The batch is {step.batch.size:,}, from {step.batch.source}."
        command = measure_command(trace, in_a_cell=in_a_cell)
        lines = {
            self.larger_input: True,
            f"{varying}. The fixes leave room for one {step.room:.2g} times the largest.": step.variation and fixes,
            f"{varying}, so a later one may need more.": step.variation and not fixes and not step.growth,
            batch or "The job's own batch size is not known.": any(fix.change.scale != 1 for fix in fixes),
            f"{step.explanation[:1].upper()}{step.explanation[1:]}.": step.explanation,
            coarse.NOTE: step.likely.models.is_coarse and not step.is_one_request,
            f"For the exact need, {command}": self.is_floor and "measured" not in trace.notes.info,
        }
        return [line for line, applies in lines.items() if line and applies]

    def details(self, fixes: list[Fix]) -> Details:
        return Details(
            basis=self.step.basis.value,
            needs=self.least,
            needs_is_floor=self.is_floor or bool(self.step.growth),
            fixes=[fix.as_data() for fix in fixes],
            limit=self.limit.bytes,
            conf=str(fixes[0].prediction.settings) if fixes and not fixes[0].prediction.change else None,
        )


def fix_notes(fixes: list[Fix], too_little: list[Fix], *, said: str) -> list[str]:
    """Each fix's sentence and lines. The sentence that the message has `said` is not repeated."""
    notes = [[*[fix.sentence] * (fix.sentence not in said), *(f"  {line}" for line in fix.lines)] for fix in fixes]
    return [*(line for lines in notes for line in lines), *(fix.sentence for fix in too_little)]
