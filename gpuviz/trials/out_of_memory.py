"""Notices an out-of-memory error that reaches Python, even if the job catches it and skips the batch.

The allocator's own count is not enough: cuDNN asks for optional workspaces, and no batch is lost when those fail.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from gpuviz.capture.patches import Patches

from .progress import Plan

_PROBES = 32  # A job that halves a request until it is granted needs fewer tries than this.


def most_errors(plan: Plan) -> int:
    """A trial is stopped at this many, even if the job has caught them all."""
    return _PROBES if plan.spills else 1


def watch(torch: ModuleType, patches: Patches, on_error: Callable[[], None]) -> None:
    def initialise(original: Callable[..., None], *arguments: Any) -> None:
        original(*arguments)
        on_error()

    patches.wrap(torch.OutOfMemoryError, "__init__", initialise)
