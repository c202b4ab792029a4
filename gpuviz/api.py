"""The public functions, and the `Session` that they return or take."""

from __future__ import annotations

import numbers
import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pyarrow as pa

from gpuviz.analysis.prediction import questions

from .analysis.blocks.lifetimes import live_block
from .analysis.ranks.hangs.findings import DEFAULT_HANG_AFTER
from .analysis.report import diff as diffs
from .analysis.report import measurement, report, text, variables
from .analysis.report.host import host_table
from .analysis.report.tables import memory
from .analysis.report.tables.collectives import collectives
from .analysis.report.tables.steps import steps
from .analysis.report.tables.transfers import transfers
from .errors import GpuvizError
from .formats.read.download import open_url
from .formats.read.opening import open_run
from .formats.read.progress import long_analysis
from .formats.write import exporting, parquet, perfetto, rewriting, snapshot
from .paths import SUFFIX, StrPath, as_path, existing, is_url
from .session.run import Run
from .terminal import say
from .units import listed

if TYPE_CHECKING:
    from bokeh.document import Document
    from bokeh.models import LayoutDOM
    from ipywidgets import DOMWidget

    from .capture.referrers.variables import Survey
    from .recording.lifecycle import OwnJob
    from .recording.live_metrics import LiveMetrics
    from .views.hosts.dashboard import Dashboard
    from .views.hosts.notebook import Widget


class Session:
    """A recording, live or finished. Get one from `record` or `open`."""

    def __init__(self, run: Run, job: OwnJob | None = None) -> None:
        self._run = run
        self._job = run.job = job
        self._live: LiveMetrics | None = None

    @property
    def path(self) -> Path | str:
        """The file, folder or URL, which `gpuviz.open` takes. Only a URL is a string."""
        return self._run.location

    def stop(self) -> None:
        """End the recording and write what is left. The session stays readable."""
        if job := self._job:
            job.stop()
            self._job = self._run.job = None
            if self._live:
                self._live.update()

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def report(self, *, hang_after: float = DEFAULT_HANG_AFTER) -> dict[str, Any]:
        """Totals, peaks and findings, as plain data. A wait of `hang_after` seconds is a hang."""
        with self._run.reading() as run, long_analysis(run):
            return report.report(run, hang_after)

    def allocations(
        self, *, rank: int | None = None, device: Any = None, start: int | None = None, end: int | None = None
    ) -> pa.Table:
        """One row for each block that was held at some moment from `start` to `end`."""
        with self._run.reading() as run:
            return memory.allocations(run, rank, device, start, end)

    def segments(self, *, at: int | None = None, rank: int | None = None, device: Any = None) -> pa.Table:
        """One row for each block of each segment, including free blocks, at time `at` or else at the end."""
        with self._run.reading() as run:
            return memory.segments(run, at, rank, device)

    def pinned(self, *, rank: int | None = None, start: int | None = None, end: int | None = None) -> pa.Table:
        """The pinned host allocator's counters, each time they were seen to change."""
        with self._run.reading() as run:
            return memory.pinned(run, rank, start, end)

    def host(self, *, rank: int | None = None, start: int | None = None, end: int | None = None) -> pa.Table:
        """The host's memory and its limits, each time they were seen to change."""
        if job := self._job:
            job.measure_children()
        with self._run.reading() as run:
            return host_table(run, rank, start, end)

    def collectives(
        self, *, rank: int | None = None, device: Any = None, start: int | None = None, end: int | None = None
    ) -> pa.Table:
        """One row for each rank's call of a collective, a send or a receive."""
        with self._run.reading() as run:
            return collectives(run, rank, device, start, end)

    def steps(self, *, rank: int | None = None, start: int | None = None, end: int | None = None) -> pa.Table:
        """One row for each rank's step, with its peak and where its time went."""
        with self._run.reading() as run:
            return steps(run, rank, start, end)

    def transfers(self, *, rank: int | None = None, start: int | None = None, end: int | None = None) -> pa.Table:
        """Copies between host and GPU, and waits for the GPU: one row for each rank, step, line and kind."""
        with self._run.reading() as run:
            return transfers(run, rank, start, end)

    def metrics(self) -> dict[str, int]:
        """A few numbers for a logger. After the first call, it is cheap enough for every step."""
        return live_metrics_of(self).current(self._job)

    def holders(self, address: int) -> list[dict[str, str]]:
        """What keeps the block at `address` alive, as a `kind` and a `name` each. It works only while recording."""
        if not isinstance(address, numbers.Integral):
            raise GpuvizError(f"expected an address, such as tensor.data_ptr(), not {type(address).__name__}")
        with self._run.reading() as run:
            job, own = run.job, [trace for trace in run.traces if trace.path == run.own_file]
            if job is None or not own:
                raise GpuvizError(f"{self.path}: holders can be found only in the job's process, while it is recorded")
            block = live_block(own[0], int(address))
        return [] if block is None else [holder._asdict() for holder in job.holders([block])]

    def variables(self) -> pa.Table:
        """One row for each thing that holds memory, with what deleting it would free.

        While this process is recorded they are searched for now. Otherwise they are as saved at an OOM or at the end.
        """
        if self._job and self._job.is_running:
            found = survey_now()
            return variables.as_table(found.variables, found.gave_up)
        with self._run.reading() as run:
            for trace in run.traces:
                with trace.decoding():
                    if note := variables.latest(trace):
                        return variables.as_table(variables.rows_of(note), note.gave_up)
        raise GpuvizError(f"{self.path}: holds no variables; a job saves them at an OOM and at its end")

    def what_if(
        self,
        conf: str | None = None,
        *,
        capacity: int | str | None = None,
        rank: int | None = None,
        device: Any = None,
        batch: int | None = None,
        batch_scale: float | None = None,
        checkpoint: str | Sequence[str] | None = None,
        optimizer: str | None = None,
        also: Session | StrPath | None = None,
        sizes: tuple[float, float, float] | None = None,
        gpus: int | None = None,
    ) -> dict[str, Any]:
        """The peaks under a change, with their range, and whether the job would run out of memory.

        `conf` replaces all the recorded allocator settings. `capacity` is how much PyTorch may reserve.
        `batch` is another batch size, and `batch_scale` a multiple of the recorded one. `also` is the same job at
        another batch, which makes both more exact.
        `checkpoint` names the modules to checkpoint, such as "model.layers.*".
        `optimizer` is "sgd", "adamw", "fused", "adamw8bit" or "adafactor".
        `sizes` are those of this recording, of `also` and of the answer, in anything such as tokens or an image's side.
        `gpus` gives each rank's peak if FSDP2 shards the job over that many, at the same batch for each.
        """
        other = None if also is None else run_of(also if isinstance(also, Session) else open(also))
        question = questions.Question(
            [conf], capacity, rank, device, batch, batch_scale, checkpoint, optimizer, other, sizes, gpus
        )
        with self._run.reading() as run, (other or run).reading():
            return questions.answer(run, question)[0].as_data()

    def export(
        self,
        path: StrPath,
        *,
        start: int | None = None,
        end: int | None = None,
        ranks: Iterable[int] | None = None,
        redact: bool = False,
    ) -> Path:
        """Write a .gpuviz, .html, .pickle, .json (Perfetto) or .parquet file, by the suffix of `path`.

        `start`, `end` and `ranks` keep only a part. `redact` strips user names, host names and source text.
        """
        return export_run(self._run, path, start=start, end=end, ranks=ranks, redact=redact)[0]

    def __repr__(self) -> str:
        return f"<gpuviz session {str(self.path)!r}>"

    def _ipython_display_(self) -> None:
        display_session(self)


