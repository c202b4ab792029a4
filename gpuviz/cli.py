"""The `gpuviz` command."""

import functools
import json
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from . import api, launch
from .analysis.ranks.hangs import DEFAULT_HANG_AFTER
from .analysis.text import printable
from .errors import GpuvizError, say

app = typer.Typer(
    help="A live, per-allocation memory profiler for PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
PASS_THROUGH = {"allow_interspersed_args": False, "ignore_unknown_options": True}
RecordingPath = Annotated[str, typer.Argument(help="A file, a folder of ranks, or `last`.")]

# Run once the command line is parsed, so that the job's own exits and interrupts do not pass through typer.
_jobs: list[Callable[[], None]] = []


@app.command(context_settings=PASS_THROUGH)
def demo(lab_arguments: Annotated[list[str] | None, typer.Argument(help="Passed to JupyterLab.")] = None) -> None:
    """Open JupyterLab on a notebook that trains a small model live."""
    from .demo import start

    start(lab_arguments or [])


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[list[str], typer.Argument(metavar="(SCRIPT | -m MODULE) [ARGS]...")],
    output: Annotated[str | None, typer.Option("--output", "-o", help="NAME.gpuviz, or a folder.")] = None,
    module: Annotated[bool, typer.Option("-m", help="Run a module, as `python -m` does.")] = False,
    cpu: Annotated[bool | None, typer.Option(help="Record CPU tensors. Default: only with no GPU.")] = None,
    max_disk: Annotated[str | None, typer.Option(metavar="SIZE", help="Limit for each file. Default: 1GiB.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an existing file.")] = False,
) -> None:
    """Run a script and record it."""
    _jobs.append(
        functools.partial(
            launch.run, command, is_module=module, output=output, cpu=cpu, max_disk=max_disk, overwrite=overwrite
        )
    )


@app.command()
def report(
    path: RecordingPath,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    hang_after: Annotated[float, typer.Option(metavar="SECONDS", help="A longer wait is a hang.")] = DEFAULT_HANG_AFTER,
) -> None:
    """Print totals, peaks, the largest owners and the findings."""
    session = api.open(path)
    data = session.report(hang_after=hang_after)
    print(json.dumps(data, indent=2) if as_json else session._text(data))


def main() -> None:
    try:
        try:
            app(prog_name="gpuviz")
        except SystemExit as finished:
            if finished.code or not _jobs:
                raise
        _jobs.pop()()
    except GpuvizError as error:
        say(printable(error))
        sys.exit(2)
