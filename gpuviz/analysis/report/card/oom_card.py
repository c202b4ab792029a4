"""The card after an OOM: what was needed, and the steps to take. It needs a finding, or only the variables."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpuviz.analysis.attribution.owners import cells_at
from gpuviz.analysis.blocks.grouping import UNKNOWN
from gpuviz.analysis.finding import Finding
from gpuviz.analysis.ranks.calls.clocks import offsets
from gpuviz.analysis.report import variables
from gpuviz.session.run import Run
from gpuviz.session.tables.variable_rows import RELEASE, FailedCell, Variable, VariablePart, VariablesRow
from gpuviz.session.trace import Trace
from gpuviz.terminal import printable
from gpuviz.units import format_size, format_sizes

from .steps import EDIT, RUN, Step, steps_of

UNUSED, FAILED = "held, but not used", "failed allocation"
_WORTH_DELETING = 0.05  # A share of the capacity.
_NOTABLE_OUTSIDE = 0.25  # A share of the GPU.
_MOST_ROWS_DELETED = 3
_DELETION = re.compile(r"del (.*)")
_MESSAGE = re.compile(r"(?:(Ranks? [^:]*): )?(?:(.*?): )?(.*)", re.DOTALL)  # Who ran out, where, and why.
_SENTENCE_END = re.compile(r"(?<=\.) (?=[A-Z])")
_NOTHING_KNOWN = FailedCell(lines=[RELEASE], frees=0, assigns={}, reads=[], model=None, optimizer=None)
_MEASURE = Step(
    EDIT,
    ["%%gpuviz measure"],
    "If it still runs out, make this the cell's first line. It measures the step, and finds changes that make it fit.",
)


class Card(NamedTuple):
    title: str
    headline: str
    parts: list[tuple[str, int]]  # The need by role.
    capacity: int | None
    steps: list[Step]
    remarks: list[str]  # What stays visible when everything else is collapsed.
    other_fixes: list[list[Step]]
    variables: list[Variable]
    evidence: list[str]
    in_a_cell: bool = False
    is_hint: bool = False


class OomState(NamedTuple):
    """The allocator's state after an OOM that no recording saw."""

    device: int
    requested: int | None
    reserved: int
    capacity: int
    total: int
    is_own_limit: bool  # Whether the capacity is that of set_per_process_memory_fraction.


def _clearing_up(cell: FailedCell) -> list[Step]:
    what = f"the {format_size(cell['frees'])} that" if cell["frees"] else "what"
    return [Step(RUN, cell["lines"], f"Frees {what} the failed step left behind.")]


def _saved_at(trace: Trace, time: int) -> VariablesRow | None:
    """Only the latest OOM's variables are kept."""
    note = trace.notes.variables.get("oom")
    is_later = note and any(time < oom.time <= note.time for oom in trace.notes.ooms)
    return note if note and note.time >= time and not is_later else None


def has_card(finding: Finding) -> bool:
    """An OOM that has been fixed has no steps left to take."""
    is_fixed = finding.is_over and not finding.details.get("survived")
    return finding.kind == "oom" and not is_fixed and finding.details.get("needs") is not None


def of_finding(run: Run, finding: Finding, leaks: Sequence[Finding] = ()) -> Card:
    details, fixes, trace = finding.details, finding.details["fixes"], run.select(finding.details["rank"])[0]
    time = finding.time + offsets(run)[trace.rank]
    note, number = _saved_at(trace, time), int(cells_at(trace.notes, np.array([time]))[0])
    is_measured = "measured" in trace.notes.info
    left_a_cell = number >= 0 and not is_measured and not finding.is_over
    cell = (note and note.failed_cell) or _NOTHING_KNOWN if left_a_cell else None
    ranks, opening, words = _MESSAGE.findall(finding.message)[0]
    headline, *remarks = _SENTENCE_END.split(words.removesuffix(fixes[0]["sentence"] if fixes else ""))
    steps = _clearing_up(cell) if cell else []
    steps += steps_of(fixes[0], cell) if fixes else []
    if cell and not fixes and details["needs_is_floor"] and finding.cause == "capacity" and not leaks:
        steps.append(_MEASURE)
    said = {text for fix in fixes for text in (fix["sentence"], *(f"  {line}" for line in fix["lines"]))}
    evidence = [each for each in finding.notes if each not in said and RELEASE not in each]
    parts = [(part["role"], part["bytes"]) for part in details.get("parts", [])]
    title = "A real run would run out of memory" if is_measured else "Out of memory"
    title = "The program caught and survived an out-of-memory error" if finding.is_over else title
    return Card(
        title=title + (f" in cell [{number}]" if cell else "") + (f" on {ranks.lower()}" if ranks else ""),
        headline=headline.strip(),
        parts=parts + ([(UNUSED, unused)] if (unused := details.get("unused")) else []),
        capacity=details.get("limit"),
        steps=steps,
        remarks=[
            *(each.strip() for each in remarks if each and RELEASE not in each),
            *(each.message for each in leaks),
        ],
        other_fixes=[own for fix in fixes[1:] if (own := steps_of(fix, cell))],
        variables=[row for row in variables.rows_of(note) if row.device == finding.device] if note else [],
        evidence=[f"{opening}.", *evidence] if opening else evidence,
        in_a_cell=cell is not None,
        is_hint=finding.is_over,
    )


