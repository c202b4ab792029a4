"""Runs a format's writer on the chosen part of a run. It writes to a temporary folder, so a failure damages nothing."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from gpuviz.analysis.ranks.calls.clocks import offsets
from gpuviz.analysis.selection import on_own_clock, span_arguments
from gpuviz.errors import GpuvizError
from gpuviz.paths import SUFFIX
from gpuviz.session.run import Run
from gpuviz.session.trace import Trace

from .redaction import Redaction
from .rewriting import rewrite

Write = Callable[[Run, Path], None]


def _chosen(run: Run, ranks: Iterable[int] | int | None) -> list[Trace]:
    if ranks is None:
        return run.traces
    wanted = list(ranks) if isinstance(ranks, Iterable) else [ranks]
    return list({trace: None for rank in wanted for trace in run.select(rank)})


def _narrowed(run: Run, traces: list[Trace], span: tuple[int, int], redact: bool, folder: str) -> Run:
    ahead, redaction, copies = offsets(run), Redaction(run.traces) if redact else None, []
    start, end = span
    if not any(trace.start - ahead[trace.rank] <= end and start <= trace.end - ahead[trace.rank] for trace in traces):
        raise GpuvizError("nothing was recorded in that time range")
    for trace in traces:
        file = Path(folder, f"{trace.rank}{SUFFIX}")
        with trace.decoding(passing=OSError):
            start, end = (on_own_clock(time, ahead[trace.rank]) for time in span)
            rewrite(trace, file, start, end, redaction)
        copies.append(Trace(file, file.name if redact else trace.name))  # A name can end up in a warning.
    narrowed = Run.of(Path("redacted") if redact else run.path, copies)
    narrowed.unreadable = {} if redact else run.unreadable
    return narrowed


def export(
    run: Run,
    path: Path,
    write: Write,
    *,
    start: int | None = None,
    end: int | None = None,
    ranks: Iterable[int] | int | None = None,
    redact: bool = False,
) -> list[Path]:
    """Returns the files that `write` made."""
    span, traces = span_arguments(start, end), _chosen(run, ranks)
    if not traces:
        raise GpuvizError(f"{path}: there is no rank to export")
    try:
        if path.is_dir():
            raise GpuvizError(f"{path}: is a folder")
        sources = [run.path, *(Path(trace.name) for trace in run.traces)]
        if path.exists() and any(source.exists() and path.samefile(source) for source in sources):
            raise GpuvizError(f"{path}: the session is read from this file; export to another")
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".gpuviz-") as folder:
            if redact or (start, end, ranks) != (None, None, None):
                run = _narrowed(run, traces, span, redact, folder)
            (finished := Path(folder, "finished")).mkdir()
            write(run, finished / path.name)
            files = sorted(finished.iterdir(), key=lambda file: len(file.name))
            return [file.replace(path.with_name(file.name)) for file in files]
    except OSError as error:
        raise GpuvizError(f"{path}: {error.strerror or error}") from error
