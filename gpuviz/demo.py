"""The commands that open a browser: `gpuviz demo` and `gpuviz view`."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import shutil
import sys
import tempfile
import threading
import webbrowser
from pathlib import Path
from typing import Any

from . import api
from .errors import say
from .paths import bundled


def show_until_interrupted(session: api.Session, *, browser: bool, **options: Any) -> None:
    with api.serve(session, **options) as dashboard, contextlib.suppress(KeyboardInterrupt):
        print(dashboard.url, flush=True)
        if browser and (sys.platform == "darwin" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
            webbrowser.open(dashboard.url)
        threading.Event().wait()


def start(lab_arguments: list[str]) -> None:
    if missing := [module for module in ("jupyterlab", "torch") if not importlib.util.find_spec(module)]:
        say(f"showing a recording from a real GPU; for the live notebook, run `pip install {' '.join(missing)}`")
        recording = api.open(bundled("notebooks") / "gpt2-h100.gpuviz")
        show_until_interrupted(recording, browser="--no-browser" not in lab_arguments)
        return
    folder = Path(tempfile.mkdtemp(prefix="gpuviz-demo-")) / "notebooks"  # a copy: Lab saves into it
    shutil.copytree(bundled("notebooks"), folder)
    command = [sys.executable, "-m", "jupyterlab", f"--ServerApp.root_dir={folder}", str(folder / "quickstart.ipynb")]
    if os.geteuid() == 0:
        command.append("--allow-root")
    os.execv(sys.executable, command + lab_arguments)
