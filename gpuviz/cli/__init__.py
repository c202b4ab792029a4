"""The `gpuviz` command. Each subcommand has a file of its own."""

import sys

import typer

from gpuviz.errors import GpuvizError
from gpuviz.terminal import printable, say

from . import demo, diff, doctor, export, listing, report, run, view, what_if

app = typer.Typer(
    help="A live, per-allocation memory profiler for PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command(context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True})(demo.demo)
app.command()(doctor.doctor)
app.command("list")(listing.list_recordings)
app.command(context_settings={"allow_interspersed_args": False})(run.run)
app.command()(report.report)
app.command("what-if")(what_if.what_if)
app.command()(view.view)
app.command()(export.export)
app.command()(diff.diff)


def main() -> None:
    try:
        try:
            app(prog_name="gpuviz")
        except SystemExit as finished:
            if finished.code or not run.jobs:
                raise
        run.jobs.pop()()
    except GpuvizError as error:
        say(printable(error))
        sys.exit(2)
