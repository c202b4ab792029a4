"""`gpuviz report --follow`: a live view in the terminal, or plain lines in a pipe."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import NamedTuple

from rich.console import Console
from rich.live import Live
from rich.text import Text

from gpuviz.analysis.finding import Finding
from gpuviz.analysis.findings import findings
from gpuviz.analysis.report import text
from gpuviz.analysis.selection import highest_device, main_device, select_devices
from gpuviz.analysis.timing.steps import last_step_time, step_count
from gpuviz.session.file.mirror import device_name
from gpuviz.session.run import Run
from gpuviz.session.status import State, Status, job_status, process_statuses
from gpuviz.session.trace import Trace
from gpuviz.terminal import printable, table
from gpuviz.throttle import Throttle
from gpuviz.units import format_duration, format_size

EVERY_S, PLAIN_EVERY_S = 1, 5
MOST_RANKS, MOST_OWNERS = 16, 5
_HEAD = ("rank", "state", "device", "allocated", "peak", "reserved", "steps", "step time")


class Moment(NamedTuple):
    state: str
    ranks: list[tuple[object, ...]]  # Rows under _HEAD.
    owners: list[str]
    findings: list[Finding]


def _row(trace: Trace, status: Status) -> tuple[object, ...]:
    memory, step_time = ["", "", "", ""], last_step_time(trace)
    if (device := main_device(trace)) is not None:
        totals = trace.totals(device)
        memory = [device_name(device), *map(format_size, (totals.allocated, totals.peak_allocated, totals.reserved))]
    steps = step_count(trace)
    return trace.rank, status.state.value, *memory, f"{steps:,}", format_duration(step_time) if step_time else ""


def _moment(run: Run, found: list[Finding]) -> Moment:
    """Of many ranks, those that are blamed or no longer running are listed first."""
    if not run.traces:
        return Moment("waiting for a job", [], [], [])
    statuses, blamed = process_statuses(run), {rank for finding in found for rank in finding.ranks}
    status_of = dict(zip(run.traces, statuses, strict=True))
    shown = sorted(run.traces, key=lambda t: (t.rank not in blamed, status_of[t].state is State.RUNNING))[:MOST_RANKS]
    rows = [_row(trace, status_of[trace]) for trace in sorted(shown, key=lambda trace: trace.rank)]
    owners = text.largest_owners(*highest_device(run), MOST_OWNERS) if select_devices(run) else []
    return Moment(job_status(run, statuses).state.value, rows, owners, found)


def _moments(run: Run, hang_after: float) -> Iterator[Moment]:
    """This ends when the job has. A job that is only silent may come back, so it is waited for."""
    judging, found = Throttle(0.25), list[Finding]()
    while True:
        run.refresh()
        if judging.due:
            with judging.running():
                found = findings(run, hang_after)
        yield (moment := _moment(run, found))
        if not run.follow or (run.traces and not State(moment.state).may_go_on):
            return
        time.sleep(EVERY_S)


def _screen(run: Run, moment: Moment) -> Text:
    """Text is appended as it is, so that a name is never read as rich's markup."""
    screen = Text(printable(f"{run.location}: {moment.state}") + "\n\n")
    screen.stylize("bold")
    head, *rows = table([_HEAD, *moment.ranks], "><<>>>>>")
    screen.append(f"{head}\n", "dim").append("\n".join([*rows, "", *moment.owners]))
    for finding in moment.findings:
        screen.append(f"\n\n{text.finding_lines(finding.as_data())[0]}", "red" if finding.is_problem else "")
    return screen.append("".join(f"\n\n{printable(warning)}" for warning in run.known_warnings[:3]), "yellow")


def _print_changes(moments: Iterator[Moment]) -> None:
    told, printed, due = set[object](), dict[object, object](), 0.0
    for moment in moments:
        if is_due := time.monotonic() >= due:
            due = time.monotonic() + PLAIN_EVERY_S
        for row in moment.ranks if is_due else ():
            rank, *_ = row
            if printed.get(rank) != row:
                printed[rank] = row
                print(", ".join(f"{name} {cell}" for name, cell in zip(_HEAD, row, strict=True) if cell != ""))
        for finding in moment.findings:
            if finding.identity not in told:
                told.add(finding.identity)
                print(text.finding_lines(finding.as_data())[0])
        print(end="", flush=True)


def follow(run: Run, hang_after: float) -> None:
    if not (console := Console()).is_terminal:
        return _print_changes(_moments(run, hang_after))
    with Live(console=console, auto_refresh=False, transient=True) as live:
        for moment in _moments(run, hang_after):
            live.update(_screen(run, moment), refresh=True)
    return None
