"""Every private name of IPython that capture relies on. A test uses each, and fails when one moves."""

from __future__ import annotations

import sys
from typing import Any


def current_shell() -> Any:
    """The running IPython shell, or None. It never imports IPython."""
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython else None


class CellFiles:
    """The execution count of each cell, by the file name that its code was compiled under.

    IPython 8 keeps this table itself. For IPython 7, which Colab has, the names are worked out from the cells' text.
    """

    def __init__(self, shell: Any) -> None:
        self._compiler = shell.compile
        self._is_ours = not hasattr(shell.compile, "_filename_map")
        self._counts: dict[str, int] = {} if self._is_ours else shell.compile._filename_map
        for count, source in enumerate(shell.history_manager.input_hist_raw if self._is_ours else ()):
            self.add(source, count)

    def add(self, source: str, count: int) -> None:
        if self._is_ours:
            self._counts[self._compiler.get_code_name(source, source, count)] = count

    def counts(self) -> dict[str, int]:
        return self._counts.copy()


def output_cache(shell: Any) -> dict[int, Any]:
    """The dict that users know as `Out`, even if they have rebound that name."""
    return shell.user_ns.get("_oh", {})
