"""The few lines that sum up a job when it ends."""

from __future__ import annotations

from collections.abc import Iterator

from gpuviz.analysis.finding import Finding
from gpuviz.analysis.findings import findings
from gpuviz.analysis.memory.composition import peak_composition
from gpuviz.analysis.ranks.calls.unseen import unseen_collectives
from gpuviz.analysis.selection import highest_device, select_devices
from gpuviz.session.file.mirror import device_name
from gpuviz.session.run import Run
from gpuviz.units import counted, format_sizes

from .text import step_lines

_MOST_PARTS, _MOST_PROBLEMS = 4, 3


def _peak(run: Run) -> str:
    if not select_devices(run):
        return "No tensor was allocated."
    trace, device = highest_device(run)
    where = device_name(device) + (f" of rank {trace.rank}" if run.rank_count > 1 else "")
    parts = (peak_composition(trace, device) or [])[:_MOST_PARTS]
    peak, *sizes = format_sizes(trace.totals(device).peak_allocated, *(part.bytes for part in parts))
    made_of = ", ".join(f"{size} {part.name}" for size, part in zip(sizes, parts, strict=True))
    return f"Peak of {peak} on {where}" + (f": {made_of}" if parts else "")


def _in_brief(finding: Finding) -> str:
    """An OOM's whole verdict is in the log already."""
    return finding.message.partition(". ")[0].removesuffix(".") + "." if finding.kind == "oom" else finding.message


def summary_lines(run: Run) -> Iterator[str]:
    """The lines that are cheapest to compute come first, since there may not be time for all."""
    if all(trace.failure for trace in run.traces) and not select_devices(run):  # The user has been told why.
        return
    yield _peak(run)
    yield from step_lines(run)
    found = findings(run)
    problems = [finding for finding in found if finding.is_problem]
    yield from (f"{finding.kind}: {_in_brief(finding)}" for finding in problems[:_MOST_PROBLEMS])
    yield from (each.message for each in unseen_collectives(run) if each.kind != "all")  # The job has said that one.
    rest = [counted(count, noun) for count, noun in (
        (len(problems[_MOST_PROBLEMS:]), "more problem"), (len(found) - len(problems), "hint"),
        (len(run.known_warnings), "warning"),
    ) if count]  # fmt: skip
    if rest or not problems:
        yield ("" if problems else "No problems. ") + (f"The report has {', '.join(rest)}." if rest else "")
