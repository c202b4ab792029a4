"""`gpuviz fit`."""

import json
from typing import Annotated

import typer

from gpuviz.analysis.prediction import largest_batch
from gpuviz.recording import fitting

from .arguments import AsJson


def fit(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND ... {batch} ...")],
    capacity: Annotated[str | None, typer.Option(metavar="SIZE", help="Default: what the GPU has room for.")] = None,
    as_json: AsJson = False,
) -> None:
    """Find the largest batch that fits, from a few short runs of a command."""
    result = fitting.fit_command(command, capacity)
    print(json.dumps(result, indent=2) if as_json else largest_batch.render(result))
