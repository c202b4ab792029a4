"""Follows IPython: which cell is running, and which cell each frame's code came from."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from gpuviz.session.tables.rows import CellFileRow, CellRow, Note, Range

from . import process_changes, ranges
from .ipython_internals import CellFiles


class Cells:
    def __init__(self, shell: Any, on_error: Callable[[BaseException], None]) -> None:
        self._shell, self._on_error = shell, on_error
        self._running: Range | None = None
        self.after_each: dict[int, Callable[[], None]] = {}  # Work for between cells, by whoever asked for it.
        self._between = threading.Lock()
        self._count = 0
        self._compiled = CellFiles(shell)
        self._files: dict[str, int] = {}
        self._blank_lines: dict[int, int] = {}
        self._next_count = shell.execution_count
        if (result := shell.displayhook.exec_result) is not None:
            self._begin(result.execution_count or self._count_of_outer_cell(), result.info.raw_cell)
        shell.magics_manager.register_lazy("gpuviz", "gpuviz")  # Findings advise it, even with no %load_ext.
        shell.events.register("pre_run_cell", self._before_cell)
        shell.events.register("post_run_cell", self._after_cell)
        process_changes.applied("ipython_events")

    def close(self) -> None:
        with contextlib.suppress(ValueError):
            self._shell.events.unregister("pre_run_cell", self._before_cell)
            self._shell.events.unregister("post_run_cell", self._after_cell)
            process_changes.undone("ipython_events")

    def if_idle(self, work: Callable[[], None]) -> None:
        """Do it unless a cell is running. One that starts meanwhile waits for it."""
        with self._between:
            if not self._running:
                work()

    def _count_of_outer_cell(self) -> int:
        return len(self._shell.history_manager.input_hist_raw) - 1

    def _store(self, count: int, source: str) -> CellRow:
        # IPython drops a cell's leading blank lines, so its line numbers run behind the editor's.
        self._blank_lines[count] = source[: len(source) - len(source.lstrip())].count("\n")
        return CellRow(count, source)

    def _begin(self, count: int, source: str) -> None:
        self._count, self._next_count = count, count + 1
        self._compiled.add(source, count)
        ranges.post(self._store(count, source))
        self._running = ranges.begin("cell", count)

    def _before_cell(self, info: Any) -> None:
        # A cell with no history was run by the front end or by a magic, not by the user.
        if info.store_history and not info.silent and info.raw_cell.strip():
            # IPython versions differ on whether the counter has moved on by now.
            with self._between:
                self._begin(max(self._next_count, self._shell.execution_count - 1), info.raw_cell)
        elif self._running:  # This is the body of a cell magic.
            self._compiled.add(info.raw_cell, self._count)

    def _after_cell(self, result: Any) -> None:
        if result is not None and result.error_in_exec:
            self._on_error(result.error_in_exec)
        if self._running and (result is None or result.info is None or result.info.store_history):
            ranges.end(self._running._replace(failed=bool(result and result.error_in_exec)))
            self._running = None
            self._next_count = self._shell.execution_count
            for work in set(self.after_each.copy().values()):
                self.if_idle(work)

    def name_files(self, files: set[str]) -> list[Note]:
        """Notes that name the cells among `files`, and any known cell that has run again under a new number."""
        counts = self._compiled.counts()
        rows: list[Note] = []
        for file in (files | self._files.keys()) & counts.keys():
            count = min(counts[file], self._count) if self._count else counts[file]  # A nested cell counts one ahead.
            if count == self._files.get(file) or (file in self._files and counts[file] > self._count):
                continue
            self._files[file] = count
            if count not in self._blank_lines:  # It ran before the recording began.
                history = self._shell.history_manager.input_hist_raw
                rows.append(self._store(count, history[count] if count < len(history) else ""))
            rows.append(CellFileRow(file, count, self._blank_lines[count]))
        return rows
