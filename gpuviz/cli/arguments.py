"""Arguments that several commands share."""

import signal
import sys
from typing import Annotated

import typer

from gpuviz import api
from gpuviz.formats.read.opening import watch_path
from gpuviz.paths import SUFFIX, existing, is_url
from gpuviz.terminal import say

RecordingPath = Annotated[str, typer.Argument(help="A file, a folder of ranks, an s3:// or gs:// URL, or `last`.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Capacity = Annotated[
    str | None, typer.Option(metavar="SIZE", help="Default: the job's own limit, or the GPU's available memory.")
]


def exit_on_ending_signals() -> None:
    """Whoever waits for us should find a trial already cleaned up."""
    for number in (signal.SIGHUP, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, frame: sys.exit(128 + number))


def watch(path: str) -> api.Session:
    """Open a path and follow it. A job that is still queued has made no folder yet, so that is waited for."""
    if is_url(path):
        return api.open(path, follow=True)
    place = existing(path)
    if not place.exists() and (place.suffix in ("", SUFFIX) or path.endswith("/")):
        say(f"{place} does not exist yet; waiting for a job to record there")
        return api.Session(watch_path(place))
    session = api.open(path, follow=place.exists())
    if (run := api.run_of(session)).follow and run.unreadable:  # A run that is not followed has said so already.
        say(*(f"{error}; it is left out" for error in run.unreadable.values()))
    return session
