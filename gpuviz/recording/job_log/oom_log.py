"""Explains an out-of-memory error that the job did not catch, right after its traceback."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from gpuviz.analysis.memory.findings import memory_findings
from gpuviz.analysis.report.card import oom_card
from gpuviz.analysis.report.text import finding_lines
from gpuviz.capture import clock, outcome, torch_internals
from gpuviz.capture.ipython_internals import current_shell
from gpuviz.capture.referrers.variables import survey
from gpuviz.diagnostics import boundary
from gpuviz.recording import variable_notes
from gpuviz.session.run import Run
from gpuviz.terminal import say
from gpuviz.units import parse_size

ShowCard = Callable[[oom_card.Card], None]
told_up_to = 0  # The time of the last OOM that was explained.


def explain_latest_oom(file: Path, show_card: ShowCard | None) -> None:
    """Each OOM is explained once, however many recordings saw it. The file must have been flushed."""
    global told_up_to
    with boundary("the out-of-memory error could not be explained"):
        found = memory_findings(run := Run.open(file))
        fatal = [each for each in found if each.kind == "oom" and not each.details["survived"]]
        if fatal and (latest := max(fatal, key=lambda finding: finding.time)).time > told_up_to:
            told_up_to, leaks = latest.time, [finding for finding in found if finding.kind == "leak"]
            if show_card and current_shell() and oom_card.has_card(latest):
                show_card(oom_card.of_finding(run, latest, leaks))
            else:
                say(*(line for finding in (latest, *leaks) for line in finding_lines(finding.as_data())))


def _oom_state(torch: ModuleType, message: str) -> oom_card.OomState:
    """With no recording, only torch's message says what was asked for, and where."""
    asked = re.search(r"Tried to allocate ([\d.]+) (bytes|[KMG]iB)", message)
    device = int(named[1]) if (named := re.search(r"GPU (\d+) has", message)) else torch.cuda.current_device()
    (free, total), reserved = torch.cuda.mem_get_info(device), torch.cuda.memory_reserved(device)
    limit = int(torch_internals.memory_fraction(torch, device) * total)
    requested = parse_size(asked[1] + asked[2].replace("bytes", "")) if asked else None
    return oom_card.OomState(device, requested, reserved, min(limit, free + reserved), total, limit < free + reserved)


def explain_unrecorded(torch: ModuleType, error: BaseException, cell: int | None, show_card: ShowCard) -> None:
    global told_up_to
    with boundary("the out-of-memory error could not be explained"):
        told_up_to, state = clock.now(), _oom_state(torch, str(outcome.out_of_memory_in(error)))
        found = survey(torch, error, variable_notes.LONGEST_SEARCH_S)
        note = variable_notes.as_note("oom", found)
        show_card(oom_card.unrecorded(cell, state, note, found.roles.get(state.device, [])))
