"""The Export menu. The file travels inside the document, so the browser saves it in every host."""

from __future__ import annotations

import itertools
import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import Protocol

import numpy as np
from bokeh import models

from gpuviz.errors import GpuvizError
from gpuviz.session.run import Run
from gpuviz.units import MIB, format_size
from gpuviz.views import style
from gpuviz.views.focus import Focus


class Export(Protocol):
    def __call__(self, run: Run, path: Path, *, redact: bool) -> list[Path]:
        """Write a run in the format of the path's suffix, and return the files."""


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


def _exported(export: Export, run: Run, choice: str, folder: str) -> Path:
    redact, suffix = choice.startswith(_REDACTED), choice.removeprefix(_REDACTED)
    stem = _REDACTED if redact else run.path.name.partition(".")[0] or "session"
    files = export(run, Path(folder, stem + suffix), redact=redact)
    if len(files) == 1:
        return files[0]
    with zipfile.ZipFile(packed := Path(folder, f"{files[0].name}.zip"), "w") as archive:
        for file in files:
            archive.write(file, file.name)
    return packed


def _keep(file: Path, folder: Path) -> Path:
    """Move a file into the folder, under a name that is not taken."""
    stem, dot, suffixes = file.name.partition(".")
    names = (folder / f"{stem}{f'-{n}' if n else ''}{dot}{suffixes}" for n in itertools.count())
    return Path(shutil.move(file, next(name for name in names if not name.exists())))


class ExportMenu:
    def __init__(self, focus: Focus, export: Export | None) -> None:
        self._focus, self._export = focus, export
        self._wanted: str | None = None
        self.outcome: str | None = None  # What to tell the user about the last export.
        self.folder: Path | None = None  # In a notebook, a file that is too large to download is saved here.
        self._file = models.ColumnDataSource({"name": [], "content": []})
        self._file.js_on_change("data", models.CustomJS(code=_SAVE))
        redacted = [(_REDACTED + suffix, f"Redacted: {label}") for suffix, label in _CHOICES.items()]
        self.root = style.menu("Export", "export", self._choose)
        self.root.update(options=[("", "Export"), *_CHOICES.items(), *redacted], value="", width=76, tags=[self._file])

    def _choose(self, choice: str) -> None:
        if choice:
            self._wanted = choice
            self._focus.set()

    def draw(self, run: Run) -> None:
        style.assign(self.root, visible=bool(self._export and run.traces))
        if self._export and (choice := self._wanted):
            self._wanted = self.outcome = None
            self.root.value = ""
            try:
                with tempfile.TemporaryDirectory(prefix="gpuviz-") as folder:
                    self._deliver(_exported(self._export, run, choice, folder))
            except (GpuvizError, OSError) as error:
                self.outcome = f"The export failed: {error}."
        elif self._file.data["name"]:
            self._file.data = {"name": [], "content": []}

    def _deliver(self, file: Path) -> None:
        size = file.stat().st_size
        if self.folder and size > LARGEST_IN_A_NOTEBOOK:
            self.outcome = f"The export is {format_size(size)}, so it was saved as {_keep(file, self.folder)}."
        elif size > LARGEST:
            raise GpuvizError(f"{format_size(size)} is too large to download; use session.export or gpuviz export")
        else:
            self._file.data = {"name": [file.name], "content": [np.frombuffer(file.read_bytes(), np.uint8)]}
