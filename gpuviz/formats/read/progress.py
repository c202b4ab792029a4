"""Shows progress while a large file loads or a large run is analysed. Quick work prints nothing."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import Any

from gpuviz.analysis.progress import listener
from gpuviz.session.run import Run
from gpuviz.terminal import printable, say

from .unpacking.collector_pause import without_garbage_collection

QUIET_S, LINE_EVERY_S = 1.5, 5


class Progress:
    def __init__(self) -> None:
        self._due = time.monotonic() + QUIET_S
        self._bar: Any = None

    def show(self, what: str, share: float) -> None:
        if time.monotonic() < self._due:
            return None
        if not (sys.stderr.isatty() or "ipykernel" in sys.modules):
            self._due = time.monotonic() + LINE_EVERY_S
            return say(printable(f"{what} ({share:.0%})"))
        if self._bar is None:
            from rich import progress
            from rich.console import Console

            columns = progress.TextColumn("{task.description}", markup=False), progress.BarColumn()
            self._bar = progress.Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False)
            self._bar.add_task("", total=1)
            self._bar.start()
        self._due = time.monotonic() + 0.1
        return self._bar.update(0, description=printable(what)[-60:], completed=share, refresh=True)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()


@contextlib.contextmanager
def long_analysis(run: Run) -> Iterator[None]:
    """Show how far the analysis in the `with` block has got, and speed it up. In the watched job, do neither."""
    with contextlib.ExitStack() as stack:
        if not run.job:
            stack.enter_context(without_garbage_collection())
            progress = stack.enter_context(contextlib.closing(Progress()))
            stack.callback(listener.reset, listener.set(progress.show))
        yield
