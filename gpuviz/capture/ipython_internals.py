"""Every private name of IPython that capture relies on. A test uses each, and fails when one moves."""

from __future__ import annotations

import sys
from typing import Any


def current_shell() -> Any:
    """The running IPython shell, or None. It never imports IPython."""
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython else None


def cell_files(shell: Any) -> dict[str, int]:
    """The execution count of each cell, by the file name that its code was compiled under."""
    return getattr(shell.compile, "_filename_map", {}).copy()


def output_cache(shell: Any) -> dict[int, Any]:
    """The dict that users know as `Out`, even if they have rebound that name."""
    return shell.user_ns.get("_oh", {})
