"""`gpuviz demo`: JupyterLab on a copy of the quickstart notebook."""

from __future__ import annotations

import importlib.util
import os
import shutil
import sys
import tempfile
from pathlib import Path

from .errors import GpuvizError
from .paths import bundled


def start(lab_arguments: list[str]) -> None:
    for module, fix in (("jupyterlab", "pip install jupyterlab"), ("torch", "pip install torch")):
        if not importlib.util.find_spec(module):
            raise GpuvizError(f"the demo needs {module}; run `{fix}`")
    folder = Path(tempfile.mkdtemp(prefix="gpuviz-demo-")) / "notebooks"  # a copy: Lab saves into it
    shutil.copytree(bundled("notebooks"), folder)
    command = [sys.executable, "-m", "jupyterlab", f"--ServerApp.root_dir={folder}", str(folder / "quickstart.ipynb")]
    if os.geteuid() == 0:
        command.append("--allow-root")
    os.execv(sys.executable, command + lab_arguments)
