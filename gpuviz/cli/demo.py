"""`gpuviz demo`."""

import importlib.util
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from gpuviz.paths import bundled
from gpuviz.terminal import say

from .view import view


def demo(lab_arguments: Annotated[list[str] | None, typer.Argument(help="Passed to JupyterLab.")] = None) -> None:
    """Open JupyterLab on a notebook that trains a small model live; without JupyterLab, a dashboard."""
    lab_arguments = lab_arguments or []
    if missing := [module for module in ("jupyterlab", "torch") if not importlib.util.find_spec(module)]:
        say(f"showing a recording from a real GPU; for the live notebook, run `pip install {' '.join(missing)}`")
        view(str(bundled("notebooks") / "gpt2-h100.gpuviz"), browser="--no-browser" not in lab_arguments)
        return
    folder = Path(tempfile.mkdtemp(prefix="gpuviz-demo-")) / "notebooks"  # JupyterLab saves into it, so it is a copy.
    shutil.copytree(bundled("notebooks"), folder)
    command = [sys.executable, "-m", "jupyterlab", f"--ServerApp.root_dir={folder}", str(folder / "quickstart.ipynb")]
    if os.geteuid() == 0:
        command.append("--allow-root")
    os.execv(sys.executable, command + lab_arguments)
