"""`gpuviz fit`."""

import json
from typing import Annotated

import typer

from gpuviz.trials.search import largest_batch, varied

from .arguments import AsJson, Capacity, exit_on_ending_signals


def fit(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND ... {batch} ...")],
    vary: Annotated[str, typer.Option(metavar="NAME", help="Vary {NAME}, such as a length.")] = varied.BATCH,
    capacity: Capacity = None,
    most: Annotated[int | None, typer.Option(metavar="N", help="Never try a larger size.")] = None,
    as_json: AsJson = False,
) -> None:
    """Find the largest batch or other size that fits, from a few short runs of a command."""
    from gpuviz.trials.fit import fit_command

    exit_on_ending_signals()
    result = fit_command(command, capacity, most, vary)
    print(json.dumps(result, indent=2) if as_json else largest_batch.render(result))
