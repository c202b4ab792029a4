"""`gpuviz measure`."""

import json
from typing import Annotated

import typer

from gpuviz import api

from .arguments import AsJson, Capacity, exit_on_ending_signals


def measure(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND [ARGS]...")],
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="PATH", help="NAME.gpuviz, or a folder.")
    ] = None,
    steps: Annotated[str, typer.Option(metavar="N|all", help="How many steps to run.")] = "3",
    capacity: Capacity = None,
    as_json: AsJson = False,
) -> None:
    """Run a few steps of a job, even one that does not fit, and report what they need."""
    from gpuviz.trials.measure import measure_command

    exit_on_ending_signals()
    session = api.open(measure_command(command, int(steps) if steps.isdecimal() else steps, capacity, output))
    data = session.report()
    api.warn_of_lower_bound(session)
    print(json.dumps(data, indent=2) if as_json else api.report_text(session, data))