def record(
    path: StrPath | None = None,
    *,
    cpu: bool | None = None,
    max_disk: int | str | None = None,
    overwrite: bool = False,
    shapes: bool | None = None,
    nccl: bool = False,
) -> Session:
    """Record this process's memory until `stop()` or the end of the `with` block.

    `path` is a file if it ends in .gpuviz, else a folder or an s3:// or gs:// URL. The default is under GPUVIZ_DIR.
    `cpu` records CPU tensors too; by default only where there is no GPU.
    `max_disk` limits the file, 1 GiB by default; past it the oldest detail is dropped and the overview kept.
    `shapes` says how to find each block's operator, dtype and shape: None learns them while they are new, True watches
    every operator, and False none.
    `nccl` loads gpuviz's NCCL profiler plugin, which sees calls made straight to NCCL. It must come before the first
    communicator.
    """
    from .recording.lifecycle import OwnJob
    from .recording.recorder import Recording

    job = OwnJob(Recording(path, cpu=cpu, max_disk=max_disk, overwrite=overwrite, shapes=shapes, nccl=nccl))
    try:
        job.handle = weakref.ref(session := session_of(job))
        return session
    except BaseException:
        job.stop()
        raise


def open(path: StrPath, *, follow: bool = False) -> Session:
    """Open a recording, another tool's file, a folder or URL of them, or "last". With `follow`, keep reading it."""
    return Session(open_url(path, follow=follow) if is_url(path) else open_run(existing(path), follow=follow))


def show(session: Session | pa.Table, *, views: Sequence[str] | None = None) -> DOMWidget:
    """A widget with the named views; by default all of them. It also shows the table from `diff`."""
    from .views.hosts.notebook import Widget, diff_widget

    if isinstance(session, pa.Table) and session.schema == diffs.SCHEMA:
        return diff_widget(session)
    return Widget(run_of(session), views, export_run)


