"""`gpuviz report`."""

import contextlib
import json
from typing import Annotated

import typer

from gpuviz import api
from gpuviz.analysis.ranks.hangs.findings import DEFAULT_HANG_AFTER
from gpuviz.analysis.report.gate import Gate
from gpuviz.errors import GpuvizError
from gpuviz.terminal import say

from .arguments import AsJson, RecordingPath, watch


def report(
    path: RecordingPath,
    as_json: AsJson = False,
    hang_after: Annotated[float, typer.Option(metavar="SECONDS", help="A longer wait is a hang.")] = DEFAULT_HANG_AFTER,
    fail_on: Annotated[
        list[str] | None, typer.Option(metavar="KINDS", help="Exit with 1 on: problems, or leak,oom")
    ] = None,
    max_peak: Annotated[str | None, typer.Option(metavar="SIZE", help="Exit with 1 if more was allocated.")] = None,
    follow: Annotated[bool, typer.Option("--follow", help="Show the job live, and report when it ends.")] = False,
) -> None:
    """Print totals, peaks, the largest owners and the findings."""
    if follow and as_json:
        raise GpuvizError("--follow prints text, so it cannot go with --json")
    gate, session = Gate(fail_on or [], max_peak), watch(path) if follow else api.open(path)
    if follow:
        from . import following  # Only this needs rich.

        with contextlib.suppress(KeyboardInterrupt):
            following.follow(api.run_of(session), hang_after)
    data = session.report(hang_after=hang_after)
    print(json.dumps(data, indent=2) if as_json else api.report_text(session, data))
    if objections := gate.objections(api.run_of(session), hang_after):
        say(f"failed: {'; '.join(objections[:10])}" + (f"; and {len(objections) - 10} more" if objections[10:] else ""))
        raise typer.Exit(1)
