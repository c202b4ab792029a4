"""The `gpuviz` command."""

import functools
import json
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from . import api, launch, listing
from .analysis.diff import render
from .analysis.gate import Gate
from .analysis.memory import what_if as what_ifs
from .analysis.ranks.clocks import offsets
from .analysis.ranks.hangs import DEFAULT_HANG_AFTER
from .analysis.text import printable
from .errors import GpuvizError, say
from .paths import existing
from .units import parse_ranks, parse_time

app = typer.Typer(
    help="A live, per-allocation memory profiler for PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
PASS_THROUGH = {"allow_interspersed_args": False, "ignore_unknown_options": True}
RecordingPath = Annotated[str, typer.Argument(help="A file, a folder of ranks, or `last`.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

# Run once the command line is parsed, so that the job's own exits and interrupts do not pass through typer.
_jobs: list[Callable[[], None]] = []


@app.command(context_settings=PASS_THROUGH)
def demo(lab_arguments: Annotated[list[str] | None, typer.Argument(help="Passed to JupyterLab.")] = None) -> None:
    """Open JupyterLab on a notebook that trains a small model live; without JupyterLab, a dashboard."""
    from .demo import start

    start(lab_arguments or [])


@app.command()
def doctor() -> None:
    """Check this machine, and print the fix for whatever is missing. Exits with 1 if anything is."""
    from .capture.doctor import FAILED, checks

    failed = False
    for state, subject, detail, fix in checks():
        print(printable(f"{state:<7} {subject:<17} {detail}") + f"\n{'':<26}{fix}" * bool(fix), flush=True)
        failed |= state == FAILED
    raise typer.Exit(int(failed))


@app.command("list")
def list_recordings(as_json: AsJson = False) -> None:
    """List the recordings that were given no path and were kept, newest first."""
    found = listing.recordings()
    print(json.dumps(found, indent=2) if as_json else listing.render(found))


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
    as_json: AsJson = False,
    hang_after: Annotated[float, typer.Option(metavar="SECONDS", help="A longer wait is a hang.")] = DEFAULT_HANG_AFTER,
    fail_on: Annotated[list[str] | None, typer.Option(metavar="KINDS", help="Exit with 1 on these: leak,oom.")] = None,
    max_peak: Annotated[str | None, typer.Option(metavar="SIZE", help="Exit with 1 if more was allocated.")] = None,
) -> None:
    """Print totals, peaks, the largest owners and the findings."""
    gate, session = Gate(fail_on or [], max_peak), api.open(path)
    data = session.report(hang_after=hang_after)
    print(json.dumps(data, indent=2) if as_json else session._text(data))
    if objections := gate.objections(data):
        say(f"failed: {'; '.join(objections)}")
        raise typer.Exit(1)


@app.command("what-if")
def what_if(
    path: RecordingPath,
    conf: Annotated[list[str] | None, typer.Option(metavar="SETTINGS", help="Default: several, best first.")] = None,
    capacity: Annotated[str | None, typer.Option(metavar="SIZE", help="What PyTorch may reserve.")] = None,
    rank: Annotated[int | None, typer.Option(help="Default: the one with the highest peak.")] = None,
    device: Annotated[str | None, typer.Option(help="For example cuda:1.")] = None,
    as_json: AsJson = False,
) -> None:
    """Replay the allocations under other allocator settings, or on a smaller or larger GPU."""
    with api.open(path)._reading() as run:
        predictions = what_ifs.what_if(run, conf or None, capacity, rank, device)
    print(json.dumps([each.as_data() for each in predictions], indent=2) if as_json else what_ifs.render(predictions))


@app.command()
def view(
    path: RecordingPath,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="Default: any free one.", show_default=False)] = 0,
    token: Annotated[str | None, typer.Option(envvar="GPUVIZ_TOKEN", help="Default: a random one.")] = None,
    prefix: Annotated[str, typer.Option(help="The path under which a proxy serves it.")] = "",
    allow_origin: Annotated[list[str] | None, typer.Option(help="A site that may embed it or proxy it.")] = None,
    browser: Annotated[bool, typer.Option(help="Open it in a browser, if there is a display.")] = True,
) -> None:
    """Serve a dashboard, live for a growing file or folder, until interrupted."""
    from .demo import show_until_interrupted

    session = api.open(path, follow=existing(path).exists())
    options = {"host": host, "port": port, "token": token, "prefix": prefix, "allow_origins": allow_origin or ()}
    show_until_interrupted(session, browser=browser, **options)


@app.command()
def export(
    path: RecordingPath,
    out: Annotated[str, typer.Argument(help="NAME.html, .gpuviz, .pickle, .json (Perfetto) or .parquet.")],
    start: Annotated[
        str | None, typer.Option(metavar="TIME", help="Seconds into the run, or Unix nanoseconds.")
    ] = None,
    end: Annotated[str | None, typer.Option(metavar="TIME", help="Likewise.")] = None,
    ranks: Annotated[str | None, typer.Option(metavar="LIST", help="For example 0,4-7.")] = None,
    redact: Annotated[bool, typer.Option("--redact", help="Strip user names, host names and source text.")] = False,
) -> None:
    """Write a session in another format, or a part of it."""
    session = api.open(path)
    zero = min(trace.start - offsets(session._run)[trace.rank] for trace in session._run.traces)
    span = (None if time is None else parse_time(time, zero) for time in (start, end))
    for file in session._export(out, next(span), next(span), None if ranks is None else parse_ranks(ranks), redact):
        print(printable(file))


@app.command()
def diff(a: RecordingPath, b: RecordingPath, as_json: AsJson = False) -> None:
    """Print which lines and modules account for the change in peak from A to B."""
    changes = api.diff(a, b)
    print(json.dumps(changes.to_pylist(), indent=2) if as_json else render(changes))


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
