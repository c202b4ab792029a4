"""Notes the job's variables in its recordings: at the start, at an OOM, at the end, and between cells for a viewer."""

from __future__ import annotations

import functools

from gpuviz.capture import clock, controller, ranges
from gpuviz.capture.referrers.variables import Survey, survey
from gpuviz.capture.torch_build import imported_torch
from gpuviz.diagnostics import optional
from gpuviz.environment import is_in_a_trial
from gpuviz.session.tables.variable_rows import Variable, VariablesRow
from gpuviz.threads import background_thread

LONGEST_SEARCH_S = 2
MOST_SAVED = 60  # For each device.


def _folded(variables: list[Variable]) -> list[Variable]:
    """The smallest rows become one, so that the rest still add up."""
    kept = []
    for device in dict.fromkeys(row.device for row in variables):
        own = [row for row in variables if row.device == device]
        largest = set(sorted(range(len(own)), key=lambda at: -own[at].reachable)[:MOST_SAVED])
        kept += [row for at, row in enumerate(own) if at in largest]
        if rest := [row for at, row in enumerate(own) if at not in largest]:
            size, count = sum(row.retained for row in rest), sum(row.tensors for row in rest if row.retained)
            kept.append(Variable(f"{len(rest):,} smaller ones", "shared", "", device, size, size, count, None, []))
    return kept


def as_note(moment: str, found: Survey) -> VariablesRow:
    return VariablesRow(moment, clock.now(), _folded(found.variables), found.gave_up, found.failed_cell)


def save(moment: str, error: BaseException | None = None) -> None:
    """At the start, it also labels the blocks that are older than the recording, of which nothing else is known."""
    if (torch := imported_torch()) is None or is_in_a_trial():
        return
    with optional("listing variables"):
        is_start = moment == "start"
        with_cpu = controller.watches_cpu() and not is_start
        found = survey(torch, error, LONGEST_SEARCH_S, with_cpu=with_cpu, labels=is_start)
        if found.variables or not is_start:
            ranges.post(as_note(moment, found), *found.labels)


def watch(viewer: int, is_open: bool) -> None:
    if (cells := controller.cells()) is None:
        return
    if not is_open:
        cells.after_each.pop(viewer, None)
    elif viewer not in cells.after_each:
        cells.after_each[viewer] = _save_between_cells
        background_thread("variables", functools.partial(cells.if_idle, _save_between_cells)).start()


def _save_between_cells() -> None:
    save("cell")
