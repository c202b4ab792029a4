"""The Export menu. The file travels inside the document, so the browser saves it in every host."""

from __future__ import annotations

import io
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from bokeh import models

from gpuviz.errors import GpuvizError
from gpuviz.session.run import Run
from gpuviz.units import MIB, format_size
from gpuviz.views import style
from gpuviz.views.focus import Focus

Export = Callable[[Run, Path], list[Path]]  # It writes a run in the format of the path's suffix.

LARGEST = 256 * MIB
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


def _exported(export: Export, run: Run, suffix: str) -> tuple[str, bytes]:
    with tempfile.TemporaryDirectory(prefix="gpuviz-") as folder:
        files = export(run, Path(folder, f"{run.path.name.partition('.')[0] or 'session'}{suffix}"))
        if (size := sum(file.stat().st_size for file in files)) > LARGEST:
            raise GpuvizError(f"{format_size(size)} is too large to download; use session.export or gpuviz export")
        if len(files) == 1:
            return files[0].name, files[0].read_bytes()
        with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
            for file in files:
                archive.write(file, file.name)
        return f"{files[0].name}.zip", packed.getvalue()


class ExportMenu:
    def __init__(self, focus: Focus, export: Export | None) -> None:
        self._focus, self._export = focus, export
        self._wanted: str | None = None
        self.problem: str | None = None
        self._file = models.ColumnDataSource({"name": [], "content": []})
        self._file.js_on_change("data", models.CustomJS(code=_SAVE))
        options = [("", "Export"), *_CHOICES.items()]
        self.root = models.Select(
            options=options, value="", margin=(0, 0, 0, 6), width=76, tags=[self._file], name="export"
        )
        self.root.on_change("value", lambda attr, old, new: self._choose(new))

    def _choose(self, suffix: str) -> None:
        if suffix in _CHOICES:
            self._wanted = suffix
            self._focus.set()

    def draw(self, run: Run) -> None:
        style.assign(self.root, visible=bool(self._export and run.traces))
        if self._export and (suffix := self._wanted):
            self._wanted = self.problem = None
            self.root.value = ""
            try:
                name, content = _exported(self._export, run, suffix)
                self._file.data = {"name": [name], "content": [np.frombuffer(content, np.uint8)]}
            except GpuvizError as error:
                self.problem = f"The export failed: {error}."
        elif self._file.data["name"]:
            self._file.data = {"name": [], "content": []}
