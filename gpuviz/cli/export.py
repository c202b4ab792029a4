"""`gpuviz export`."""

from typing import Annotated

import typer

from gpuviz import api
from gpuviz.analysis.ranks.calls.clocks import run_start
from gpuviz.terminal import printable
from gpuviz.units import parse_ranks, parse_time

from .arguments import RecordingPath


def export(
    path: RecordingPath,
    out: Annotated[str, typer.Argument(help="NAME.html, .gpuviz, .pickle, .json (Perfetto) or .parquet.")],
    start: Annotated[
        str | None, typer.Option(metavar="TIME", help="Seconds into the run, or Unix nanoseconds.")
    ] = None,
    end: Annotated[str | None, typer.Option(metavar="TIME", help="Likewise.")] = None,
    ranks: Annotated[str | None, typer.Option(metavar="LIST", help="For example 0,4-7.")] = None,
    redact: Annotated[bool, typer.Option("--redact", help="Keep only figures and the names of code.")] = False,
) -> None:
    """Write a session in another format, or a part of it."""
    run = api.run_of(api.open(path))
    first, last = (None if time is None else parse_time(time, run_start(run)) for time in (start, end))
    chosen = None if ranks is None else parse_ranks(ranks)
    for file in api.export_run(run, out, start=first, end=last, ranks=chosen, redact=redact):
        print(printable(file))
