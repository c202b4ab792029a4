"""Sessions, and the ways to get one."""

from __future__ import annotations

import contextlib
import numbers
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from .analysis import diff as diffs
from .analysis import report, tables, text
from .analysis.blocks import live_block
from .analysis.memory.what_if import what_if
from .analysis.ranks.hangs import DEFAULT_HANG_AFTER
from .analysis.ranks.table import collectives
from .capture import controller
from .capture.holders import holders
from .capture.recording import Recording
from .errors import GpuvizError
from .formats.exporting import export
from .formats.opening import open_run
from .paths import StrPath, as_path, existing
from .session.run import Run

if TYPE_CHECKING:
    from bokeh.document import Document
    from bokeh.models import LayoutDOM
    from ipywidgets import DOMWidget

    from .views.dashboard import Dashboard


def _holders(addresses: list[int]) -> list[dict[str, str]]:
    return [holder._asdict() for holder in holders(sys.modules["torch"], set(addresses))]


class Session:
    """A recording, live or finished. Get one from `record` or `open`."""

    def __init__(self, run: Run, connection: controller.Connection | None = None) -> None:
        self._run = run
        self._connection = connection
        run.holders = _holders if connection else None

    @property
    def path(self) -> Path:
        """The file or folder, which `gpuviz.open` takes."""
        return self._run.path

    def stop(self) -> None:
        """End the recording and write what is left. The session stays readable."""
        if connection := self._connection:
            connection.close(sys.exception())
            self._connection = self._run.holders = None

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def report(self, *, hang_after: float = DEFAULT_HANG_AFTER) -> dict[str, Any]:
        """Totals, peaks and findings, as plain data. A wait of `hang_after` seconds is a hang."""
        with self._reading() as run:
            return report.report(run, hang_after)

    def allocations(
        self, *, rank: int | None = None, device: Any = None, start: int | None = None, end: int | None = None
    ) -> pa.Table:
        """One row for each block that was held at some moment from `start` to `end`."""
        with self._reading() as run:
            return tables.allocations(run, rank, device, start, end)

    def segments(self, *, at: int | None = None, rank: int | None = None, device: Any = None) -> pa.Table:
        """One row for each block of each segment, free ones too; at the end by default."""
        with self._reading() as run:
            return tables.segments(run, at, rank, device)

    def pinned(self, *, rank: int | None = None, start: int | None = None, end: int | None = None) -> pa.Table:
        """The pinned host allocator's counters, each time they were seen to change."""
        with self._reading() as run:
            return tables.pinned(run, rank, start, end)

    def collectives(
        self, *, rank: int | None = None, device: Any = None, start: int | None = None, end: int | None = None
    ) -> pa.Table:
        """One row for each rank's call of a collective, a send or a receive."""
        with self._reading() as run:
            return collectives(run, rank, device, start, end)

    def holders(self, address: int) -> list[dict[str, str]]:
        """What keeps the block at `address` alive, each as its `kind` and `name`. Only while recording."""
        if not isinstance(address, numbers.Integral):
            raise GpuvizError(f"expected an address, such as tensor.data_ptr(), not {type(address).__name__}")
        with self._reading() as run:
            ask, own = run.holders, [trace for trace in run.traces if trace.path == run.own_file]
            if ask is None or not own:
                raise GpuvizError(f"{self.path}: holders can be found only in the job's process, while it is recorded")
            block = live_block(own[0], int(address))
        return [] if block is None else ask([block])

    def what_if(
        self, conf: str, *, capacity: int | str | None = None, rank: int | None = None, device: Any = None
    ) -> dict[str, Any]:
        """The peaks under other allocator settings, and whether a request would be refused.

        `conf` replaces the recorded settings whole. `capacity` is what PyTorch may reserve; by default, what it could.
        """
        with self._reading() as run:
            return what_if(run, [conf], capacity, rank, device)[0].as_data()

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
        return self._export(path, start, end, ranks, redact)[0]

    def _export(
        self, path: StrPath, start: int | None, end: int | None, ranks: Iterable[int] | None, redact: bool
    ) -> list[Path]:
        with self._reading() as run:
            return export(run, as_path(path), start, end, ranks, redact)

    def _catch_up(self, *, urgent: bool = True) -> bool:
        """Returns whether anything is new."""
        if connection := self._connection:
            connection.flush(urgent=urgent)
        return self._run.refresh()

    @contextlib.contextmanager
    def _reading(self) -> Iterator[Run]:
        self._catch_up()
        with self._run.lock:
            yield self._run

    def _text(self, report: dict[str, Any] | None = None) -> str:
        report = report or self.report()
        with self._run.lock:
            return text.render(self._run, report)

    def __repr__(self) -> str:
        return f"<gpuviz session {str(self.path)!r}>"

    def _ipython_display_(self) -> None:
        from .views.notebook import display_session

        display_session(self)


def record(
    path: StrPath | None = None, *, cpu: bool | None = None, max_disk: int | str | None = None, overwrite: bool = False
) -> Session:
    """Record this process's memory until `stop()` or the end of the `with` block.

    `path` is a file if it ends in .gpuviz, else a folder; by default a new folder under GPUVIZ_DIR.
    `cpu` records CPU tensors too; by default only where there is no GPU.
    `max_disk` limits the file, 1 GiB by default; past it the oldest detail is dropped and the overview kept.
    """
    recording = Recording(path, cpu=cpu, max_disk=max_disk, overwrite=overwrite)
    connection = controller.connect(recording)
    try:
        return Session(Run.open(recording.path, follow=True, own_file=recording.file), connection)
    except BaseException:
        connection.close()
        raise


def open(path: StrPath, *, follow: bool = False) -> Session:
    """Open our file or another tool's, a folder of them, or "last". With `follow`, keep reading as it grows."""
    return Session(open_run(existing(path), follow=follow))


def _checked(session: Session) -> Session:
    if not isinstance(session, Session):
        raise GpuvizError(f"expected a session from gpuviz.record or gpuviz.open, not {type(session).__name__}")
    return session


def show(session: Session | pa.Table, *, views: Sequence[str] | None = None) -> DOMWidget:
    """A widget with the named views; by default all of them. It also shows the table from `diff`."""
    from .views.notebook import Widget, diff_widget

    if isinstance(session, pa.Table) and session.schema == diffs.SCHEMA:
        return diff_widget(session)
    return Widget(_checked(session), views)


def layout(session: Session, doc: Document, *, views: Sequence[str] | None = None) -> LayoutDOM:
    """The named views, to place in your own Bokeh or Panel app. They stay live in `doc`."""
    from .views.embedding import Embedding

    return Embedding(_checked(session), doc, views).root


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
    from .views.dashboard import Dashboard

    return Dashboard(_checked(session), host, port, token, prefix or "", allow_origins)


def diff(a: Session | StrPath, b: Session | StrPath) -> pa.Table:
    """Each owner's bytes at the peak of `a` and of `b`, largest change first."""
    sides = []
    for side in (a, b):
        with (side if isinstance(side, Session) else open(side))._reading() as run:
            sides.append(diffs.holdings_at_peak(run))
    return diffs.diff(*sides)
