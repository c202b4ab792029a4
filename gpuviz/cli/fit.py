"""`gpuviz fit`."""

import json
import signal
import sys
from typing import Annotated

import typer

from gpuviz.trials import largest_batch

from .arguments import AsJson


def fit(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND ... {batch} ...")],
    capacity: Annotated[str | None, typer.Option(metavar="SIZE", help="Default: what the GPU has room for.")] = None,
    most: Annotated[int | None, typer.Option(metavar="N", help="Never try a larger batch.")] = None,
    as_json: AsJson = False,
) -> None:
    """Find the largest batch that fits, from a few short runs of a command."""
    from gpuviz.trials.fit import fit_command

    for number in (signal.SIGHUP, signal.SIGTERM):  # Whoever waits for us should find the trial already cleaned up.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, frame: sys.exit(128 + number))
    result = fit_command(command, capacity, most)
    print(json.dumps(result, indent=2) if as_json else largest_batch.render(result))