def _idle(rows: list[Variable], cell: FailedCell, capacity: int) -> list[Step]:
    """The largest variables that the failed cell does not mention."""
    deleting = [(own[1].split(", "), row.retained) for row in rows if (own := _DELETION.fullmatch(row.line or ""))]
    mentioned, least = {*cell["reads"], *cell["assigns"]}, _WORTH_DELETING * capacity
    idle = [own for own, retained in deleting if mentioned.isdisjoint(own) and retained >= least]
    names = list(dict.fromkeys(name for own in idle[:_MOST_ROWS_DELETED] for name in own))
    size = sum(retained for own, retained in deleting if set(names).issuperset(own))
    them = "it" if len(names) == 1 else "them"
    says = f"Frees {format_size(size)}, if you no longer need {them}; the cell does not mention {them}."
    return [Step(RUN, [f"del {', '.join(names)}"], says)] if names else []


def unrecorded(number: int | None, state: OomState, note: VariablesRow, roles: list[VariablePart]) -> Card:
    rows = [row for row in variables.rows_of(note) if row.device == state.device]
    cell, allocated = note.failed_cell or _NOTHING_KNOWN, sum(row.retained for row in rows)
    sizes = {part.name: part.bytes for part in roles}
    sizes |= {UNKNOWN: allocated - sum(sizes.values()), FAILED: state.requested or 0}
    requested, in_use, capacity = format_sizes(state.requested or 0, allocated, state.capacity)
    asked = f"it tried to allocate {requested} more" if state.requested else "it tried to allocate more"
    remarks, outside = [], state.total - state.capacity
    if state.requested and allocated + state.requested <= state.reserved:
        remarks.append(f"{format_size(state.reserved - allocated)} is free, but too fragmented to use.")
    if not state.is_own_limit and outside > _NOTABLE_OUTSIDE * state.total:
        remarks.append(f"{format_size(outside)} of the GPU is in use outside this process's PyTorch; see nvidia-smi.")
    return Card(
        title="Out of memory" + (f" in cell [{number}]" if number else ""),
        headline=f"{asked}, with {in_use} of {capacity} in use.",
        parts=[(role, size) for role, size in sizes.items() if size > 0],
        capacity=state.capacity,
        steps=[*_clearing_up(cell), *_idle(rows, cell, state.capacity), _MEASURE],
        remarks=remarks,
        other_fixes=[],
        variables=rows,
        evidence=[
            "Nothing was being recorded, so this is what the GPU held after the error. For fixes, run %gpuviz first.",
            *([variables.incomplete(note.gave_up)] if note.gave_up else []),
        ],
        in_a_cell=True,
    )


def role_name(role: str) -> str:
    return "not known" if role == UNKNOWN else role


def lines(card: Card) -> list[str]:
    """The card as a terminal shows it. The report has the collapsed parts."""
    found = [f"{card.title}: {card.headline}"]
    if largest := sorted(card.parts, key=lambda part: -part[1])[:4]:
        found.append("  " + ", ".join(f"{role_name(role)} {format_size(size)}" for role, size in largest))
    found += card.remarks
    for number, step in enumerate(card.steps, start=1):
        found += [f"{number}. {step.action}: {step.says}", *(f"     {line}" for line in step.lines)]
    more = ", and %gpuviz report the other fixes" if card.other_fixes else ""
    found.append(f"Then run the cell again. %gpuviz who lists the variables{more}.")
    return list(map(printable, found))
