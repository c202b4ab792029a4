"""Turns a fix into steps for a notebook: lines to run in a new cell, and lines to put into the user's own code."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from gpuviz.session.tables.variable_rows import RELEASE, FailedCell

RUN, EDIT = "Run", "Edit"
_PREAMBLE = re.compile(r"(import \S+|from \S+ import \S+|#.*)")
_SETTING = re.compile(r"%env |import torch; ")
_DELETION = re.compile(r"del (\w+)(  # [^()]*)?")  # A local variable's line has a comment that names its function.
_ASSIGNMENT = re.compile(r"(\w+) \*?= (\d+|\1 // \d+)(  # .*)?")
_ON_THE_MODEL = re.compile(r"model\.\w+\(|for layer in .*\bmodel\b| +layer\.forward")
_FOR_A_SHELL = ("export ", "unset ")
_ACCUMULATION = "gradient_accumulation_steps"
_BY_HAND = "For that, divide the loss by {0}, and step the optimizer once in {0} batches."
_FUSED, _NEW_OPTIMIZER = "fused=True", "optimizer = bitsandbytes."


class Step(NamedTuple):
    action: str  # RUN is for a new cell, and EDIT for the code that failed.
    lines: list[str]
    says: str


def _renamed(line: str, usual: str, name: str) -> str:
    return re.sub(rf"(?<![.\w\"']){usual}\b", lambda _: name, line.partition("  # ")[0])


def _to_run(line: str, cell: FailedCell) -> list[str] | None:
    """The line as a new cell would run it. None if that would fail, or would be undone when the cell runs again."""
    model, optimizer = (name if name not in cell["assigns"] else None for name in (cell["model"], cell["optimizer"]))
    if _SETTING.match(line):
        return [line]
    if found := _DELETION.fullmatch(line):
        return None if found[1] in {*cell["assigns"], *cell["reads"]} else [f"del {found[1]}"]
    if (found := _ASSIGNMENT.fullmatch(line)) and found[1] in cell["reads"] and found[1] not in cell["assigns"]:
        return [line]
    if model and _ON_THE_MODEL.match(line) and "# model is" not in line:
        return [_renamed(line, "model", model)]
    if optimizer and line.startswith(_NEW_OPTIMIZER):
        return [_renamed(line, "optimizer", optimizer)]
    if optimizer and line.startswith(_FUSED):
        return [
            f"for group in {optimizer}.param_groups: group.update(fused=True, foreach=False)",
            f"{optimizer}.load_state_dict({optimizer}.state_dict())  # moves its step counters to the GPU",
        ]
    return None


def _where(lines: list[str], cell: FailedCell) -> str:
    found = (match[1] for line in lines if (match := _ASSIGNMENT.fullmatch(line)))
    number = next((cell["assigns"][name] for name in found if name in cell["assigns"]), None)
    return f"It replaces line {number}." if number else ""


def steps_of(fix: dict[str, Any], cell: FailedCell | None) -> list[Step]:
    """With no `cell`, the lines are for a script. Otherwise what the failed step left has been dropped already."""
    says = fix["sentence"]
    if cell is None:
        in_a_shell = [line for line in fix["lines"] if line.startswith(_FOR_A_SHELL)]
        if (code := [line for line in fix["lines"] if line not in in_a_shell]) and in_a_shell:
            return [Step(EDIT, code, says), Step(EDIT, in_a_shell, "Run this in the shell that starts the job.")]
        return [Step(EDIT, fix["lines"], says)]
    run, edit, waiting = list[str](), list[str](), list[str]()
    for line in (line for line in fix["lines"] if line != RELEASE):
        if _PREAMBLE.fullmatch(line):
            waiting.append(line)
            continue
        runnable = _to_run(line, cell)
        (edit if runnable is None else run).extend([*waiting, *(runnable or [line])])
        waiting = []
    if run and len(edit) == 1 and edit[0].startswith(f"{_ACCUMULATION} ") and _ACCUMULATION not in cell["assigns"]:
        edit, says = [], f"{says} {_BY_HAND.format(fix['accumulate'])}"  # Nothing would read that variable.
    run += [RELEASE] * (RELEASE in fix["lines"] and any(line.startswith("del ") for line in run))
    steps = [Step(RUN, run, says)] if run else []
    rest = "The remaining lines go into your own code." if run else says
    return steps + ([Step(EDIT, edit, f"{rest} {_where(edit, cell)}".rstrip())] if edit else [])
