"""`session.export`. Everything is written beside its target first, so a failure damages nothing."""

from __future__ import annotations

import tempfile
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path

from ..analysis import tables
from ..analysis.ranks.clocks import offsets
from ..analysis.ranks.table import collectives
from ..errors import GpuvizError
from ..paths import SUFFIX
from ..session.run import Run
from ..session.trace import Trace
from ..units import listed
from . import perfetto, snapshot_writer
from .redaction import Redaction
from .rewriting import rewrite


def write_recording(run: Run, path: Path) -> None:
    """One rank is a plain recording. Several are a zip archive of such, with nothing else in it."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        files = [Path(folder, f"rank{trace.rank}{SUFFIX}") for trace in run.traces]
        for trace, file in zip(run.traces, files, strict=True):
            with trace.decoding(passing=OSError):
                rewrite(trace, file, 0, 2**63 - 1, None)
        if len(files) == 1:
            files[0].replace(path)
            return
        with zipfile.ZipFile(path, "w") as archive:
            for file in files:
                archive.write(file, file.name)


def _write_parquet(run: Run, path: Path) -> None:
    from pyarrow import parquet

    parquet.write_table(tables.allocations(run, None, None, None, None), path)
    others = {"segments": tables.segments(run, None, None, None), "pinned": tables.pinned(run, None, None, None)}
    for name, table in (others | {"collectives": collectives(run, None, None, None, None)}).items():
        parquet.write_table(table, path.with_suffix(f".{name}.parquet"))


def _write_page(run: Run, path: Path) -> None:
    from ..views.page import page

    recording = path.with_suffix(".embedded")
    write_recording(run, recording)
    path.write_text(page(run, recording), encoding="utf-8")
    recording.unlink()


WRITERS: dict[str, Callable[[Run, Path], None]] = {
    SUFFIX: write_recording,
    ".html": _write_page,
    ".pickle": snapshot_writer.write,
    ".json": perfetto.write,
    ".parquet": _write_parquet,
}


def _chosen(run: Run, ranks: Iterable[int] | int | None) -> list[Trace]:
    if ranks is None:
        return run.traces
    wanted = list(ranks) if isinstance(ranks, Iterable) else [ranks]
    return list({trace: None for rank in wanted for trace in run.select(rank)})


def _narrowed(run: Run, traces: list[Trace], span: tuple[int, int], redact: bool, folder: str) -> Run:
    ahead, redaction, copies = offsets(run), Redaction(run.traces) if redact else None, []
    if not any(
        trace.start - ahead[trace.rank] <= span[1] and span[0] <= trace.end - ahead[trace.rank] for trace in traces
    ):
        raise GpuvizError("nothing was recorded in that time range")
    for trace in traces:
        file = Path(folder, f"{trace.rank}{SUFFIX}")
        with trace.decoding(passing=OSError):
            start, end = (tables.on_own_clock(time, ahead[trace.rank]) for time in span)
            rewrite(trace, file, start, end, redaction)
        copies.append(Trace(file))
    return Run.of(Path("redacted") if redact else run.path, copies)


def export(
    run: Run, path: Path, start: int | None, end: int | None, ranks: Iterable[int] | int | None, redact: bool
) -> list[Path]:
    """Returns the files that it wrote."""
    if (write := WRITERS.get(path.suffix.lower())) is None:
        raise GpuvizError(f"{path}: the suffix chooses the format, and must be one of {listed(list(WRITERS))}")
    span, traces = tables.span_arguments(start, end), _chosen(run, ranks)
    if not traces:
        raise GpuvizError(f"{path}: there is no rank to export")
    if path.is_dir():
        raise GpuvizError(f"{path}: is a folder")
    sources = [run.path, *(Path(trace.name) for trace in run.traces)]
    if path.exists() and any(source.exists() and path.samefile(source) for source in sources):
        raise GpuvizError(f"{path}: the session is read from this file; export to another")
    try:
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