def layout(session: Session, doc: Document, *, views: Sequence[str] | None = None) -> LayoutDOM:
    """The named views, to place in your own Bokeh or Panel app. They stay live in `doc`."""
    from .views.hosts.embedding import Embedding

    return Embedding(run_of(session), doc, views, export_run).root


def serve(
    session: Session,
    *,
    host: str = "127.0.0.1",
    port: int = 0,
    token: str | None = None,
    prefix: str = "",
    allow_origins: Sequence[str] = (),
) -> Dashboard:
    """Start a dashboard in the background, with `.url` and `.stop()`. By default the port and the token are random.

    `prefix` is a proxy's path. `allow_origins` are sites that may frame it, or proxy it under their name.
    """
    from .views.hosts.dashboard import Dashboard

    return Dashboard(run_of(session), export_run, host, port, token, prefix or "", allow_origins)


def diff(a: Session | StrPath, b: Session | StrPath) -> pa.Table:
    """Each owner's bytes at the peak of `a` and of `b`, largest change first."""
    sides = []
    for side in (a, b):
        with run_of(side if isinstance(side, Session) else open(side)).reading() as run:
            sides.append(diffs.owners_at_peak(run))
    return diffs.diff(*sides)


def measure(
    step: Callable[[], object], *, steps: int | Literal["all"] = 3, capacity: int | str | None = None
) -> Session:
    """Record `steps` calls of `step()`, with what the GPU cannot hold in host memory. The report says what they need.

    A function that holds a whole loop is stopped after that many of its steps, and "all" runs it once to its end.
    `capacity` is how much PyTorch may reserve, by default the job's own limit or the GPU's available memory.
    Afterwards weights, gradients, optimizers, random state and files are as they were.
    """
    from .trials.measure import measure_step

    warn_of_lower_bound(session := open(measure_step(step, steps, capacity)))
    return session


def fit(step: Callable[[int], object], *, capacity: int | str | None = None, most: int | None = None) -> dict[str, Any]:
    """The largest batch that fits, found by calling `step(batch)` at two small sizes and then at the predicted one.

    `capacity` is how much PyTorch may reserve, by default the GPU's available memory. No batch above `most` is tried.
    Afterwards weights, gradients, optimizers, random state and files are as they were.
    """
    from .trials.fit import fit_step

    return fit_step(step, capacity, most)


# What follows is for the command line, the magics and the integrations. It is not part of the public API.


def run_of(session: Session) -> Run:
    if not isinstance(session, Session):
        raise GpuvizError(f"expected a session from gpuviz.record or gpuviz.open, not {type(session).__name__}")
    return session._run


def session_of(job: OwnJob) -> Session:
    from .views import oom_card

    job.recording.show_card = oom_card.show
    run = Run.recording_to(job.recording.path, job.recording.file)
    run.url = job.recording.url
    return Session(run, job if job.is_running else None)


def live_metrics_of(session: Session) -> LiveMetrics:
    if session._live is None:
        from .recording.live_metrics import LiveMetrics

        session._run.catch_up()
        session._live = LiveMetrics(session._run)
    return session._live


def survey_now() -> Survey:
    """This process's variables. CPU tensors count if they are being recorded, or if no GPU is in use."""
    from .capture.controller import watches_cpu
    from .capture.referrers.variables import Survey, survey
    from .capture.torch_build import imported_torch

    torch = imported_torch()
    return survey(torch, with_cpu=watches_cpu() or not torch.cuda.is_initialized()) if torch else Survey([])


def warn_of_lower_bound(session: Session) -> None:
    with run_of(session).reading() as run:
        if line := measurement.lower_bound_line(run):
            say(line)


def report_text(session: Session, data: dict[str, Any] | None = None) -> str:
    """The report as `gpuviz report` prints it. Pass `data` if the report has already been made."""
    data, run = data or session.report(), run_of(session)
    with run.lock:
        return text.render(run, data)


def display_session(session: Session) -> Widget | None:
    """Show a session as a widget under a Jupyter kernel, or print its report in a terminal."""
    from .views.hosts import notebook

    if not notebook.current_kernel():
        print(report_text(session))
        return None
    return notebook.Widget(run_of(session), None, export_run).displayed()


def _write_page(run: Run, path: Path) -> None:
    from .views.hosts import page  # Bokeh is imported only when something is drawn.

    page.write(run, path)


WRITERS: dict[str, exporting.Write] = {
    SUFFIX: rewriting.write,
    ".html": _write_page,
    ".pickle": snapshot.write,
    ".json": perfetto.write,
    ".parquet": parquet.write,
}


def export_run(run: Run, path: StrPath, **part: Any) -> list[Path]:
    """`Session.export`, but it returns every file that was written."""
    target = as_path(path)
    if (write := WRITERS.get(target.suffix.lower())) is None:
        raise GpuvizError(f"{target}: the suffix chooses the format, and must be one of {listed(list(WRITERS))}")
    with run.reading():
        return exporting.export(run, target, write, **part)
