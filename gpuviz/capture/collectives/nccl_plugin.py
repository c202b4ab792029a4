"""Offers NCCL the profiler plugin in shim/nccl, and says why if NCCL cannot take it."""

from __future__ import annotations

import os
from types import ModuleType, SimpleNamespace

from gpuviz.capture import process_changes, ranges, torch_internals
from gpuviz.capture.torch_build import has_gpu
from gpuviz.session.tables.communicators import PLUGIN_PROBLEMS
from gpuviz.session.tables.facts import info_rows
from gpuviz.terminal import printable, say

from .library import PLUGIN_NAME
from .site_plugin import VARIABLE, site_plugin

_OLDEST_NCCL = (2, 27)  # The first with version 4 of the interface, and so with the GPU's own times.


def give_up(problem: str, detail: str | None = None) -> None:
    ranges.post(*info_rows(nccl_plugin=problem))
    text = f"the NCCL profiler plugin is not loaded: {PLUGIN_PROBLEMS[problem]}"
    say(printable(f"{text} ({detail})" if detail else text))


def is_possible(torch: ModuleType) -> bool:
    """Says why not."""
    if process_changes.is_off("nccl_plugin"):
        give_up("off")
    elif not (has_gpu(torch) and torch.distributed.is_available() and torch.distributed.is_nccl_available()):
        give_up("no_nccl")
    elif tuple(torch.cuda.nccl.version()[:2]) < _OLDEST_NCCL:
        give_up("old_nccl")
    elif other := site_plugin(is_rocm=bool(torch.version.hip)):
        if os.environ.get(VARIABLE) == PLUGIN_NAME:  # A parent's setting would hide the plugin that this host has.
            del os.environ[VARIABLE]
        give_up("site_plugin", other)
    else:
        return True
    return False


class NcclPlugin:
    def __init__(self, torch: ModuleType, hooks: SimpleNamespace) -> None:
        self._hooks, self._is_missed = hooks, False
        self._was_inherited = os.environ.get(VARIABLE) == PLUGIN_NAME
        os.environ[VARIABLE] = PLUGIN_NAME
        process_changes.applied("nccl_plugin")
        # NCCL looks for a plugin as it creates its first communicator. If it finds none, it never looks again.
        if hooks.plugin_listen(True) or not torch_internals.has_nccl_communicator(torch):
            ranges.post(*info_rows(nccl_plugin="on"))
        else:
            self._miss("too_late")

    def check(self) -> None:
        """A communicator that torch does not know of may have come first, or the job may have set its own plugin."""
        if not self._is_missed and self._hooks.plugin_was_passed_over():
            self._miss("too_late" if os.environ.get(VARIABLE) == PLUGIN_NAME else "site_plugin")

    def _miss(self, problem: str) -> None:
        self._is_missed = True
        give_up(problem)

    def close(self) -> None:
        self._hooks.plugin_listen(False)
        self.disown()
        process_changes.undone("nccl_plugin")

    def disown(self) -> None:
        if os.environ.get(VARIABLE) == PLUGIN_NAME and not self._was_inherited:
            del os.environ[VARIABLE]
