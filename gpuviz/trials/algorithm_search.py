"""Keeps cudnn.benchmark off, since its search takes as much memory as it can get, but needs none of it."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from gpuviz.capture.patches import Patches

NOTE = "cudnn.benchmark was kept off, since its search takes all free memory, which would hide what the step needs."


def keep_off(torch: ModuleType, on_wanted: Callable[[], None]) -> Callable[[], None]:
    """Turn cudnn.benchmark off. Returns a function that restores it."""
    flags, patches = torch.backends.cudnn, Patches()
    switch, was_on = vars(type(flags))["benchmark"], flags.benchmark

    def turn(setter: Callable[[bool], None], is_on: Any) -> None:
        setter(False)
        if is_on:
            on_wanted()

    def undo() -> None:
        patches.undo()
        switch.setter(was_on)

    turn(switch.setter, was_on)
    patches.wrap(switch, "setter", turn)
    patches.wrap(torch._C, "_set_cudnn_benchmark", turn)  # `cudnn.flags` calls it by this name.
    return undo
