"""The `gpuviz` command. Each subcommand has a file of its own."""

import io
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from gpuviz.diagnostics import explain
from gpuviz.errors import GpuvizError
from gpuviz.terminal import say, without_urls
from gpuviz.version import __version__

from . import demo, diff, doctor, export, fit, listing, measure, report, run, view, what_if


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """A usage error repeats the argument that was out of place, which may be a URL with credentials."""
        try:
            return super().invoke(ctx)
        except Exception as error:
            if isinstance(message := getattr(error, "message", None), str):
                vars(error)["message"] = without_urls(message)
            raise


app = typer.Typer(
    cls=_Commands,
    help="A live, per-allocation memory profiler for PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"gpuviz {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


app.command(context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True})(demo.demo)
app.command()(doctor.doctor)
app.command("list")(listing.list_recordings)
app.command(context_settings={"allow_interspersed_args": False})(run.run)
app.command()(report.report)
app.command("what-if")(what_if.what_if)
app.command(context_settings={"allow_interspersed_args": False})(measure.measure)
app.command(context_settings={"allow_interspersed_args": False})(fit.fit)
app.command()(view.view)
app.command()(export.export)
app.command()(diff.diff)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may not have every character of a name.
    try:
        return app(prog_name="gpuviz")
    except GpuvizError as error:
        say(str(error))
    except MemoryError:
        say("there is not enough memory for this recording")
    except OSError as error:
        say(f"{error.filename}: {error.strerror}" if error.filename else explain(error))
    except Exception as error:
        say(f"failed unexpectedly: {explain(error)}")
    sys.exit(2)
