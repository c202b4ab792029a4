"""The Export menu. Unless the host has a better way, the file travels to the browser inside the document."""

from __future__ import annotations

import itertools
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
from bokeh import models

from gpuviz.diagnostics import boundary
from gpuviz.errors import GpuvizError
from gpuviz.session.run import Run
from gpuviz.units import MIB, format_size
from gpuviz.views.drawing import style
from gpuviz.views.export_process import Export, ExportProcess
from gpuviz.views.state.focus import Focus

LARGEST = 256 * MIB
LARGEST_IN_A_NOTEBOOK = 8 * MIB  # VS Code passes bytes on as a list of numbers, at about 2 MiB a second.
_REDACTED = "redacted"
_CHOICES = {
    ".html": "Web page (.html)",
    ".gpuviz": "Recording (.gpuviz)",
    ".pickle": "PyTorch snapshot (.pickle)",
    ".json": "Perfetto trace (.json)",
    ".parquet": "Parquet tables (.zip)",
}
_SAVE = """
    const {name: [name], content: [content]} = cb_obj.data
    if (!name) return
    const href = URL.createObjectURL(new Blob([content]))
    Object.assign(document.createElement("a"), {href, download: name}).click()
    setTimeout(() => URL.revokeObjectURL(href), 60000)
"""
# This runs in the browser, so that the button is there for the very next key.
_OFFER = """
    confirm.setv({visible: !!cb_obj.value}, {sync: false})
    cb_obj.setv({width: cb_obj.value ? null : width}, {sync: false})
"""
_CLOSED_WIDTH = 76


def _keep(file: Path, folder: Path) -> Path:
    """Move a file into the folder, under a name that is not taken."""
    stem, dot, suffixes = file.name.partition(".")
    names = (folder / f"{stem}{f'-{n}' if n else ''}{dot}{suffixes}" for n in itertools.count())
    return Path(shutil.move(file, next(name for name in names if not name.exists())))


class ExportMenu:
    """Choosing a format exports nothing until Download confirms it, since a key changes a menu's choice at once."""

    def __init__(self, focus: Focus, export: Export | None) -> None:
        self._focus, self._export = focus, export
        self._confirmed: str | None = None
        self._running: ExportProcess | None = None
        self._name = ""
        self.notice: str | None = None  # What to tell the user about the last export.
        self.folder: Path | None = None  # In a notebook, a file that is too large to download is saved here.
        self.deliver: Callable[[Path], None] = self._put_in_document
        self._file = models.ColumnDataSource({"name": [], "content": []})
        self._file.js_on_change("data", models.CustomJS(code=_SAVE))
        redacted = [(_REDACTED + suffix, f"Redacted: {label}") for suffix, label in _CHOICES.items()]
        self._menu = style.menu("Export", "export", lambda choice: focus.set())
        self._menu.update(options=[("", "Export"), *_CHOICES.items(), *redacted], value="", tags=[self._file])
        self._menu.update(css_classes=["export"], visible=True)
        self._download = style.button("Download", self._confirm, "download")
        self._cancel = style.button("Cancel export", self._ask_to_cancel, "cancel-export")
        offer = models.CustomJS(args={"confirm": self._download, "width": _CLOSED_WIDTH}, code=_OFFER)
        self._menu.js_on_change("value", offer)
        # They stay together when the header takes another line.
        together = {"flex": "none", "gap": "8px", "margin-left": "auto", "align-items": "center"}
        self.root = models.Row(children=[self._cancel, self._menu, self._download], styles=together)

    @property
    def is_busy(self) -> bool:
        return self._running is not None

    def _confirm(self) -> None:
        if self._menu.value and not self.is_busy:
            self._confirmed = self._menu.value
            self._focus.set()

    def _ask_to_cancel(self) -> None:
        self.cancel()
        self._focus.set()

    def cancel(self) -> None:
        if running := self._running:
            self._running = self.notice = None
            running.close()

    def draw(self, run: Run) -> None:
        if self._file.data["name"]:
            self._file.data = {"name": [], "content": []}
        with boundary(self._fail):
            if self._export and (choice := self._confirmed):
                self._confirmed, self._menu.value = None, ""
                redact, suffix = choice.startswith(_REDACTED), choice.removeprefix(_REDACTED)
                self._name = (_REDACTED if redact else run.path.name.partition(".")[0] or "session") + suffix
                self._running = ExportProcess(self._export, run, self._name, redact=redact)
            if self._running:
                self._follow(self._running)
        chosen = bool(self._menu.value)
        style.assign(self.root, visible=bool(self._export and run.traces))
        style.assign(self._menu, disabled=self.is_busy, width=None if chosen else _CLOSED_WIDTH)
        style.assign(self._download, visible=chosen)
        style.assign(self._cancel, visible=self.is_busy)

    def _follow(self, running: ExportProcess) -> None:
        if not running.is_done:
            written = f", {format_size(size)} written" if (size := running.written) else ""
            self.notice = f"Exporting {self._name} … {running.seconds:.0f} s{written}"
            return
        self._running = self.notice = None
        try:
            self.deliver(running.file) if running.file else self._fail(running.error)
        finally:
            running.close()

    def _fail(self, cause: str) -> None:
        self.notice = f"The export failed: {cause}."

    def _put_in_document(self, file: Path) -> None:
        size = file.stat().st_size
        if self.folder and size > LARGEST_IN_A_NOTEBOOK:
            self.notice = f"The export is {format_size(size)}, so it was saved as {_keep(file, self.folder)}."
        elif size > LARGEST:
            raise GpuvizError(f"{format_size(size)} is too large to download; use session.export or gpuviz export")
        else:
            self._file.data = {"name": [file.name], "content": [np.frombuffer(file.read_bytes(), np.uint8)]}
